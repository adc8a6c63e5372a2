"""Guests, snapshots and services that fail."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import SandmeshError, StateError
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_worker.storage.manifest import Manifest
from sandmesh_worker.storage.snapshots import UNSEALED
from tests.e2e.chaos.run import run_chaos
from tests.e2e.holdings import vmm_pids


def suspend_and_find_snapshot(stack, box):
    store = stack.home / "worker/snapshots"
    before = set(store.iterdir())
    box.suspend()
    (snapshot,) = set(store.glob("snp_*")) - before
    return snapshot


def flip_a_bit(path):
    with path.open("r+b", buffering=0) as file:
        middle = file.seek(path.stat().st_size // 2)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 1]), middle)


def test_a_panic_fails_the_sandbox_with_a_reason_and_restart_brings_its_disk_back(create):
    box, neighbour = create(), create()
    box.run("echo kept > ~/file; sync")
    waiter = box.start(["sleep", "1000"])
    trigger = box.start("read -r _; echo c > /proc/sysrq-trigger", user="root")
    # The guest may die before it has answered.
    with contextlib.suppress(StateError):
        trigger.write(b"\n")
    lost = waiter.wait(timeout=60)
    assert lost.outcome == "lost"
    assert "panic" in lost.message
    wait_until(lambda: box.state == "failed", "the sandbox to fail")
    assert "panic" in str(box.refresh().failure)
    with pytest.raises(StateError, match="restart"):
        box.run("true")
    assert neighbour.run(["true"]).exit_code == 0

    box.restart()
    counter = Counter.start(box)
    assert (box.run("cat ~/file").text, counter.next()) == ("kept\n", 1)
    # A cold-booted VM has no boot snapshot under it.
    box.suspend()
    assert counter.next() == 2


def test_a_vm_that_dies_while_no_worker_runs_is_found_failed(create, stack):
    before = vmm_pids(stack)
    box = create()
    (vmm,) = vmm_pids(stack) - before
    waiter = box.start(["sleep", "1000"])
    stack.kill("worker", signal.SIGSTOP)
    os.kill(vmm, signal.SIGKILL)
    stack.kill("worker")
    assert waiter.wait(timeout=120).outcome == "lost"
    wait_until(lambda: box.state == "failed", "the sandbox to fail")
    stack.wait_healthy()


def test_a_damaged_snapshot_is_kept_and_wakes_once_it_is_repaired(create, stack):
    counter = Counter.start(create())
    assert counter.next() == 1
    snapshot = suspend_and_find_snapshot(stack, counter.box)
    wait_until(lambda: not (snapshot / UNSEALED).exists(), "its checksums")
    for name in ("memory", "devices", "disk", "manifest.json"):
        flip_a_bit(snapshot / name)
        with pytest.raises(SandmeshError, match=name.removesuffix(".json")) as refusal:
            counter.box.wake()
        assert (refusal.value.reason, counter.box.state) == ("SNAPSHOT_CORRUPT", "suspended")
        flip_a_bit(snapshot / name)
    assert counter.next() == 2


def test_a_snapshot_that_cannot_be_restored_says_why_and_its_disk_still_boots(create, stack):
    counter = Counter.start(create())
    assert counter.next() == 1
    # Paused first: the disk must be whole although the suspend cannot run the guest.
    counter.box.pause()
    path = suspend_and_find_snapshot(stack, counter.box) / "manifest.json"
    manifest = Manifest.read(path)
    origin = manifest.origin.model_copy(update={"compatibility": "qemu-0.1/other"})
    manifest.model_copy(update={"origin": origin}).write(path)
    with pytest.raises(StateError, match=r"saved .*restart"):
        counter.box.wake()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(StateError, match="later release"):
        counter.box.wake()

    counter.box.restart()
    assert counter.on_disk() == [1]
    assert counter.process.wait(timeout=60).outcome == "lost"


def test_a_suspend_that_the_store_refuses_leaves_the_sandbox_running(create, stack):
    counter = Counter.start(create())
    assert counter.next() == 1
    store = stack.home / "worker/snapshots"
    away = store.rename(store.with_name("away"))
    try:
        with pytest.raises(SandmeshError, match="store"):
            counter.box.suspend()
    finally:
        away.rename(store)
    assert (counter.box.state, counter.next()) == ("running", 2)


@pytest.mark.slow
def test_a_suspend_survives_the_death_of_its_worker_halfway(create, stack):
    counter = Counter.start(create())
    assert counter.next() == 1
    counter.box.run("yes | head -c 200000000 > /dev/shm/noise")
    store = stack.home / "worker/snapshots"
    with ThreadPoolExecutor(1) as pool:
        suspending = pool.submit(counter.box.suspend)
        wait_until(lambda: list(store.glob(".unfinished-*/memory")), "the upload", interval=0.002)
        stack.kill("worker")
        suspending.result()
    assert counter.box.state == "suspended"
    assert counter.next() == 2
    stack.wait_healthy()


@pytest.mark.slow
def test_a_short_storm_of_kills_loses_and_leaks_nothing(stack):
    tally = run_chaos(stack, seed=1, operations=28, kills=7)
    assert len(tally.kills) == 7
    assert tally.problems == []
