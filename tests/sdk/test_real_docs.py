"""The manual's examples, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandmesh.cli import overview

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize(
    ("page", "language", "interpreter"),
    [
        ("sdk.md", "python", [sys.executable]),
        ("reports.md", "python", [sys.executable]),
        ("shells.md", "python", [sys.executable]),
        ("cli.md", "sh", ["bash", "-euo", "pipefail"]),
    ],
)
def test_the_examples_run_and_leave_nothing(on_stack, client, page, language, interpreter):
    before = client.list()
    subprocess.run([*interpreter, "-c", examples(page, language)], check=True)
    assert client.list() == before


def test_every_command_is_in_the_manual():
    page = (DOCS / "cli.md").read_text()
    assert [name for name in overview.COMMANDS if not re.search(f"`{name}[ `]", page)] == []
