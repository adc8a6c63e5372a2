"""The tutorial, from `scripts/demo` in a new home to `down`. Only `scripts/setup` is left out."""

import pytest

from sandmesh_checks.harness.stack import start_stack
from tests.manual.pages import DOCS
from tests.manual.reader import open_reader


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says(internet, tmp_path):
    with start_stack(internet.environment, up=False) as stack:
        stand_ins = {
            "example.com": "allowed.test",
            "example.org": "blocked.test",
            "http://127.0.0.1:7070": stack.url,
        }
        denied = "sandmesh exec box -- curl -sS https://allowed.test"
        with open_reader(stack, tmp_path, {}) as reader:
            reader.follow(DOCS / "tutorial.md", stand_ins, failing=[denied])
        assert stack.status()["state"] == "down"
    assert [seen.name for seen in internet.seen(kind="http")] == ["allowed.test"]
