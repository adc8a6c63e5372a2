"""Snapshots on a worker's own disk: what they cost, and what damage to them does."""

import asyncio
import errno
import os
import random
import shutil
import threading
from types import SimpleNamespace

import pytest

from sandmesh_common.errors import Reason
from sandmesh_common.ids import new_id
from sandmesh_worker.storage import checksums, snapshots, sparse
from sandmesh_worker.storage.manifest import PARTS
from sandmesh_worker.vm import machine
from tests.controller.world import refusal, until
from tests.support.filesystems import xfs, xfs_path  # noqa: F401
from tests.worker.block_model import run_block_model
from tests.worker.fake_host import FakeAgentClient, FakeHost
from tests.worker.packed import packed_objects

MIB = 1 << 20


@pytest.fixture
async def new_host(monkeypatch, xfs_path):  # noqa: F811
    """It stops its workers before `xfs_path` is removed."""
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    hosts = []

    async def new_host(parent, **settings):
        (home := parent / "home").mkdir()
        hosts.append(host := FakeHost(home, **settings))
        await host.start_worker()
        return host

    yield new_host
    for host in hosts:
        await host.stop_worker()


@pytest.fixture
async def host(new_host, xfs_path):  # noqa: F811
    host = await new_host(xfs_path)
    await host.do("Start")
    host.vm.learn("first")
    await host.start_process()
    return host


@pytest.fixture
def disk_reads(monkeypatch):
    """The numbers of the chunks of disks that were read for their checksums."""
    reads, read_chunk = [], checksums.read_chunk

    def counting(descriptor, number, size):
        if size == checksums.chunk_bytes("disk"):
            reads.append(number)
        return read_chunk(descriptor, number, size)

    monkeypatch.setattr(checksums, "read_chunk", counting)
    return reads


def write(path, offset, data):
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, offset)


def damage(host, snapshot_id, part, *, unseen=False):
    """`unseen` leaves the file's times as they were, as a failing disk would."""
    path = next(iter(checksums.files_of(host.home / "snapshots" / snapshot_id, part).values()))
    before = path.stat()
    write(path, 0, b"rot")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if unseen else 1)))


async def sealed_suspend(host):
    snapshot_id = await host.suspend()
    await host.worker.archive.sealer.wait()
    return snapshot_id


async def fork(host, snapshot_id):
    host.id = new_id("sbx")
    await host.do("Start", snapshot_id=snapshot_id)


@pytest.mark.parametrize(
    ("filesystem", "seed"), [("xfs_path", 0), ("xfs_path", 1), ("tmp_path", 2)]
)
async def test_every_disk_equals_its_model(new_host, request, monkeypatch, filesystem, seed):
    monkeypatch.setattr(checksums, "_WINDOW_BYTES", MIB)
    await run_block_model([await new_host(request.getfixturevalue(filesystem))], seed, steps=80)


async def test_a_suspend_and_a_wake_read_only_the_chunks_that_changed(host, disk_reads):
    write(host.sandbox.disk, 16 * MIB, random.Random(1).randbytes(32 * MIB))
    await host.do("Start", snapshot_id=await sealed_suspend(host))
    assert len(disk_reads) >= 128
    disk_reads.clear()
    write(host.sandbox.disk, 20 * MIB, b"changed")
    await host.do("Start", snapshot_id=await sealed_suspend(host))
    assert disk_reads == [20 * MIB // checksums.chunk_bytes("disk")]


async def test_a_fork_shares_its_parents_blocks_and_logs(host):
    write(host.sandbox.disk, 16 * MIB, random.Random(1).randbytes(32 * MIB))
    host.sandbox.processes.lose_running("ended")
    os.sync()
    (record,), free = host.sandbox.output.iterdir(), shutil.disk_usage(host.home).free
    stored = await host.do("Snapshot", snapshot_id=new_id("snp"))
    for _ in range(3):
        await fork(host, stored.id)
    assert free - shutil.disk_usage(host.home).free < 4 * MIB < 32 * MIB < stored.size_bytes
    assert record.stat().st_nlink == 5


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("when", ["unsealed", "sealed", "between workers", "a day later"])
async def test_a_damaged_part_is_named_and_never_run(host, monkeypatch, part, when):
    gate, seal = threading.Event(), snapshots.LocalSnapshot.seal
    monkeypatch.setattr(snapshots.LocalSnapshot, "seal", lambda *a: gate.wait(60) and seal(*a))
    snapshot_id = await host.suspend()
    if when == "unsealed":
        damage(host, snapshot_id, part)
        assert (await refusal(fork(host, snapshot_id))).reason is Reason.SNAPSHOT_CORRUPT
    gate.set()
    await host.worker.archive.sealer.wait()
    if when != "unsealed":
        damage(host, snapshot_id, part, unseen=when != "sealed")
    if when == "a day later":
        monkeypatch.setattr(snapshots, "TRUST_SECONDS", 0)
    elif when != "sealed":
        await host.replace_worker()
    error = await refusal(fork(host, snapshot_id))
    assert (error.reason, f"the {part} part" in error.message) == (Reason.SNAPSHOT_CORRUPT, True)
    assert not host.driver.vms


async def test_a_wake_reads_ahead_what_the_guest_was_using(host, monkeypatch):
    snapshot_id, advice = await sealed_suspend(host), []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *rest: advice.append(rest))
    await host.do("Start", snapshot_id=snapshot_id)
    await until(lambda: advice == [(0, 4096, os.POSIX_FADV_WILLNEED)])


