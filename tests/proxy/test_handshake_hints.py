"""What a user is told when a client in a real guest does not trust the proxy."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

DISTRUSTING = (
    "curl -sS --cacert /etc/ssl/certs/ISRG_Root_X1.pem --capath /none https://allowed.test"
)
RULE = "allowed.test:443 passthrough"
HINT = f"allow '{RULE}' in place of 'allowed.test'"


@pytest.fixture
def sandmesh(online_stack):
    login = {"SANDMESH_URL": online_stack.url, "SANDMESH_API_KEY": online_stack.api_key}

    def run(*argv, **options):
        command, env = [sys.executable, "-m", "sandmesh", *argv], online_stack.env | login
        return subprocess.run(command, env=env, capture_output=True, text=True, **options)

    return run


def test_a_failed_command_the_log_and_the_suggestion_name_passthrough(box, sandmesh):
    box.set_policy(allow=["allowed.test"])
    failed = sandmesh("exec", box.id, "--", *DISTRUSTING.split())
    log, suggested = (sandmesh("egress", verb, box.id) for verb in ("log", "suggest"))
    assert (failed.returncode, "denied" in failed.stderr) == (60, False)
    assert ("handshake_failed" in log.stdout, suggested.stdout) == (True, f"{RULE}\n")
    for ran in (failed, log, suggested):
        assert HINT in ran.stderr


def test_a_failed_build_step_names_passthrough(internet, sandmesh):
    build = ("template", "build", "distrusting", "--file", "-", "--allow", "allowed.test")
    failed = sandmesh(*build, input=f"FROM base\nRUN {DISTRUSTING}\n")
    assert HINT in failed.stderr
    assert "did not allow" not in failed.stderr
