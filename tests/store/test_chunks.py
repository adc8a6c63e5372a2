"""A bucket holds each chunk once, for all the snapshots that descend from one another."""

import os
import random

import pytest

from sandmesh_common.errors import Reason
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import DeleteSnapshotRequest
from sandmesh_worker import reflinks
from sandmesh_worker.storage import chunk_index
from sandmesh_worker.storage.checksums import FileSums
from sandmesh_worker.storage.chunk_index import Index
from sandmesh_worker.storage.remote_snapshot import RemoteFolder
from sandmesh_worker.storage.shared_objects import SharedObjects
from tests.controller.world import refusal
from tests.store.hosts import KEY, THOUGHT, files_in, moved, read, rewrite_manifest, suspend, wake
from tests.worker.block_model import run_block_model
from tests.worker.fake_host import STORE_SECRET
from tests.worker.packed import packed_objects

MIB = 1 << 20
DATA = random.Random(1).randbytes(20 * MIB)
START = 16 * MIB


def write(host, offset, data):
    with host.sandbox.disk.open("r+b", buffering=0) as disk:
        os.pwrite(disk.fileno(), data, START + offset)


def data_of(host):
    return host.sandbox.disk.read_bytes()[START:][: len(DATA)]


async def forget(host, bucket, *snapshot_ids):
    for snapshot_id in snapshot_ids:
        await host.api.DeleteSnapshot(DeleteSnapshotRequest(snapshot_id=snapshot_id), None)
    SharedObjects(bucket, STORE_SECRET).sweep(spare_seconds=0)


def stored_bytes(bucket):
    return sum(bucket.read(key, 0, 1)[1] for key in bucket.keys(""))


def largest_key(bucket):
    return max(bucket.keys("shared/"), key=lambda key: bucket.read(key, 0, 1)[1])


@pytest.fixture
async def parked(first):
    """A snapshot with `DATA` on its disk."""
    write(first, 0, DATA)
    return await suspend(first)


@pytest.mark.parametrize("seed", range(2))
async def test_every_disk_equals_its_model_on_any_worker(new_host, seed):
    await new_host()
    hosts = [await new_host(), await new_host()]
    await run_block_model(hosts, seed, steps=50)


async def test_only_what_changed_goes_up_or_down(first, parked, new_host, deployment):
    second = await new_host()
    await wake(second, parked)
    write(second, MIB, changed := random.Random(2).randbytes(MIB))
    again, uploaded = await moved("up", suspend(second))
    await forget(second, deployment, parked)
    (third := await new_host()).id = second.id
    _, downloaded = await moved("down", wake(third, again))
    assert data_of(third) == DATA[:MIB] + changed + DATA[2 * MIB :]
    assert MIB < uploaded < 1.1 * MIB < len(DATA) < downloaded

    write(third, 0, changed)
    _, downloaded = await moved("down", wake(second, await suspend(third)))
    assert downloaded < 1.1 * MIB
    assert data_of(second) == changed * 2 + DATA[2 * MIB :]


async def test_forks_share_their_parents_chunks_and_outlive_it(first, new_host, deployment):
    write(first, 0, DATA)
    parent = (await first.do("Snapshot", snapshot_id=new_id("snp"), snapshot_key=KEY)).id
    children = [await suspend(first)]
    for number in range(2):
        await wake(host := await new_host(), parent)
        write(host, 0, bytes([number]))
        children.append(await suspend(host))
    await forget(first, deployment, parent, *children[:-1])
    assert len(DATA) < stored_bytes(deployment) < len(DATA) + 2 * MIB
    await wake(last := await new_host(), children[-1])
    assert data_of(last) == b"\x01" + DATA[1:]
    await forget(first, deployment, children[-1])
    assert deployment.keys("") == {}


async def test_unrelated_sandboxes_share_no_chunk(first, parked, deployment):
    first.id = new_id("sbx")
    await first.do("Start")
    write(first, 0, DATA)
    await suspend(first)
    assert stored_bytes(deployment) > 2 * len(DATA)


