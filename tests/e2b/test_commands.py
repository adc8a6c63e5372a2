"""Commands as E2B's daemon runs them, in a real sandbox."""

import base64
import contextlib

import pytest

from sandmesh_checks.harness.waiting import wait_until
from tests.e2b.wire import Key, next_message
from tests.gateway.api import Api


@pytest.fixture(scope="module")
def box(stack, variables):
    with contextlib.closing(Api(stack.url, stack.data_url)) as api:
        key = Key(api, variables["E2B_API_KEY"])
        made = key.create()
        yield made
        key.send("DELETE", f"/sandboxes/{made.id}")


def bash(script, **fields):
    return {"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script], **fields}}


def run(box, request, headers=()):
    """A command's output, and then its exit code or the code of the call's error."""
    output, ending = b"", None
    with box.stream("process.Process/Start", request, headers) as response:
        while "event" in (message := next_message(response)):
            output += b"".join(map(base64.b64decode, message["event"].get("data", {}).values()))
            ending = message["event"].get("end", {}).get("exitCode")
    return output.decode(), message["error"]["code"] if "error" in message else ending


def test_a_command_knows_its_sandbox(box):
    assert run(box, bash("echo $E2B_SANDBOX $E2B_SANDBOX_ID")) == (f"true {box.id}\n", 0)


def test_a_path_holds_in_a_login_shell_and_in_a_terminal(box):
    box.send("POST", "/files?path=/opt/own/tool", b"#!/bin/sh\necho found")
    envs = {"PATH": "/opt/own:/usr/bin"}
    assert run(box, bash("chmod +x /opt/own/tool; sh -lc tool", envs=envs)) == ("found\n", 0)
    typed = {"cmd": "/bin/bash", "args": ["-i", "-l", "-c", "tool"], "envs": envs}
    assert "found" in run(box, {"process": typed, "pty": {}})[0]
    lacking = bash("echo; tool | cat", envs={"PATH": "/opt/own:$PATH"})
    assert "\nfound\n" in run(box, lacking)[0]
    # The template's has /usr/sbin, which Debian's profile would drop.
    assert run(box, bash("command -v adduser")) == ("/usr/sbin/adduser\n", 0)


def test_a_relative_directory_is_in_the_users_home(box):
    root = {"authorization": "Basic " + base64.b64encode(b"root:").decode()}
    assert box.send("POST", "/files?path=made/a&username=root", b"")[0] == 200
    assert run(box, bash("pwd", cwd="made"), root) == ("/root/made\n", 0)
    assert run(box, bash("pwd", cwd="~/absent")) == ("", "invalid_argument")


def test_a_missing_program_exits_with_127(box):
    assert run(box, {"process": {"cmd": "absent"}})[1] == 127


def test_what_a_child_writes_after_the_exit_is_part_of_the_output(box):
    script = "(while kill -0 $$ 2>/dev/null; do :; done; echo late) & exit 3"
    assert run(box, bash(script)) == ("late\n", 3)


def test_a_tag_names_a_command(box):
    with box.stream("process.Process/Start", bash("sleep 1000") | {"tag": "mine"}) as response:
        pid = next_message(response)["event"]["start"]["pid"]
    [listed] = box.call("process.Process/List", {})[1]["processes"]
    assert (listed["pid"], listed["tag"]) == (pid, "mine")
    for tag, status in [("other", 404), ("mine", 200)]:
        kill = {"process": {"tag": tag}, "signal": "SIGNAL_SIGKILL"}
        assert box.call("process.Process/SendSignal", kill)[0] == status


@pytest.mark.slow
def test_a_server_outlives_the_timeout_or_the_exit_of_the_command_that_began_it(box):
    assert run(box, bash("sleep 1001 & echo begun")) == ("begun\n", 0)
    timeout = {"connect-timeout-ms": "5000"}
    assert run(box, bash("sleep 1002 & wait"), timeout) == ("", "deadline_exceeded")
    wait_until(lambda: not box.call("process.Process/List", {})[1]["processes"])
    assert run(box, bash("pgrep -cxf 'sleep 100[12]'")) == ("2\n", 0)
