"""Guests and other programs that fill a small host, with a volume and without."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import CapacityError, Client
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.filling import MIB, Filler, filling, wait_for_refusal
from tests.support.host_disk import stack_on_own_disk

pytestmark = pytest.mark.slow

SETTINGS = {"SANDMESH_POOL_SIZE": "0", "SANDMESH_WORKER_REPORT_SECONDS": "0.3"}
WRITE = 'import os; open("{path}", "wb").writelines([os.urandom(1 << 20)] * {mib})'


@contextlib.contextmanager
def small_host(volume):
    with stack_on_own_disk(SETTINGS, up=False) as (stack, disk), contextlib.ExitStack() as undo:
        if volume == "plain":
            # A worker makes no volume over a mount point.
            (folder := stack.home / "worker").mkdir(mode=0o700)
            subprocess.run(["mount", "--bind", folder, folder], check=True)
            undo.callback(subprocess.run, ["umount", folder], check=True)
            undo.callback(stack.down, "--force")
        stack.up()
        with filling(stack, disk) as host, Client(url=stack.url, api_key=stack.api_key) as client:
            assert host.df().volume == volume
            yield host, client


@pytest.mark.parametrize("volume", ["image", "plain"])
def test_guests_that_fill_the_disk_together_hurt_nobody_and_lose_nothing(volume):
    with small_host(volume) as (host, client):
        neighbour = Counter.start(client.create(memory_mib=256))
        fillers = [Filler(client.create(memory_mib=256)) for _ in range(3)]
        host.disk.fill(leaving=max(0, host.disk.free_bytes() - 1024 * MIB))
        for filler in fillers:
            filler.start()
        notes = []

        def all_are_held():
            notes.append(f"note-{len(notes)}")
            neighbour.box.files.write(notes[-1], notes[-1])
            assert neighbour.next() == len(notes)
            return host.df().held_sandboxes == len(fillers)

        wait_until(all_are_held, "every filler to be held", timeout=400, interval=2)
        wait_for_refusal(client.create, "sandboxes")
        with pytest.raises(CapacityError, match="goes on by itself"):
            fillers[0].box.run(["true"])

        for number in (signal.SIGKILL, signal.SIGTERM):
            old = host.stack.kill("worker", number)
            wait_until(lambda old=old: host.stack.pid("worker") != old, "a new worker")
            host.stack.wait_healthy()
            assert host.df().held_sandboxes == len(fillers)
        assert neighbour.box.run(["cat", *notes]).text == "".join(notes)

        # Without reflinks a suspend copies the disk, for which no room is kept.
        if volume == "image":
            host.stack.down()
            host.disk.empty()
            host.stack.up()
        host.disk.empty()
        # They may fill it again, so one makes room for the others.
        fillers.pop().box.delete()
        for filler in fillers:
            filler.finish_and_check()
            filler.box.delete()
        assert neighbour.next() == len(notes) + 1
        assert neighbour.box.run(["cat", *notes]).text == "".join(notes)


def test_a_host_that_fills_beneath_a_writing_guest_and_an_absent_worker_gives_it_no_error():
    with small_host("image") as (host, client):
        neighbour, filler = Counter.start(client.create()), Filler(client.create())
        filler.start()
        worker = host.stack.kill("worker", signal.SIGSTOP)
        host.disk.fill()
        os.kill(worker, signal.SIGCONT)
        host.fill()
        filler.wait_until_held()
        neighbour.box.files.write("note", "kept")
        assert (neighbour.next(), neighbour.box.run("sync; cat note").text) == (1, "kept")
        host.empty()
        filler.finish_and_check()


@pytest.mark.parametrize("volume", ["image", "plain"])
def test_a_suspend_stays_out_of_the_reserve_and_a_delete_gives_the_room_back(volume):
    with small_host(volume) as (host, client):
        neighbour, big = Counter.start(client.create(memory_mib=256)), client.create()
        free_before = host.df().free_bytes
        big.run(["python3", "-c", WRITE.format(path="big", mib=400)])
        big.run("sync")
        host.disk.fill(leaving=host.disk.free_bytes() - host.df().free_bytes + 560 * MIB)
        if volume == "image":
            host.leave_spare(560 * MIB - host.df().reserve_bytes)
        with pytest.raises(CapacityError, match=r"disk is full; in use: .*sandboxes"):
            big.suspend()
        assert host.df().free_bytes > 512 * MIB
        assert (big.run("stat -c %s big").text, neighbour.next()) == (f"{400 * MIB}\n", 1)

        host.empty()
        big.delete()
        wait_until(lambda: host.df().free_bytes > free_before - 64 * MIB, "the room to return")
        neighbour.box.delete()
        wait_until(lambda: host.disk.free_bytes() > free_before // 2, "the host to get it back")


def test_a_build_that_fills_the_disk_waits_for_room_and_then_succeeds(tmp_path):
    write = WRITE.format(path="/var/tmp/blob", mib=1100)
    (tmp_path / "Dockerfile").write_text(f"FROM base\nRUN python3 -c {write!r} && sync\n")
    with small_host("image") as (host, client), ThreadPoolExecutor(1) as pool:
        host.disk.fill(leaving=host.disk.free_bytes() - host.spare_bytes() + 900 * MIB)
        wait_until(lambda: host.disk.free_bytes() > 560 * MIB, "room on the host for the upload")
        arguments = ("template", "build", "blob", str(tmp_path))
        build = pool.submit(host.stack.cli, *arguments, timeout=400)
        wait_until(
            lambda: "a VM is held" in host.stack.log("worker") or build.done(),
            "a hold",
            timeout=240,
        )
        assert not build.done(), build.result().stderr
        host.empty()
        assert build.result().returncode == 0, build.result().stderr
        assert client.create("blob").run("stat -c %s /var/tmp/blob").text == f"{1100 * MIB}\n"


def test_df_adds_up_to_the_disk_and_prune_frees_only_what_is_made_again(tmp_path):
    with small_host("image") as (host, client):
        stack = host.stack
        (tmp_path / "Dockerfile").write_text("FROM base\nRUN head -c 50M /dev/urandom > ~/blob\n")
        assert stack.cli("template", "build", "blob", str(tmp_path), timeout=400).returncode == 0
        parked = Counter.start(client.create())
        assert parked.next() == 1
        parked.box.suspend()
        client.create(memory_mib=256).delete()
        assert "login" in stack.cli("df").stderr
        stack.cli("login", "-u", stack.admin_name, stdin=stack.admin_password)

        (disk,) = json.loads(stack.cli("df", "--json").stdout)
        uses = {use["kind"]: use["size_bytes"] for use in disk["uses"]}
        assert uses.keys() >= {"templates", "boot_snapshots", "snapshots", "databases", "logs"}

        def adds_up():
            # The host keeps half of the base reserve for itself.
            disk, whole = host.df(), shutil.disk_usage(stack.home)
            counted = sum(use.size_bytes for use in disk.uses) + disk.free_bytes + 256 * MIB
            other = sum(use.size_bytes for use in disk.uses if use.kind == "other_files")
            return max(other, abs(counted - whole.used - whole.free)) < 64 * MIB

        wait_until(adds_up, "df to account for the disk, once the volume is not being resized")
        assert parked.box.id in stack.cli("df").stdout

        (pruned,) = json.loads(stack.cli("prune", "--json").stdout)
        assert "boot_snapshots" in {use["kind"] for use in pruned["freed"]}
        assert not list((stack.home / "worker/build-cache").iterdir())
        assert "nothing to free" in stack.cli("prune").stdout
        assert parked.next() == 2
        assert client.create("blob").run("stat -c %s ~/blob").text == f"{50 * MIB}\n"