async def test_what_a_guest_deleted_leaves_the_bucket(first, parked, deployment, new_host):
    await wake(first, parked)
    with first.sandbox.disk.open("r+b") as disk:
        reflinks.punch_hole(disk.fileno(), START + MIB, len(DATA))
    again = await suspend(first)
    await forget(first, deployment, parked)
    assert stored_bytes(deployment) < 2 * MIB
    await wake(second := await new_host(), again)
    assert data_of(second) == DATA[:MIB].ljust(len(DATA), b"\0")


async def test_a_snapshot_names_a_bounded_number_of_packs(first, monkeypatch):
    monkeypatch.setattr(chunk_index, "MAX_PACKS", 3)
    for number in range(5):
        write(first, number * MIB, DATA[number * MIB :][:MIB])
        await wake(first, snapshot_id := await suspend(first))
    assert len(Index.read(first.home / "cache" / snapshot_id / "disk.index").packs) == 3


async def test_chunks_that_have_left_the_bucket_are_uploaded_again(
    first, parked, new_host, deployment
):
    await wake(first, parked)
    deployment.delete(largest_key(deployment))
    await wake(second := await new_host(), await suspend(first))
    assert data_of(second) == DATA


@pytest.mark.parametrize(
    "spoil", [lambda body: body[:MIB] + bytes(4) + body[MIB + 4 :], lambda body: body[:MIB]]
)
async def test_a_damaged_chunk_is_never_run_or_relied_on_again(
    first, parked, new_host, deployment, spoil
):
    key = largest_key(deployment)
    deployment.call("put_object", key, Body=spoil(read(deployment, key)))
    second = await new_host()
    error = await refusal(wake(second, parked))
    assert (error.reason, "disk part" in error.message) == (Reason.SNAPSHOT_CORRUPT, True)
    assert (second.driver.vms, files_in(second, "cache")) == ({}, [])
    await wake(first, parked)
    await wake(second, await suspend(first))
    assert data_of(second) == DATA


@pytest.mark.parametrize(
    ("part", "files"),
    [
        ("output", {"output/../../outside": FileSums.of(1, {})}),
        ("output", {"output/a": FileSums.of(1 << 40, {})}),
        ("network", {"disk": FileSums.of(1, {})}),
        ("disk", {"disk": FileSums.of(1 << 40, {})}),
        ("devices", {"devices": FileSums.of(7, {0: bytes(32)})}),
        ("devices", {"devices": FileSums(size=7, chunks=b"short")}),
    ],
)
async def test_an_index_is_not_believed_for_having_the_right_key(
    first, new_host, deployment, part, files
):
    remote = RemoteFolder(deployment, snapshot_id := await suspend(first), KEY)
    index = Index(files=files, packs=[], places=b"")
    remote.write(f"{part}.index", chunk_index.compress(index.encode()))
    rewrite_manifest(deployment, snapshot_id, lambda m: m["indexes"].update({part: index.digest}))
    second = await new_host()
    assert (await refusal(wake(second, snapshot_id))).reason is Reason.SNAPSHOT_CORRUPT
    assert (second.driver.vms, files_in(second, "cache")) == ({}, [])


async def test_a_late_write_of_an_earlier_attempt_is_not_mixed_in(first, new_host, deployment):
    snapshot_id = (await first.do("Snapshot", snapshot_id=new_id("snp"), snapshot_key=KEY)).id
    earlier = read(deployment, key := f"snapshots/{snapshot_id}/disk.index")
    first.vm.learn("later")
    await first.do("Suspend", snapshot_id=snapshot_id, snapshot_key=KEY)
    deployment.call("put_object", key, Body=earlier)
    error = await refusal(wake(await new_host(), snapshot_id))
    assert (error.reason, "its manifest names" in error.message) == (Reason.SNAPSHOT_CORRUPT, True)


async def test_a_packed_snapshot_in_the_bucket_still_wakes(first, parked, new_host, deployment):
    for key in deployment.keys(f"snapshots/{parked}/"):
        deployment.delete(key)
    for name, data in packed_objects(first.worker.archive.snapshots.local(parked)).items():
        RemoteFolder(deployment, parked, KEY).write(name, data)
    await wake(second := await new_host(), parked)
    await wake(third := await new_host(), await suspend(second))
    assert (third.vm.thought, data_of(third)) == (THOUGHT, DATA)
