"""The warm pool, with real VMs."""

import subprocess
import time
from pathlib import Path

from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_worker.network.slots.layout import interface_name
from sandmesh_worker.storage.records import SandboxRecord
from tests.e2e.holdings import pooled, vmm_pids

IDENTITY = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | od -An -tx8; echo $MINE"


def wait_for_full_pool(stack):
    def full():
        ready = {path.parent.name for path in stack.home.glob("worker/pool/*/ready")}
        return len(ready) == stack.settings.pool_size and ready

    return wait_until(full, "the pool to fill", timeout=120)


def vm_of(stack, box):
    return SandboxRecord.read(
        stack.home / "worker/sandboxes" / box.id / "record.json"
    ).vm_info.vm_id


def test_pooled_vms_become_distinct_sandboxes_that_park_and_fork_like_any_other(create, stack):
    waiting = wait_for_full_pool(stack)
    boxes = [create(env={"MINE": name}) for name in ("first", "second")]
    assert {vm_of(stack, box) for box in boxes} == waiting
    assert not waiting & pooled(stack)
    first, second = (box.run(IDENTITY).text.splitlines() for box in boxes)
    assert all(mine != theirs for mine, theirs in zip(first, second, strict=True))
    assert (first[0], first[-1]) == (boxes[0].id.replace("_", "-"), "first")
    before = time.time()
    assert before - 2 < float(boxes[0].run(["date", "+%s.%N"]).text) < time.time() + 2
    # Nothing of the warming shows.
    assert len(boxes[1].processes()) == 1
    assert "pooled" not in boxes[1].run("cat /etc/hosts /etc/hostname").text

    counter = Counter.start(boxes[0])
    assert counter.next() == 1
    counter.box.suspend()
    assert counter.next() == 2
    (child,) = counter.box.fork(count=1)
    assert child.run("echo $MINE").text == "first\n"


def test_a_pooled_vm_has_no_way_out_and_a_killed_worker_leaves_none_behind(create, stack):
    waiting = wait_for_full_pool(stack)
    pids = vmm_pids(stack, waiting)
    assert len(pids) == len(waiting)
    box = create()
    (own,) = vmm_pids(stack, {vm_of(stack, box)})
    rules = subprocess.run(["nft", "list", "ruleset"], capture_output=True, text=True).stdout
    assert {pid for pid in pids if interface_of(stack, pid) in rules} == {own}

    stack.kill("worker")
    stack.wait_healthy()
    assert vmm_pids(stack, waiting) == {own}
    assert not waiting & wait_for_full_pool(stack)
    assert box.run(["true"]).exit_code == 0


def interface_of(stack, pid):
    """The node's end of the slot that a VMM is in."""
    namespace = Path(f"/proc/{pid}/ns/net").stat().st_ino
    slots = (stack.settings.run_dir / "netns").iterdir()
    (index,) = (int(slot.name) for slot in slots if slot.stat().st_ino == namespace)
    return interface_name(stack.settings, index)
