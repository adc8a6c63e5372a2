"""E2B's builder installs packages. This folder's stack is the one with a test internet."""

import pytest

from tests.e2b.sdk_process import e2b_variables, run_program
from tests.internet.packages import PACKAGE


@pytest.mark.slow
def test_apt_pip_and_npm_install_what_a_sandbox_then_runs(online_stack, internet, tmp_path):
    variables = e2b_variables(online_stack)
    run_program(variables, "building.py", "with_packages", str(tmp_path), PACKAGE)
    assert {seen.name for seen in internet.seen(kind="http")} == {
        "apt.test",
        "pypi.test",
        "npm.test",
    }
