"""Pydantic AI's unmodified E2B backend against a real stack."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.e2b.sdk_process import e2b_variables
from tests.frameworks.environment import Environment

pytestmark = pytest.mark.slow
SUITE = Path(__file__).with_name("programs") / "pydantic_ai_suite.py"
# Under emulation the whole takes minutes.
PARTS = 4
# The suite skips these on E2B too.
NOT_ON_E2B = {
    # It asks for a denial that E2B does not make.
    "test_permission_denied_uses_builtin_error",
    # The backend has no `realpath` of its own.
    "test_native_realpath_keeps_the_working_dir_and_missing_names",
}


@pytest.mark.parametrize("part", range(PARTS))
def test_the_workspace_conformance_suite_passes(stack, tmp_path, part):
    environment = Environment("pydantic-ai", tmp_path, e2b_variables(stack))
    (settings := tmp_path / "pytest.ini").touch()
    command = ["python", "-m", "pytest", "-c", settings, "--noconftest", "-q", "--tb=short"]
    listed = environment.run(*command, SUITE, "--collect-only")
    names = re.findall(r"::TestE2B::(\w+)", listed)
    assert len(names) == 48
    chosen = names[part::PARTS]

    tests = (f"{SUITE}::TestE2B::{name}" for name in chosen)
    environment.run(*command, *tests, "--junitxml=report.xml")

    cases = ElementTree.parse(tmp_path / "report.xml").findall(".//testcase")
    passed = {case.get("name") for case in cases if case.find("skipped") is None}
    assert passed == set(chosen) - NOT_ON_E2B
