"""Every command, against a real stack and real VMs."""

import json
import os
import signal
import termios
from pathlib import Path

import pytest

from sandmesh.cli import access
from sandmesh_checks.harness.waiting import wait_until
from tests.sdk.command_line import spawn

pytestmark = pytest.mark.usefixtures("on_stack")


@pytest.fixture
def box(shared_box):
    return shared_box.id


@pytest.fixture
def admin(cli, stack, on_stack):
    cli.ok("login", "-u", stack.admin_name, stdin=f"{stack.admin_password}\r\n")


def test_run_prints_the_guests_kernel_and_deletes_its_sandbox(stack, client, shared_box, job):
    ran = stack.cli("run", "--label", f"job={job}", "--", "uname", "-r")
    kernel = shared_box.run(["cat", "/proc/sys/kernel/osrelease"]).text
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, kernel, "")
    assert client.list(labels={"job": job}) == []


def test_run_exits_with_the_commands_status(cli):
    assert cli("run", "--", "sh", "-c", "exit 7") == (7, "", "")


def test_run_names_the_rule_that_a_failed_command_lacked(cli):
    ran = cli("run", "--", "getent", "ahostsv4", "lacking.example")
    assert ran.status == 2
    assert ran.err.endswith("--allow lacking.example\n")


def test_exec_passes_bytes_through_unchanged(box):
    data = bytes(range(256)) * 1000
    with spawn("exec", "-i", box, "sh", "-c", "cat; printf 'x\\r' >&2") as process:
        assert process.communicate(data) == (data, b"x\r")
        assert process.returncode == 0


def test_exec_applies_its_options(cli, box):
    Path("env").write_bytes(b"\xef\xbb\xbfA=file\r\nB=file\r\n")
    options = ("--env-file", "env", "-e", "B=flag", "-w", "/etc", "-u", "root")
    assert (
        cli.ok("exec", *options, box, "sh", "-c", "echo $A $B $PWD $(id -u)") == "file flag /etc 0"
    )


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        (["BOX", "no-such-program"], 127),
        (["BOX", "/etc/passwd"], 126),
        (["-w", "/no/such/folder", "BOX", "true"], 126),
        (["--timeout", "200ms", "BOX", "sleep", "300"], 124),
        (["no-such-sandbox", "true"], 125),
    ],
)
def test_exec_tells_its_failures_apart(cli, box, argv, status):
    ran = cli("exec", *(box if word == "BOX" else word for word in argv))
    assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1)


