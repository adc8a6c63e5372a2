"""What needs a stack of its own: a small disk, little room, and an upgrade."""

import contextlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sandmesh_guest
from sandmesh import CapacityError, Client
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.holdings import vmm_pids, wait_for_holdings

ROOM = 3


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    settings = {"SANDMESH_WORKER_SANDBOXES": str(ROOM), "SANDMESH_WORKER_REPORT_SECONDS": "0.3"}
    image = tmp_path_factory.mktemp("host") / "disk"
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m", "0", image, "5G"], check=True)
    with contextlib.ExitStack() as undo:
        stack = undo.enter_context(start_stack(settings, up=False))
        subprocess.run(["mount", "-o", "loop", image, stack.home], check=True)
        undo.callback(image.unlink)
        undo.callback(subprocess.run, ["umount", stack.home], check=True)
        undo.callback(stack.down, "--force")
        stack.up()
        yield stack


@pytest.fixture
def client(small):
    with Client(url=small.url, api_key=small.api_key) as connected:
        yield connected
        for box in connected.list():
            box.delete()
    wait_for_holdings(small, set())


@contextlib.contextmanager
def full_disk(folder):
    filler = folder / "filler"
    with filler.open("wb") as file:
        size, step = 0, 1 << 30
        while step >= 4096:
            try:
                os.posix_fallocate(file.fileno(), size, step)
                size += step
            except OSError:
                step //= 2
    try:
        yield
    finally:
        filler.unlink()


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


def test_a_full_disk_refuses_creates_allows_deletes_and_damages_nothing(small, client):
    parked, running = Counter.start(client.create()), Counter.start(client.create())
    doomed = client.create()
    assert (parked.next(), running.next()) == (1, 1)
    parked.box.suspend()
    running.box.run("head -c 60000000 /dev/urandom > /dev/shm/noise")
    with full_disk(small.home):
        with pytest.raises(CapacityError, match="disk"):
            client.create()
        with pytest.raises(CapacityError, match="disk"):
            parked.box.wake()
        with pytest.raises(CapacityError, match="disk"):
            running.box.suspend()
        assert running.box.state == "running"
        doomed.delete()
    assert running.next() == 2
    parked.box.wake(capacity_timeout=60)
    assert parked.next() == 2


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
