"""Rollbacks of real guests."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import StateError
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.guests import wait_for_output
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.holdings import vmm_pids

ECHO = 'while read -r line; do echo "$((++n)) $line"; done'


def say(process, line):
    process.write(f"{line}\n")
    wait_for_output(process, f" {line}\n".encode())


def log_of(process):
    return b"".join(chunk.data for chunk in process.output(follow=False)).decode().splitlines()


def test_a_rollback_brings_back_memory_files_and_commands_and_keeps_every_log(
    create, stack, operator
):
    box = create(alias="undone", env={"KEPT": "yes"})
    echo = box.start(ECHO)
    say(echo, "before")
    box.run("echo good > ~/file")
    first = box.snapshot(alias="first")

    say(echo, "after")
    ended, later = box.start("echo bad > ~/file; echo done"), box.start("sleep 1000")
    ended.wait()
    second = box.snapshot()
    with ThreadPoolExecutor() as threads:
        waiter, reader = (threads.submit(each.wait, 120) for each in (later, echo))
        assert stack.cli("rollback", "undone", "first").returncode == 0
        assert (waiter.result().outcome, "rolled back" in waiter.result().message) == ("lost", True)
        assert box.run("cat ~/file; echo $KEPT").text == "good\nyes\n"
        say(echo, "again")
        echo.close_stdin()
        assert reader.result().text == "1 before\n2 after\n2 again\n"
    assert log_of(ended) == ["done"]

    box.suspend()
    box.rollback(second)
    say(echo, "forward")
    assert box.run("cat ~/file; pgrep -cx sleep").text == "bad\n1\n"
    later.kill()
    assert later.wait(60).outcome == "signaled"
    box.pause()
    box.rollback(first.id)
    say(echo, "twice")
    assert log_of(echo)[3:] == ["3 forward", "2 twice"]
    assert (box.info.state, box.info.alias) == ("running", "undone")

    def audited():
        entries = operator.audit.entries(sandbox_id=box.id)
        named = [e.resources["snapshot_id"] for e in entries if "RollbackSandbox" in e.method]
        return named == ["first", second.id, first.id]

    wait_until(audited, "the audit log to have each rollback")


@pytest.mark.slow
def test_a_rollback_is_the_way_back_from_a_hung_or_panicked_guest(create, stack):
    before = vmm_pids(stack)
    parent = create()
    (child,) = parent.fork()
    counter = Counter.start(parent)
    assert counter.next() == 1
    point = parent.snapshot()
    child.rollback(point)
    assert counter.copied_into(child).next() == 2
    assert child.run("hostname").text.strip() == child.id.replace("_", "-")
    child.delete()

    trigger = parent.start("read -r _; echo c > /proc/sysrq-trigger", user="root")
    with contextlib.suppress(StateError):
        trigger.write(b"\n")
    wait_until(lambda: parent.state == "failed", "the sandbox to fail")
    parent.rollback(point)
    assert counter.next() == 2

    wait_until(lambda: len(vmm_pids(stack) - before) == 1, "the other VMs to go")
    (pid,) = vmm_pids(stack) - before
    os.kill(pid, signal.SIGSTOP)
    parent.rollback(point)
    assert counter.next() == 2
    stack.kill("worker")
    stack.wait_healthy()
    parent.suspend()
    assert counter.next() == 3


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the new VM", "worker", "controller"])
def test_a_death_during_a_rollback_leaves_one_side_whole(create, stack, victim):
    box = create()
    counter = Counter.start(box)
    point = box.snapshot()
    assert counter.next() == 1
    box.run("touch ~/later")
    before = vmm_pids(stack)
    with ThreadPoolExecutor() as threads:
        # The rollback then stops short of running its VM.
        egress = stack.kill("egress", signal.SIGSTOP)
        try:
            rollback = threads.submit(box.rollback, point)
            new = wait_until(lambda: vmm_pids(stack) - before, "the new VM")
            if victim == "the new VM":
                os.kill(new.pop(), signal.SIGKILL)
            else:
                stack.kill(victim)
        finally:
            os.kill(egress, signal.SIGCONT)
        error = rollback.exception()
    assert "was not rolled back" in str(error) if victim == "the new VM" else error is None
    stack.wait_healthy()
    found = (box.state, counter.next(), box.run("test -e ~/later").exit_code)
    assert found == (("running", 2, 0) if victim == "the new VM" else ("running", 1, 1))


@pytest.mark.slow
def test_a_flood_of_output_and_a_shell_call_go_on_from_the_snapshot(create):
    box = create(offline=True)
    call = box.shell().start("until [ -e ~/go ]; do sleep 0.1; done; echo went")
    flood = box.start("until [ -e ~/go ]; do seq 20000; done")
    wait_for_output(flood, b"20000")
    point, logs = box.snapshot(), [b""]
    for times in (1, 2, 3):
        box.run("touch ~/go")
        assert call.wait(60).text == "went\n" * times
        result = flood.wait(60, max_output_bytes=64 << 20)
        assert (result.exit_code, result.stdout.startswith(logs[-1])) == (0, True)
        logs.append(result.stdout)
        box.rollback(point)
