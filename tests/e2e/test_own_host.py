"""What needs a stack of its own: a small disk, little room, and an upgrade."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sandmesh_guest
from sandmesh import CapacityError, Client
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.filling import MIB, Filler, filling, wait_for_refusal
from tests.e2e.holdings import vmm_pids, wait_for_holdings
from tests.support.host_disk import stack_on_own_disk

ROOM = 3


@pytest.fixture(scope="module")
def own_disk():
    settings = {"SANDMESH_WORKER_SANDBOXES": str(ROOM), "SANDMESH_WORKER_REPORT_SECONDS": "0.3"}
    with stack_on_own_disk(settings) as stack_and_disk:
        yield stack_and_disk


@pytest.fixture
def small(own_disk):
    return own_disk[0]


@pytest.fixture
def client(small):
    with Client(url=small.url, api_key=small.api_key) as connected:
        yield connected
        for box in connected.list():
            box.delete()
    wait_for_holdings(small, set())


@pytest.fixture
def host(own_disk, client):
    with filling(*own_disk) as filled:
        yield filled


def test_creates_that_race_for_the_last_room_each_get_their_own_vm_or_a_retryable_no(small, client):
    def attempt(_):
        try:
            return client.create()
        except CapacityError as error:
            return error

    with ThreadPoolExecutor(10) as pool:
        results = list(pool.map(attempt, range(10)))
        boxes = [result for result in results if not isinstance(result, CapacityError)]
        assert len(boxes) == len(vmm_pids(small)) == ROOM
        assert len({box.run(["hostname"]).text for box in boxes}) == ROOM
        assert all(result.retry_after for result in results if result not in boxes)

        waiting = pool.submit(client.create, capacity_timeout=120)
        wait_until(lambda: client.list(state="pending"), "the create to wait")
        boxes[0].suspend()
        assert waiting.result().state == "running"


def test_a_full_host_refuses_creates_allows_deletes_and_damages_nothing(host, client):
    parked, running = Counter.start(client.create()), Counter.start(client.create())
    doomed = client.create()
    assert (parked.next(), running.next()) == (1, 1)
    parked.box.suspend()
    host.fill()
    wait_for_refusal(lambda: client.create(memory_mib=1024), "other files on the host")
    running.box.files.write("note", "kept")
    assert (
        running.box.run("head -c 9000000 /dev/urandom > noise && sync && cat note").text == "kept"
    )
    assert running.next() == 2
    doomed.delete()
    host.empty()
    parked.box.wake(capacity_timeout=60)
    assert parked.next() == 2


def test_a_guest_that_fills_the_disk_is_paused_until_there_is_room_and_nobody_loses(host, client):
    neighbour, filler = client.create(), Filler(client.create())
    neighbour.files.write("before", "kept")
    host.leave_spare(MIB * 30)
    filler.start()
    filler.wait_until_held()

    neighbour.files.write("after", "too")
    assert neighbour.run("sync && cat before after").text == "kepttoo"
    refused = wait_for_refusal(client.create, "other files on the host")
    assert filler.box.id not in str(refused)
    with pytest.raises(CapacityError, match=r"goes on by itself.*other files on the host"):
        filler.box.wake()
    assert "paused (disk_full)" in host.stack.cli("ls").stdout
    disk = host.df()
    assert (disk.held_sandboxes, disk.largest_sandboxes[0].sandbox_id) == (1, filler.box.id)

    host.empty()
    filler.finish_and_check()
    events = client.events(sandbox_id=filler.box.id, after_sequence=0)
    with contextlib.closing(events):
        assert [next(events).cause for _ in range(4)][2:] == ["disk_full", "disk_freed"]


@pytest.mark.slow
def test_sandboxes_wake_with_their_memory_after_an_upgrade_of_agent_kernel_and_cache(
    small, client, tmp_path
):
    suspended, running = Counter.start(client.create()), Counter.start(client.create())
    assert (suspended.next(), running.next()) == (1, 1)
    suspended.box.suspend()
    files = small.home / "worker/assets/files"
    old_files, old_bases = set(files.iterdir()), set((small.home / "worker/bases").iterdir())
    small.down()

    # The next release: other bytes in the agent and the kernel, and a cache without the old ones.
    package = shutil.copytree(Path(sandmesh_guest.__file__).parent, tmp_path / "sandmesh_guest")
    with (package / "agent/limits.py").open("a") as source:
        source.write("RELEASE = 2\n")
    kernel = tmp_path / "vmlinux"
    shipped = next((small.settings.cache / "guest").glob("kernel-*/vmlinux"))
    kernel.write_bytes(shipped.read_bytes() + bytes(4096))
    cache = tmp_path / "cache"
    (cache / "guest").mkdir(parents=True)
    for part in (small.settings.cache / "guest").iterdir():
        if not part.name.startswith((".", "agent-", "custom-")):
            (cache / "guest" / part.name).symlink_to(part)
    small.env |= {
        "PYTHONPATH": str(tmp_path),
        "SANDMESH_GUEST_KERNEL": str(kernel),
        "SANDMESH_CACHE": str(cache),
    }
    small.up()
    assert len(set(files.iterdir()) - old_files) == 2

    assert client.create().run(["true"]).exit_code == 0
    wait_until(lambda: running.box.state == "running", "up to bring the sandbox back")
    assert suspended.box.state == "suspended"
    assert (suspended.next(), running.next()) == (2, 2)
    suspended.box.suspend()
    assert suspended.next() == 3

    for counter in (suspended, running):
        counter.box.delete()
    wait_until(lambda: len(old_files - set(files.iterdir())) == 2, "the old assets to be collected")
    assert not any(base.exists() for base in old_bases)
