"""What the tarball holds, and how other projects' tools see it."""

import json
import os
import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh._exclusions import Exclusions
from sandmesh.dockerignore import Ignore
from tests.support.programs import ROOT
from tests.typescript import packed

USER = """
import { Client, NotFoundError, type Result } from "sandmesh";
export async function run(): Promise<Result> {
  await using box = await new Client().create("base");
  // @ts-expect-error: the option is misspelt.
  await box.run("true", { timeout: 1 });
  return box.run("true");
}
console.log(new NotFoundError("").reason);
"""
COMPARE = """
import { readFileSync } from "node:fs";
import * as patterns from "./node_modules/sandmesh/dist/esm/node/copying/patterns.js";
console.log(JSON.stringify(JSON.parse(readFileSync("cases.json")).map(([text, names, isFolder]) => {
  const docker = new patterns.DockerIgnore(text);
  const depth = new patterns.Exclusions(text).depth(names, isFolder);
  return [docker.excludes(names), docker.mayReinclude(names), depth];
})));
"""


def test_it_has_the_projects_version_and_licence_and_a_readme(project):
    installed = project / "node_modules/sandmesh"
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert json.loads((installed / "package.json").read_text())["version"] == version
    assert (installed / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "new Client()" in (installed / "README.md").read_text()


def test_a_commonjs_project_compiles_and_requires_it(project):
    (project / "user.cts").write_text(USER)
    packed.compile_typescript(project, "user.cts", skipLibCheck=True)
    result = packed.run(packed.oldest_node(), "user.cjs", cwd=project)
    assert (result.stdout, result.stderr) == ("NOT_FOUND\n", "")


def test_its_types_need_neither_node_nor_protobuf(project):
    (project / "page.ts").write_text(USER)
    options = {"module": "preserve", "moduleResolution": "bundler", "types": [], "noEmit": True}
    read = packed.compile_typescript(project, "page.ts", **options).splitlines()
    ours = [path for path in read if "/typescript/lib/" not in path and "node_modules" in path]
    assert ours
    assert [path for path in ours if "/sandmesh/dist/" not in path or "/gen/" in path] == []


def test_each_records_type_has_exactly_the_fields_that_it_is_given(project):
    script = ROOT / "tests/typescript/compare-records.mjs"
    assert packed.run("node", script, project / "node_modules/sandmesh", cwd=ROOT).stdout == "[]\n"


def test_settings_come_from_the_same_places_as_pythons(play):
    play("settings", {"PATH": os.environ["PATH"]})


def test_output_is_kept_and_cut_exactly(play):
    play("tails", {})


def test_patterns_match_as_pythons_do(project):
    parts = [
        "a",
        "b",
        "é",
        "*",
        "**",
        "?",
        "/",
        "/",
        "[a-c]",
        "[!a]",
        "[^b]",
        r"\*",
        ".",
        "\n",
        "\n!",
    ]
    names = st.lists(st.sampled_from(["a", "b", "ab", "é", "*", "a.b"]), min_size=1, max_size=4)
    cases = []

    @settings(max_examples=1000)
    @given(st.lists(st.sampled_from(parts), max_size=8).map("".join), names, st.booleans())
    def collect(text, path, is_folder):
        cases.append((text, path, is_folder))

    collect()
    (project / "cases.json").write_text(json.dumps(cases))
    (project / "compare.js").write_text(COMPARE)
    answers = json.loads(packed.run("node", "compare.js", cwd=project).stdout)
    for (text, path, is_folder), answer in zip(cases, answers, strict=True):
        docker, name = Ignore(text.encode()), "/".join(path)
        depth = Exclusions(text).depth(path, is_folder)
        assert answer == [docker.excludes(name), docker.may_reinclude(name), depth], (text, path)
    assert {answer[0] for answer in answers} == {True, False}
