"""A snapshot without memory, on its own worker and through a bucket."""

import pytest

from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_common.compatibility import DISK_ONLY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import SAVING_DISK_ONLY, SAVING_DISK_ONLY_IF_FLUSHED
from sandmesh_worker import limits
from tests.controller.world import refusal
from tests.store.hosts import KEY, THOUGHT, wake
from tests.worker.fake_host import FakeAgentClient


async def stall(_, **options):
    raise ServiceError(Reason.UNAVAILABLE, "no answer")


async def suspend(host, saving):
    fields = {"snapshot_id": new_id("snp"), "snapshot_key": KEY, "saving": saving}
    return (await host.do("Suspend", **fields)).snapshot


@pytest.mark.parametrize("moves", [False, True])
async def test_no_memory_is_stored_and_any_worker_boots_the_disk(first, new_host, moves):
    process = await first.start_process()
    stored = await suspend(first, SAVING_DISK_ONLY)
    folder = first.worker.archive.snapshots.local(stored.id).folder
    assert [(folder / part).stat().st_blocks for part in ("memory", "devices")] == [0, 0]
    assert first.sandbox.processes.get(process.id).outcome.kind == Outcome.KIND_LOST

    host = await new_host() if moves else first
    host.id, host.default = first.id, first.default
    assert (await refusal(wake(host, stored.id))).reason is Reason.SNAPSHOT_INCOMPATIBLE
    await host.do("Start", restart={"snapshot_id": stored.id}, snapshot_keys={stored.id: KEY})
    assert (host.vm.thought, host.vm.on_disk) == ("", THOUGHT)
    assert host.sandbox.processes.get(process.id).outcome.kind == Outcome.KIND_LOST


async def test_a_guest_that_does_not_flush_keeps_its_memory(first, monkeypatch):
    monkeypatch.setattr(FakeAgentClient, "flush", stall)
    assert "has not flushed" in (await refusal(suspend(first, SAVING_DISK_ONLY))).message
    assert (first.state, first.vm.paused) == ("running", False)
    stored = await suspend(first, SAVING_DISK_ONLY_IF_FLUSHED)
    assert stored.compatibility != DISK_ONLY
    await wake(first, stored.id)
    assert first.vm.thought == THOUGHT


@pytest.mark.parametrize("saving", [SAVING_DISK_ONLY, SAVING_DISK_ONLY_IF_FLUSHED])
async def test_a_guest_that_is_stopped_after_its_freeze_keeps_running(first, monkeypatch, saving):
    with monkeypatch.context() as late:
        late.setattr(limits, "TRUSTED_FREEZE_SECONDS", 0)
        assert (await refusal(suspend(first, saving))).reason is Reason.UNAVAILABLE
    assert (first.state, first.vm.paused, first.vm.thought) == ("running", False, THOUGHT)
    assert (await suspend(first, saving)).compatibility == DISK_ONLY


@pytest.mark.parametrize("flushes", [False, True])
async def test_the_next_worker_knows_whether_a_paused_guest_flushed(first, monkeypatch, flushes):
    if not flushes:
        monkeypatch.setattr(FakeAgentClient, "flush", stall)
    await first.do("Pause")
    await first.replace_worker()
    if flushes:
        assert (await suspend(first, SAVING_DISK_ONLY)).compatibility == DISK_ONLY
    else:
        assert "has not flushed" in (await refusal(suspend(first, SAVING_DISK_ONLY))).message
