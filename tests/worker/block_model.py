"""Random writes, discards, suspends and forks of fake VMs, with each disk compared to a model."""

import os
import random

from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import DeleteSnapshotRequest
from sandmesh_worker import reflinks
from tests.worker.fake_host import PAGE

# The part of each disk that is written. It has several chunks, and none of the disk's own data.
START, SIZE = 48 << 20, 4 << 20
KEY = bytes(range(32))
MOST_SANDBOXES = 4


async def run_block_model(hosts, seed, steps):
    """A wake or a fork goes to any of `hosts`, which must share a store."""
    chance = random.Random(seed)
    # Each sandbox's host, its disk's model, and the snapshot that it came from.
    boxes, named = [], []

    async def start(content, snapshot_id=""):
        host = chance.choice(hosts)
        host.id = new_id("sbx")
        source = {"snapshot_id": snapshot_id, "snapshot_keys": {snapshot_id: KEY}}
        await host.do("Start", **(source if snapshot_id else {}))
        boxes.append((host, host.id, host.generation, bytearray(content)))
        assert read(host) == content

    def read(host):
        with host.sandbox.disk.open("rb") as disk:
            return os.pread(disk.fileno(), SIZE, START)

    await start(bytes(SIZE))
    for _ in range(steps):
        box = host, host.id, generation, model = chance.choice(boxes)
        verb = chance.choice(["write"] * 6 + ["discard"] * 2 + ["suspend", "snapshot", "fork"])
        offset = chance.randrange(0, SIZE, PAGE)
        length = min(PAGE << chance.randrange(10), SIZE - offset)
        if verb in ("write", "discard"):
            data = chance.choice([bytes(length), *[chance.randbytes(length)] * 5])
            with host.sandbox.disk.open("r+b", buffering=0) as disk:
                if verb == "write":
                    os.pwrite(disk.fileno(), data, START + offset)
                else:
                    reflinks.punch_hole(disk.fileno(), START + offset, length)
            model[offset : offset + length] = data if verb == "write" else bytes(length)
            continue
        snapshot_id, latest, host.generation = new_id("snp"), host.generation, generation
        order = "Suspend" if verb == "suspend" else "Snapshot"
        await host.do(order, snapshot_id=snapshot_id, snapshot_key=KEY)
        host.generation = latest
        named.append((snapshot_id, bytes(model)))
        if chance.random() < 0.7:
            await host.worker.archive.sealer.wait()
        if verb == "suspend" or len(boxes) == MOST_SANDBOXES:
            assert verb == "suspend" or read(host) == model
            boxes.remove(box)
            await host.delete()
        if verb != "snapshot" or not boxes:
            await start(model, snapshot_id)
        if len(named) > 3:
            gone, _ = named.pop(chance.randrange(len(named)))
            await host.api.DeleteSnapshot(DeleteSnapshotRequest(snapshot_id=gone), None)
    for host, host.id, _, model in boxes:
        assert read(host) == model
    # New workers trust nothing, so they check every checksum that was inherited.
    for host in hosts:
        await host.replace_worker()
    for snapshot_id, content in named:
        await start(content, snapshot_id)