def test_shell_follows_the_terminal_and_restores_it(box):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (30, 100))
    before, seen = termios.tcgetattr(terminal), bytearray()
    os.set_blocking(screen, False)

    def shows(text, typing=b""):
        os.write(screen, typing)
        with open(screen, "rb", buffering=0, closefd=False) as reader:
            seen.extend(reader.read() or b"")
        return text in seen

    with spawn("shell", box, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        wait_until(lambda: shows(b"$ "), "a prompt")
        os.write(screen, b"stty size; sh -c 'echo sleep$((1+1)); exec sleep 300'\r")
        wait_until(lambda: shows(b"30 100") and shows(b"sleep2"), "the command to start")
        os.write(screen, b"\x03")
        termios.tcsetwinsize(terminal, (40, 120))
        process.send_signal(signal.SIGWINCH)
        wait_until(lambda: shows(b"40 120", b"stty size\r"), "the new size", interval=0.5)
        os.write(screen, b"exit 3\r")
        assert process.wait() == 3
    assert termios.tcgetattr(terminal) == before
    os.close(screen)
    os.close(terminal)


def test_a_detached_command_can_be_listed_read_signalled_and_killed(cli, box):
    script = "trap 'echo noted' USR1; echo up; while :; do :; done"
    process = cli.ok("exec", "-di", box, "sh", "-c", script)
    wait_until(lambda: cli.ok("logs", box) == "up")
    assert process in cli.ok("ps", box)
    cli.ok("kill", "-s", "USR1", box, process)
    wait_until(lambda: cli.ok("logs", "--offset", "3", box, process) == "noted")
    cli.ok("kill", box, process)
    assert cli.ok("logs", "-f", box, process) == "up\nnoted"
    assert process not in cli.ok("ps", "-q", box)
    assert cli.json("ps", "-a", box)[-1]["outcome"]["signal"] == 9


@pytest.mark.slow
def test_a_sandboxs_whole_life(cli, job):
    label = f"job={job}"
    created = cli.json("create", "base", "--name", "life", "-l", label, "-l", "a=1", "--ttl", "1h")
    assert (created["alias"], created["state"], created["ready"]) == ("life", "running", True)
    cli.ok("exec", "life", "sh", "-c", "echo kept > ~/note; sync")
    for verb, state in (("pause", "paused"), ("suspend", "suspended"), ("wake", "running")):
        assert cli.ok(verb, "life") == "life"
        assert cli.ok("ls", "-q", "-l", label, "--state", state) == created["id"]

    cli.ok("update", "life", "--remove-label", "a", "-l", "b=2", "--no-expiry")
    info = json.loads(cli.ok("inspect", "life"))
    assert (info["labels"], info["lifecycle"]["expire_time"]) == ({"job": job, "b": "2"}, None)
    assert f"b=2,{label}" in cli.ok("ls", "-l", label)

    child = cli.ok("fork", "life", "--alias", "twin", "-e", "WHO=twin")
    assert cli.ok("exec", "twin", "sh", "-c", "echo $WHO $(cat ~/note)") == "twin kept"
    snapshot = cli.ok("snapshot", "create", "life", "--alias", "saved")
    assert snapshot in cli.ok("snapshot", "ls", "-l", label)
    assert cli.json("snapshot", "inspect", "saved")["sandbox_id"] == created["id"]
    cli.ok("rm", "life")
    assert cli.ok("run", "--snapshot", "saved", "sh", "-c", "cat ~/note") == "kept"
    cli.ok("snapshot", "rm", "saved")

    (resized,) = cli.json("restart", "twin", "--vcpus", "2", "-m", "256m", "--disk", "5g")
    assert (resized["ready"], [*resized["resources"].values()]) == (True, [2, 256, 5120])
    assert cli.ok("exec", "twin", "sh", "-c", "cat ~/note") == "kept"
    assert cli.ok("rm", "--label", label) == child


def test_events_are_printed_as_they_come(box):
    with spawn("events", box, "--after", "0", "--json") as process:
        states = [json.loads(process.stdout.readline())["state"] for _ in range(2)]
    assert states == ["pending", "running"]


def test_an_operator_cordons_drains_and_uncordons_a_worker(cli, box, admin):
    (worker,) = cli.json("workers", "ls")
    try:
        assert cli.json("worker", "cordon", worker["host"])["cordoned"]
        assert "cordoned" in cli.ok("worker", "ls")
        assert "is cordoned" in cli("create").err
        # One machine has nowhere to move a sandbox to.
        drain = cli("worker", "drain", worker["id"])
        assert (drain.status, "SANDMESH_STORE_URL" in drain.err) == (1, True)
        assert cli.ok("exec", box, "echo", "untouched") == "untouched"
        assert "drain it, stop it" in cli("worker", "rm", worker["id"]).err
    finally:
        assert cli.ok("worker", "uncordon", worker["id"]) == worker["id"]


def test_an_operator_sees_the_vmm_in_use_and_cannot_retire_the_default(cli, box, admin):
    (vmm,) = [each for each in cli.json("vmm", "list") if each["is_default"]]
    assert (vmm["retired"], vmm["running_sandboxes"] > 0) == (False, True)
    refused = cli("vmm", "retire", vmm["name"], "--yes")
    assert (refused.status, "to new sandboxes" in refused.err) == (1, True)
    assert vmm["name"] in cli.ok("vmm", "reinstate", vmm["name"])


def test_the_fleet_can_be_looked_at(cli, box, stack):
    assert cli.json("stats", box)[0]["memory_bytes"] > 0
    assert box in cli.ok("stats")
    assert cli.json("template", "inspect", "base")["digest"] in cli.ok("template", "ls")
    assert cli.json("worker", "ls")[0]["id"] in cli.ok("worker", "ls")
    assert cli.json("quota")["used"]["sandboxes"] >= 1
    assert cli.ok("--version").startswith("sandmesh 0.")
    assert cli.ok("env").splitlines() == [
        f"export SANDMESH_URL={stack.url}",
        f"export SANDMESH_DATA_URL={stack.data_url}",
        f"export SANDMESH_API_KEY={stack.api_key}",
    ]


def test_a_denial_leads_to_its_rule(cli, box):
    ran = cli("exec", box, "getent", "ahostsv4", "wanted.example")
    assert ran.err.endswith(f"sandmesh egress allow {box} wanted.example\n")
    assert "wanted.example" in cli.ok("egress", "log", "--denied", box)
    assert cli.json("egress", "suggest", box) == ["wanted.example"]
    assert not cli.json("egress", "explain", box, "https://wanted.example/")["allowed"]
    assert "every_request" in cli.ok("egress", "allow", box, "wanted.example")
    assert cli.json("egress", "explain", box, "https://wanted.example/")["allowed"]
    assert cli.ok("egress", "suggest", box) == ""
    assert cli.ok("egress", "revoke", box, "wanted.example") == "Everything is denied."


def test_a_sandbox_follows_a_named_policy(cli, box):
    Path("rules").write_bytes(b"a.example\r\ndeny b.example\r\n")
    cli.ok("policy", "create", "team", "--policy-file", "rules", "--description", "for the team")
    assert "for the team" in cli.ok("policy", "ls")
    cli.ok("egress", "set", box, "--policy", "team")
    cli.ok("policy", "update", "team", "--allow-public", "--deny", "c.example")
    assert "c.example" in cli.ok("egress", "show", box)
    assert cli.json("policy", "inspect", "team")["description"] == "for the team"
    for judge in ([box], ["--policy", "team"]):
        assert cli.json("egress", "explain", *judge, "b.example")["allowed"]
        assert not cli.json("egress", "explain", *judge, "c.example")["allowed"]
    assert cli("policy", "rm", "team").status == 1
    cli.ok("egress", "set", box)
    cli.ok("policy", "rm", "team")


def test_a_secret_goes_in_and_never_comes_out(cli, box):
    cli.ok("secret", "create", "api", "--host", "api.example", stdin="hunter2\n")
    Path("value").write_bytes(b"\xef\xbb\xbfhunter3\r\n")
    assert cli.json("secret", "rotate", "api", "--from-file", "value")["version"] == 2
    cli.ok("secret", "create", "own", "--host", "api.example", "--sandbox", box, stdin="hunter4")
    cli.ok("secret", "attach", box, "api,env=API_KEY")
    shown = [cli.ok("secret", "ls"), cli.ok("secret", "inspect", "api"), cli.ok("inspect", box)]
    assert all("api" in text and "hunter" not in text for text in shown)
    assert cli.json("secret", "detach", box, "api", "own") == []
    cli.ok("secret", "rm", "api")


def test_an_admin_makes_and_revokes_a_narrow_key(cli, admin, monkeypatch):
    key = cli.json("key", "create", "reader", "--scope", "read,exec", "--ttl", "1h")
    assert key["id"] in cli.ok("key", "ls")
    monkeypatch.setenv("SANDMESH_API_KEY", key["secret"])
    assert cli.json("whoami")["scopes"] == ["read", "exec"]
    assert "write" in cli("create").err
    cli.ok("key", "revoke", key["id"])
    assert cli("ls").status == 1
    assert cli.json("key", "rotate-signing")["kid"]


def test_a_key_without_the_read_scope_runs_commands(cli, admin, shared_box, monkeypatch):
    monkeypatch.setenv("SANDMESH_API_KEY", cli.ok("key", "create", "--scope", "exec"))
    assert "read" in cli("inspect", shared_box.id).err
    assert cli("exec", "-i", shared_box.id, "sh", "-c", "cat; exit 3", stdin="hi") == (3, "hi", "")


def test_an_operator_makes_a_project_whose_admin_runs_it(cli, admin, job):
    project, password = f"p{job}", "correct horse battery"
    cli.ok("project", "create", project, stdin=password)
    cli.ok("project", "disable", project)
    assert cli("login", "--project", project, stdin=password).status == 1
    cli.ok("project", "enable", project)
    assert project in cli.ok("project", "ls")
    set_quota = ("quota", "set", "--project", project)
    assert cli.json(*set_quota, "sandboxes=0", "vcpus=4")["limits"]["vcpus"] == 4
    cli.ok(*set_quota, "vcpus=none")
    limits = cli.json("quota", "--project", project)["limits"]
    assert (limits["sandboxes"], limits["vcpus"]) == (0, None)
    assert "no project" in cli("quota", "set", "--project", "misspelt", "vcpus=1").err

    cli.ok("login", "--project", project, stdin=password)
    assert access.login_path().stat().st_mode & 0o777 == 0o600
    assert "operator" in cli(*set_quota, "sandboxes=none").err
    assert cli.json("quota")["limits"] == limits
    assert "quota" in cli("create").err

    cli.ok("user", "create", "viewer", "--role", "viewer", stdin=password)
    assert cli.json("user", "update", "viewer", "--role", "member")["role"] == "member"
    cli.ok("user", "rm", "viewer")
    assert "viewer" not in cli.ok("user", "ls")
    cli.ok("user", "passwd", stdin=f"{password}\n{password} staple\n")
    cli.ok("logout")
    assert cli.json("whoami")["user"] is None
    cli.ok("login", "--project", project, stdin=f"{password} staple")
    assert f"admin admin in project {project}" in cli.ok("whoami")
