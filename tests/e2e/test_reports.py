"""Reports and denials, on a real stack. The policy denies everything, so no packet leaves."""

import dataclasses
import json
import os
import signal

import pytest

from sandmesh.errors import NotFoundError

LOOK_UP = ["getent", "hosts", "denied.example"]
# The firewall refuses this without asking the egress service.
CONNECT = ["bash", "-c", "echo > /dev/tcp/203.0.113.9/22"]


def test_a_report_has_a_sandboxs_whole_life_as_soon_as_it_is_deleted(stack, client, create):
    with create(env={"TOKEN": "sandbox-value"}, allow=[]) as box:
        box.run(
            ["sh", "-c", "echo OUT''PUT sandbox-value own-value; exit 3"], env={"A": "own-value"}
        )
        looked_up = box.run(LOOK_UP).denials
        assert "denied.example" in {each.suggested_rule for each in looked_up}
        for _ in range(2):
            (refused,) = box.run(CONNECT).denials
            assert (refused.host, refused.port, refused.count) == ("203.0.113.9", 22, 1)
        assert box.run(["true"]).denials == ()
        box.start(["sleep", "600"])
        box.suspend()
        asleep = client.reports.get(box.id)
        assert (asleep.state, asleep.commands[-1].outcome) == ("suspended", None)
        box.run(["true"])

    report = client.reports.get(box.id)
    assert report.commands[0].argv[2] == "echo OUT''PUT *** ***; exit 3"
    outcomes = [each.outcome.exit_code for each in report.commands]
    assert (outcomes, report.commands[5].outcome.kind) == ([3, 2, 1, 1, 0, None, 0], "lost")
    assert {"denied.example", "203.0.113.9"} <= {each.host for each in report.network}
    assert (report.state, report.gaps, report.usage.commands) == ("deleted", (), 7)
    for name in ("cpu_seconds", "running_seconds", "memory_byte_seconds"):
        assert 0 < getattr(asleep.usage, name) < getattr(report.usage, name)
    assert report.usage.running_seconds < (report.delete_time - report.create_time).total_seconds()

    text = stack.cli("report", box.id, "--json").stdout
    assert json.loads(text)["usage"] == dataclasses.asdict(report.usage)
    assert "OUTPUT" not in text
    assert "-value" not in text
    assert "exited 3" in stack.cli("report", box.id).stdout
    client.reports.delete(box.id)
    with pytest.raises(NotFoundError):
        client.reports.get(box.id)


@pytest.mark.slow
def test_a_fork_has_its_own_report_and_the_command_line_totals_and_purges_both(stack, client):
    labels = {"reports": "family"}
    with client.create(labels=labels) as parent:
        parent.run(["echo", "parent"])
        (child,) = parent.fork()
        child.run(["echo", "child"])
        child.delete()
        reports = [client.reports.get(each.id) for each in (parent, child)]
        assert [[each.argv[1] for each in report.commands] for report in reports] == [
            ["parent"],
            ["child"],
        ]
        (total,) = json.loads(stack.cli("usage", "--label", "reports=family", "--json").stdout)
        assert (total["sandboxes"], total["usage"]["commands"]) == (2, 2)
        assert "family" in stack.cli("usage", "--by", "reports").stdout
        listed = stack.cli("reports", "ls", "--label", "reports", "--deleted", "--quiet").stdout
        assert listed.split() == [child.id]
    assert stack.cli("reports", "purge", "--label", "reports=family").stdout == "purged 2 reports\n"
    assert client.reports.total(labels=labels).sandboxes == 0


@pytest.mark.slow
def test_outages_hold_up_no_outcome_and_lose_nothing_of_a_report(stack, client, create):
    client.secrets.create("reported", "attached-value", hosts=["a.example"])
    with create(allow=["a.example"], secrets=["reported"]) as box:
        box.run(["true"])
        os.kill(egress := stack.pid("egress"), signal.SIGSTOP)
        try:
            quiet, refused = box.run(["true"]), box.run(CONNECT)
        finally:
            os.kill(egress, signal.SIGCONT)
        assert (quiet.denials_incomplete, refused.denials_incomplete) == (False, True)
        before = client.reports.get(box.id).usage
        stack.kill("worker")
        stack.wait_healthy()
        box.run(["echo", "attached-value"])
        stack.kill("egress")
    stack.wait_healthy()
    client.secrets.delete("reported")
    report = client.reports.get(box.id)
    assert (report.commands[-1].argv, report.usage.commands) == (("echo", "***"), 4)
    assert ([each.host for each in report.network], report.gaps) == (["203.0.113.9"], ())
    assert report.usage.running_seconds > before.running_seconds


@pytest.mark.slow
def test_cells_and_shell_calls_have_their_denials_and_stay_through_a_rollback(client, create):
    with create(allow=[]) as box:
        point = box.snapshot()
        assert box.shell("main").run(CONNECT[2]).denials[0].host == "203.0.113.9"
        assert box.run_code(CONNECT[2], language="bash").denials[0].host == "203.0.113.9"
        before = client.reports.get(box.id)
        box.rollback(point.id)
        assert box.run(CONNECT).denials[0].count == 1
    report = client.reports.get(box.id)
    marks = [(each.shell, each.context) for each in report.commands]
    assert marks == [("main", ""), ("", "bash"), ("", "")]
    assert sum(each.count for each in report.network) == 3
    assert report.usage.cpu_seconds > before.usage.cpu_seconds
