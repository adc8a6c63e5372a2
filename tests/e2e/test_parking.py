"""Pause, suspend, wake, fork and snapshots, on real VMs."""

import itertools
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import ForkChild, NotFoundError, SandmeshError, StateError
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_local.stack.users import uid_of
from tests.e2e.holdings import vmm_pids


@pytest.mark.slow
def test_every_write_and_process_survives_ten_suspends(create, stack):
    counter = Counter.start(create())
    others = len(vmm_pids(stack)) - 1
    for count in range(1, 11):
        assert counter.next() == count
        counter.box.suspend()
        assert (counter.box.state, len(vmm_pids(stack))) == ("suspended", others)
        counter.box.wake()
    assert counter.next() == 11
    # From the disk itself, and not from the restored page cache.
    counter.box.run("sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
    assert counter.on_disk() == list(range(1, 12))


def test_a_paused_sandbox_runs_nothing(create):
    box = create(wake_on_use=False)
    busy = box.start("while :; do echo; done")
    next(busy.output())
    box.pause()
    box.pause()

    def settled():
        first = box.usage().cpu_time, busy.refresh().output_size
        time.sleep(0.3)
        return first == (box.usage().cpu_time, busy.refresh().output_size) and first

    _, size = wait_until(settled, "the guest to stand still")
    with pytest.raises(StateError, match="wake"):
        box.run("true")
    box.wake()
    wait_until(lambda: busy.refresh().output_size > size, "more output")


@pytest.mark.parametrize("park", ["pause", "suspend"])
def test_use_wakes_a_sandbox_with_its_clock_right(create, park):
    box = create()
    box.run("date -s '2001-01-01'", user="root")
    getattr(box, park)()
    before = time.time()
    assert before - 5 < float(box.run(["date", "+%s.%N"]).text) < time.time() + 5


def test_five_forks_count_on_separately_and_outlive_their_parent(create):
    parent = Counter.start(create(env={"SIDE": "parent", "SHARED": "yes"}))
    assert parent.next() == 1
    boxes = parent.box.fork(children=[ForkChild(env={"SIDE": str(n)}) for n in range(5)])
    children = [parent.copied_into(box) for box in boxes]
    assert parent.next() == 2
    boxes[0].suspend()
    parent.box.delete()

    facts = []
    for number, child in enumerate(children):
        assert [child.next() for _ in range(number + 1)] == list(range(2, number + 3))
        assert child.on_disk() == list(range(1, number + 3))
        probe = "echo $SIDE $SHARED; hostname; head -c 16 /dev/urandom | od -An -tx1"
        env, *unique = child.box.run(probe).text.splitlines()
        assert env == f"{number} yes"
        facts += unique
    assert len(set(facts)) == 10


@pytest.mark.slow
def test_forks_share_their_unchanged_pages(create):
    size = 120_000_000
    box = create()
    box.run(f"yes | head -c {size} > /dev/shm/big")
    checksum = box.run("cksum /dev/shm/big").text
    children = box.fork(count=2)
    assert [child.run("cksum /dev/shm/big").text for child in children] == [checksum] * 2
    # Each has read all of it, and none has a copy of its own. The parent wrote it, and has.
    assert max(child.usage().memory_bytes for child in children) < size < box.usage().memory_bytes


def test_a_named_snapshot_outlives_its_sandbox_and_its_copies_outlive_it(create, client):
    original = Counter.start(create())
    assert original.next() == 1
    original.box.pause()
    snapshot = original.box.snapshot()
    assert original.box.state == "paused"
    original.box.delete()

    copy = original.copied_into(create(snapshot=snapshot.id))
    client.snapshots.delete(snapshot.id)
    copy.box.suspend()
    assert copy.next() == 2


def test_a_reader_loses_and_repeats_nothing_across_a_suspend_a_fork_and_a_new_worker(create, stack):
    box = create()
    process = box.start("n=0; until [ -e /tmp/stop ]; do echo $((n += 1)); sleep 0.02; done")

    def more_output():
        size = process.refresh().output_size
        wait_until(lambda: process.refresh().output_size > size, "more output")

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: b"".join(c.data for c in process.output(timeout=200)))
        more_output()
        box.suspend()
        box.wake()
        more_output()
        (child,) = box.fork()
        more_output()
        stack.kill("worker")
        more_output()
        for each in (box, child):
            each.run(["touch", "/tmp/stop"])
        outputs = reading.result(), child.process(process.id).wait().stdout
    for output in outputs:
        lines = output.split()
        assert len(lines) > 3
        assert lines == [b"%d" % n for n in range(1, len(lines) + 1)]
    stack.wait_healthy()


def test_output_is_readable_without_a_wake(create):
    box = create()
    process = box.start(["echo", "kept"])
    process.wait()
    box.suspend()
    assert process.wait().text == "kept\n"
    assert box.state == "suspended"


@pytest.mark.parametrize("park", ["pause", "suspend"])
def test_delete_ends_waiting_readers_and_wakes_nothing(create, client, park):
    box = create()
    output = box.start("echo started; sleep 1000").output(timeout=60)
    next(output)
    getattr(box, park)()
    box.delete()
    with pytest.raises(SandmeshError) as ending:
        next(output)
    assert ending.value.reason in ("NOT_FOUND", "TOKEN_REVOKED")
    with pytest.raises(NotFoundError):
        client.get(box.id)
    events = itertools.takewhile(
        lambda event: event.state != "deleted", client.events(after_sequence=0, sandbox_id=box.id)
    )
    assert [event.state for event in events].count("running") == 1


def test_an_idle_sandbox_is_suspended_but_a_busy_one_is_not(create):
    busy, waited = create(), create()
    busy.start("while :; do :; done")
    with ThreadPoolExecutor(1) as pool:
        sleeper = waited.start(["sleep", "1000"])
        waiting = pool.submit(sleeper.wait, timeout=120)
        for box in (busy, waited):
            box.update(idle_timeout=3)
        # One after the other, so that the busy ones outlast their own timeout twice.
        for _ in range(2):
            idle = create(idle_timeout=3)
            wait_until(lambda box=idle: box.state == "suspended", "the idle sandbox to suspend")
        assert (busy.state, waited.state) == ("running", "running")
        sleeper.kill()
        waiting.result()


def test_what_a_sandbox_stores_is_closed_to_other_users(create, stack):
    create(env={"TOKEN": "not-for-you"}).suspend()
    for service in ("worker", "controller", "egress", "tokens"):
        status = (stack.home / service).stat()
        owner = uid_of(stack.settings, service)
        assert (status.st_uid, stat.S_IMODE(status.st_mode)) == (owner, 0o700)
    stored = list((stack.home / "worker/snapshots").glob("snp_*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored} == {0o700}
