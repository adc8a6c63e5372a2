"""The command line's statuses, clean-up and printing, against a gateway that fails on cue."""

import json
import signal
import time

import pytest

from sandmesh.cli import access
from sandmesh.v1 import processes_pb2, reports_pb2, sandboxes_pb2
from sandmesh_common.errors import Reason, ServiceError
from tests.sdk.command_line import spawn
from tests.sdk.fake_gateway import chunk, exited, refuse, stream

HOSTILE = "[bold]\x1b]0;title\x07\x9b2J\u202e\nnext"


@pytest.mark.parametrize(
    ("outcome", "status", "remark"),
    [
        ({"kind": "KIND_EXITED", "exit_code": 7}, 7, ""),
        ({"kind": "KIND_SIGNALED", "signal": 11}, 139, ""),
        ({"kind": "KIND_TIMED_OUT"}, 124, "timed out"),
        ({"kind": "KIND_OUT_OF_MEMORY"}, 137, "out of memory"),
        ({"kind": "KIND_LOST", "message": "the guest panicked"}, 125, "the guest panicked"),
    ],
)
def test_run_exits_as_its_command_ended(gateway, cli, outcome, status, remark):
    gateway.output = [processes_pb2.OutputEvent(outcome=outcome)]
    ran = cli("run", "true")
    assert (ran.status, bool(ran.err)) == (status, bool(remark))
    assert remark in ran.err
    assert not gateway.sandboxes


@pytest.mark.parametrize(
    ("argv", "expected", "cwd"),
    [
        (["-w", "/a", "BOX", "ls", "-w", "1"], ["ls", "-w", "1"], "/a"),
        (["BOX", "--", "git", "log", "--", "f"], ["git", "log", "--", "f"], ""),
        (["BOX", "git", "log", "--", "f"], ["git", "log", "--", "f"], ""),
        (["-u", "0", "BOX", "-w", "/a", "--", "ls", "--help"], ["ls", "--help"], "/a"),
    ],
)
def test_exec_leaves_the_commands_own_arguments_alone(gateway, cli, argv, expected, cwd):
    box = cli.ok("create")
    cli.ok("exec", *(box if word == "BOX" else word for word in argv))
    assert [(process.argv, process.cwd) for process in gateway.started] == [(expected, cwd)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_deletes_the_sandbox_of_run(gateway, number):
    gateway.faults["ReadOutput"] += [stream(chunk(0, b"ready\n"), then_silence=True)]
    # A shell starts a background job with Ctrl-C ignored, and `sandmesh` would respect that.
    with spawn("run", "true", launcher=["env", "--default-signal"]) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert not gateway.sandboxes


def test_a_closed_pipe_kills_the_command_of_exec(gateway, cli):
    gateway.output = [*(chunk(at << 16, b"y\n" * (1 << 15)) for at in range(8)), exited()]
    with spawn("exec", cli.ok("create"), "yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")
    assert (len(gateway.calls["KillProcess"]), len(gateway.sandboxes)) == (1, 1)


def test_closed_standard_streams_are_empty_ones(gateway):
    with spawn("run", "-i", "true", launcher=["sh", "-c", 'exec "$@" <&- >&-', "sh"]) as process:
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_hostile_text_is_inert_in_tables_errors_and_json(gateway, cli):
    box = cli.ok("create", "--label", f"note={HOSTILE}")
    gateway.faults["PauseSandbox"] += [refuse(ServiceError(Reason.GUEST_FAILED, HOSTILE))]
    table, error, data = cli.ok("ls"), cli("pause", box).err, cli.ok("ls", "--json")
    assert (len(table.splitlines()), len(error.splitlines())) == (2, 1)
    for text in (table, error, data):
        assert text.replace("\n", "").isprintable()
        assert "[bold]" in text
    assert json.loads(data)[0]["labels"] == {"note": HOSTILE}


def denied(exit_code, entries):
    event = exited(exit_code)
    for entry in entries:
        event.outcome.denials.add(**entry)
    return event


def test_a_report_is_printed_with_its_text_escaped(gateway, cli):
    commands = [{"argv": ["echo", HOSTILE]}, {"argv": ["python", "-c", HOSTILE], "context": "a"}]
    report = reports_pb2.SandboxReport(
        labels={"note": HOSTILE},
        commands=commands,
        commands_dropped=7,
        network=[{"host": HOSTILE, "reason": "no_rule"}],
        gaps=[HOSTILE],
    )
    gateway.faults["GetSandboxReport"] += [lambda *_: report] * 2
    text = cli.ok("report", "any")
    assert text.replace("\n", "").isprintable()
    assert text.count("[bold]") == 5
    assert "Commands: 2, after 7 that were dropped" in text
    assert json.loads(cli.ok("report", "any", "--json"))["commands"][0]["argv"][1] == HOSTILE


def test_the_hint_after_denials_is_safe_to_paste(gateway, cli):
    entries = [
        {"kind": "KIND_DNS", "host": "pypi.example", "reason": "no_rule"},
        {"kind": "KIND_DNS", "host": "$(reboot)", "reason": "no_rule"},
        {"kind": "KIND_UDP", "host": "time.example", "port": 123, "reason": "no_rule"},
    ]
    gateway.output = [denied(0, entries)]
    assert cli("run", "true").err == ""
    gateway.output = [denied(6, entries)]
    assert cli("run", "false").err.endswith("--allow pypi.example --allow 'time.example:123 udp'\n")


def test_a_denial_that_no_rule_would_mend_is_still_named(gateway, cli):
    entry = {"kind": "KIND_TCP", "host": "10.0.0.1", "port": 22, "reason": "non_public_address"}
    gateway.output = [denied(1, [entry])]
    assert cli("run", "false").err.endswith("denied 10.0.0.1:22 (non_public_address)\n")


def test_rm_goes_on_after_a_missing_sandbox(gateway, cli):
    box = cli.ok("create")
    assert cli("rm", "nope", box) == (1, f"{box}\n", "sandmesh: no sandbox nope\n")
    assert cli("rm", "--force", box).status == 0


def test_an_expired_login_is_not_quietly_replaced_by_a_key(gateway, cli, monkeypatch):
    access.save_login(access.Login(gateway.url, "old", time.time() - 1))
    assert cli("ls").status == 0
    monkeypatch.delenv("SANDMESH_API_KEY")
    assert "login has expired" in cli("ls").err


def test_a_login_is_not_sent_to_another_stack(gateway, cli):
    access.save_login(access.Login("http://127.0.0.1:1", "token", time.time() + 60))
    assert "sandmesh login" in cli("user", "ls").err
    assert not gateway.calls


def test_attaching_a_secret_keeps_one_that_was_attached_meanwhile(gateway, cli):
    box = gateway.sandboxes[cli.ok("create")]
    box.etag = "1"

    def overtaken(request, context, serve):
        box.MergeFrom(sandboxes_pb2.Sandbox(etag="2", secrets=[{"secret": "theirs"}]))
        raise ServiceError(Reason.ETAG_MISMATCH, "it has changed")

    gateway.faults["SetSecrets"] += [overtaken, lambda *_: gateway._begin(box)]
    cli.ok("secret", "attach", box.id, "mine")
    sent = [(c.etag, [use.secret for use in c.secrets]) for c in gateway.calls["SetSecrets"]]
    assert sent == [("1", ["mine"]), ("2", ["theirs", "mine"])]