async def test_a_restart_takes_the_disk_when_all_else_is_damaged(host):
    snapshot_id = await sealed_suspend(host)
    for part in (*set(PARTS) - {"disk"}, "manifest.json"):
        damage(host, snapshot_id, part)
    await host.replace_worker()
    await host.do("Start", restart={})
    assert (host.vm.thought, host.vm.on_disk) == ("", "first")


async def test_the_next_worker_seals_what_a_killed_one_had_not(host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots.LocalSnapshot, "seal", lambda *_: None)
        snapshot_id = await sealed_suspend(host)
    await host.replace_worker()
    await host.worker.archive.sealer.wait()
    damage(host, snapshot_id, "disk", unseen=True)
    await host.replace_worker()
    assert (await refusal(fork(host, snapshot_id))).reason is Reason.SNAPSHOT_CORRUPT


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
async def test_a_seal_that_fails_is_tried_again(host, monkeypatch, number):
    failures, read_chunk = [OSError(number, "once")], checksums.read_chunk

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return read_chunk(*arguments)

    monkeypatch.setattr(checksums, "read_chunk", failing)
    snapshot_id = await sealed_suspend(host)
    assert (failures, host.worker.archive.snapshots.local(snapshot_id).sealed) == ([], True)
    await host.replace_worker()
    await host.do("Start", snapshot_id=snapshot_id)
    assert host.vm.on_disk == "first"


async def test_a_sandbox_that_wakes_often_still_has_its_disk_read_daily(
    host, monkeypatch, disk_reads
):
    write(host.sandbox.disk, 20 * MIB, b"never changed")
    clock, days_read = SimpleNamespace(now=0), []
    monkeypatch.setattr(snapshots, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for _ in range(5):
        snapshot_id = await sealed_suspend(host)
        disk_reads.clear()
        clock.now += 0.6 * snapshots.TRUST_SECONDS
        await host.do("Start", snapshot_id=snapshot_id)
        days_read.append(bool(disk_reads))
    assert days_read == [False, True, False, True, False]


async def test_snapshots_that_are_deleted_while_they_wait_for_a_seal_hold_nothing(
    host, monkeypatch
):
    await host.do("Start", snapshot_id=await sealed_suspend(host))
    monkeypatch.setattr(host.worker.archive.sealer, "_turns", asyncio.Semaphore(0))
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        stored = await host.do("Snapshot", snapshot_id=new_id("snp"))
        await host.worker.archive.delete(stored.id)
    await until(lambda: len(os.listdir("/proc/self/fd")) <= before)


async def test_a_snapshot_is_whole_without_the_one_before_and_its_boot_snapshot(host):
    first = await sealed_suspend(host)
    await host.do("Start", snapshot_id=first)
    host.vm.learn("second")
    second = await host.suspend()
    await host.worker.archive.delete(first)
    await host.stop_worker()
    shutil.rmtree(host.home / "bases")
    await host.start_worker()
    await host.do("Start", snapshot_id=second)
    assert (host.vm.thought, host.vm.on_disk) == ("second", "second")


async def test_snapshots_may_be_on_another_filesystem(new_host, xfs_path, tmp_path):  # noqa: F811
    host = await new_host(xfs_path, snapshot_folder=tmp_path)
    await host.do("Start")
    host.vm.learn("first")
    process = await host.start_process()
    host.sandbox.processes.lose_running("ended")
    await fork(host, snapshot_id := await host.suspend())
    assert (host.vm.thought, host.vm.on_disk) == ("first", "first")
    assert host.sandbox.processes.get(process.id).outcome.message == "ended"
    assert os.listdir(host.home / "images") == os.listdir(tmp_path) == [snapshot_id]


@pytest.mark.parametrize("damaged", [None, "memory", "base"])
async def test_a_packed_snapshot_wakes_unless_it_is_damaged(host, damaged):
    snapshot = host.worker.archive.snapshots.local(await sealed_suspend(host))
    objects = packed_objects(snapshot)
    shutil.rmtree(snapshot.folder)
    snapshot.folder.mkdir()
    for name, data in objects.items():
        (snapshot.folder / name).write_bytes(data[:-1] if name == damaged else data)
    if damaged == "base":
        write(next(host.home.glob("bases/*/memory")), 0, b"rot")
    await host.replace_worker()
    if damaged:
        assert (await refusal(fork(host, snapshot.id))).reason is Reason.SNAPSHOT_CORRUPT
        return
    await fork(host, snapshot.id)
    await host.do("Start", snapshot_id=await host.suspend())
    assert (host.vm.thought, host.vm.on_disk) == ("first", "first")
    assert len(host.sandbox.processes.list().processes) == 1
    assert sparse.allocated_bytes(host.sandbox.disk) < 8 * MIB
