"""The packed SDK against a real stack. Each file in `scenarios/` names what it shows."""

import re

import pytest

from tests.support.programs import ROOT, program
from tests.templates.images import busybox_image
from tests.typescript import packed
from tests.typescript.archives import write_archives


@pytest.mark.parametrize(
    "name",
    [
        "commands",
        "faults",
        "tokens",
        "files",
        "killed-gateway",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("lifecycle", "cells", "rich-results", "ports", "accounts")
        ),
    ],
)
def test_on_the_oldest_node(play, on_stack, name):
    play(name, on_stack)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["commands", "faults", "files", "ports"])
def test_on_the_newest_node(play, on_stack, name):
    play(name, on_stack, program("node"))


def test_a_download_writes_nowhere_else(play, on_stack, tmp_path):
    write_archives(tmp_path)
    play("hostile", on_stack | {"TEST_ARCHIVES": str(tmp_path)})


@pytest.mark.slow
def test_templates_are_built_from_each_source(play, on_stack, registry, tmp_path):
    login = dict(zip(("TEST_REGISTRY_USER", "TEST_REGISTRY_PASSWORD"), registry.login, strict=True))
    images = {
        "TEST_IMAGE": registry.busybox,
        "TEST_IMAGE_LAYOUT": str(busybox_image().write_layout(tmp_path / "layout")),
        "TEST_SAVED_IMAGE": str(busybox_image().write_docker_archive(tmp_path / "saved.tar")),
    }
    play("templates", on_stack | login | images)


@pytest.mark.slow
def test_the_manuals_examples_and_the_example_run_and_leave_nothing(project, stack, client):
    page = (ROOT / "docs/typescript.md").read_text()
    in_node = page.partition("## In a browser")[0]
    (project / "manual.ts").write_text(
        "\n".join(re.findall(r"^```ts\n(.*?)^```", in_node, re.M | re.S))
    )
    (project / "example.ts").write_text((ROOT / "examples/typescript/fix-and-test.ts").read_text())
    packed.compile_typescript(project, "manual.ts", "example.ts", skipLibCheck=True)
    before = client.list()
    packed.run(packed.oldest_node(), "manual.js", cwd=project, env=stack.env)
    output = packed.run(packed.oldest_node(), "example.js", cwd=project, env=stack.env).stdout
    assert "before the fix: exit code 1" in output
    assert "after the fix: exit code 0" in output
    assert "+    return a + b" in output
    assert client.list() == before
