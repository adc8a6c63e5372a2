"""What was acknowledged outlives a killed VMM, a power cut and a full disk."""

import os
import signal

import pytest

from sandmesh import Client
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.vm_location import vmm_pid
from sandmesh_checks.harness.waiting import wait_until
from tests.support.host_disk import cut_power, stack_on_own_disk

LISTING = "cd ~/kept && find . -mindepth 1 -type d && grep -r '' ."


def write(box, tmp_path):
    box.files.write("kept/old", "new")
    return {"./old:new"}


def upload_a_tree(box, tmp_path):
    (tmp_path / "tree/inner").mkdir(parents=True)
    (tmp_path / "tree/inner/file").write_text("uploaded")
    box.files.upload(tmp_path / "tree", "kept/tree")
    return {"./old:old", "./tree", "./tree/inner", "./tree/inner/file:uploaded"}


def make_directories(box, tmp_path):
    box.files.mkdir("kept/a/b", parents=True)
    return {"./old:old", "./a", "./a/b"}


def move_what_a_command_wrote(box, tmp_path):
    box.run("echo moved > ~/unflushed")
    box.files.move("unflushed", "kept/moved")
    return {"./old:old", "./moved:moved"}


def remove(box, tmp_path):
    box.files.remove("kept/old")
    return set()


def sync_in_the_guest(box, tmp_path):
    box.run("echo synced > ~/kept/new; sync")
    return {"./old:old", "./new:synced"}


CHANGES = [write, upload_a_tree, make_directories, move_what_a_command_wrote, remove]


def with_an_old_file(box):
    box.run("mkdir ~/kept; echo old > ~/kept/old; sync")
    return box


def restarted(box):
    wait_until(lambda: box.state == "failed", "the sandbox to fail")
    box.restart()
    return box


def listing(box):
    return set(box.run(LISTING).text.split())


# One change to a sandbox, since a flush takes all earlier ones along.
@pytest.mark.parametrize(
    "change", [write, *(pytest.param(each, marks=pytest.mark.slow) for each in CHANGES[1:])]
)
def test_an_acknowledged_change_to_files_outlives_a_killed_vmm(stack, create, tmp_path, change):
    box = with_an_old_file(create())
    pid = vmm_pid(stack, box)
    expected = change(box, tmp_path)
    os.kill(pid, signal.SIGKILL)
    assert listing(restarted(box)) == expected


@pytest.fixture(scope="module")
def host():
    with (
        # As on most hosts. What root frees then goes to no service that has a user of its own.
        stack_on_own_disk(size="8G", root_percent=5) as (stack, disk),
        Client(url=stack.url, api_key=stack.api_key) as client,
    ):
        yield stack, disk, client


@pytest.mark.slow
@pytest.mark.parametrize("change", [write, sync_in_the_guest])
def test_a_change_just_after_the_create_outlives_a_power_cut(host, tmp_path, change):
    stack, disk, client = host
    parked = Counter.start(client.create())
    assert parked.next() == 1
    parked.box.suspend()
    box = with_an_old_file(client.create())
    expected = change(box, tmp_path)
    cut_power(stack, disk)
    stack.up()
    assert listing(restarted(box)) == expected
    assert parked.box.state == "suspended"
    assert parked.next() == 2
    for each in (box, parked.box):
        each.delete()


@pytest.mark.slow
@pytest.mark.parametrize("forked", [False, True])
def test_a_sandbox_is_failed_and_not_new_after_a_power_cut_that_follows_its_create(host, forked):
    stack, disk, client = host
    box = with_an_old_file(client.create()).fork()[0] if forked else client.create()
    cut_power(stack, disk)
    stack.up()
    wait_until(lambda: not client.operations.list(open_only=True), "every operation to end")
    assert listing(restarted(box)) == ({"./old:old"} if forked else set())
    for each in client.list():
        each.delete()


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["down", "power cut"])
def test_up_and_delete_work_with_no_byte_free(host, stop):
    stack, disk, client = host
    kept, doomed = Counter.start(client.create()), client.create()
    assert kept.next() == 1
    doomed.suspend()
    if stop != "down":
        kept.box.suspend()
    with disk.full():
        for step in (stack.down if stop == "down" else lambda: cut_power(stack, disk), stack.up):
            step()
            disk.fill()
        assert disk.free_bytes() == 0
        doomed.delete()
        assert [box.id for box in client.list()] == [kept.box.id]
    kept.box.wake(capacity_timeout=60)
    assert kept.next() == 2
    kept.box.delete()
