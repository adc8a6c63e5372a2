"""A sandbox that leaves a worker, comes back to it, or is only taken in to be read."""

import pytest

from sandmesh.v1 import processes_pb2
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_worker.vm import machine
from tests.controller.world import refusal
from tests.worker.fake_host import FakeAgentClient, FakeHost


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    host = FakeHost(tmp_path)
    await host.start_worker()
    await host.do("Start")
    host.vm.learn("first")
    yield host
    await host.registry.detach()


def forget(host, generation):
    fence = {"sandbox_id": host.id, "generation": generation}
    return host.api.ForgetSandbox(worker_pb2.ForgetSandboxRequest(fence=fence), None)


async def process_ids(host):
    request = processes_pb2.ListProcessesRequest(sandbox_id=host.id)
    return [each.id for each in (await host.api.ListProcesses(request, None)).processes]


async def test_forgetting_ends_a_stale_vm_sends_its_readers_on_and_shuts_out_old_starts(host):
    reader = host.sandbox.processes.read_output((await host.start_process()).id)
    late_start = host.order("Start", restart={})
    await forget(host, host.generation)
    assert (host.driver.vms, host.slots.claimed, host.folder.exists()) == ({}, set(), False)
    assert (await refusal(anext(reader))).reason is Reason.UNAVAILABLE
    assert (await refusal(late_start())).reason is Reason.STALE_COMMAND
    assert list(host.registry) == []


@pytest.mark.parametrize("forgotten_first", [True, False])
async def test_a_sandbox_that_comes_back_has_its_snapshots_logs_and_not_the_old_ones(
    host, forgotten_first
):
    kept = await host.start_process()
    snapshot_id = await host.suspend()
    await host.do("Start", snapshot_id=snapshot_id)
    await host.start_process()
    await host.suspend()
    host.generation = elsewhere = host.generation + 1
    if forgotten_first:
        await forget(host, elsewhere)

    await host.do("Start", snapshot_id=snapshot_id, arrival_generation=elsewhere + 1)
    await forget(host, elsewhere)
    await host.replace_worker()
    await forget(host, elsewhere)
    assert (host.vm.thought, await process_ids(host)) == ("first", [kept.id])


async def test_a_repeated_start_after_a_move_keeps_the_vm(host):
    start = host.order("Start", snapshot_id=await host.suspend(), arrival_generation=2)
    await start()
    host.vm.learn("second")
    await start()
    assert host.vm.thought == "second"


async def test_a_sandbox_that_is_taken_in_shows_its_processes_and_runs_nothing(host):
    process = await host.start_process()
    snapshot_id = await host.suspend()
    await forget(host, host.generation)
    with pytest.raises(ServiceError):
        await process_ids(host)

    host.generation += 1
    take_in = host.order("Host", snapshot_id=snapshot_id)
    assert (await take_in()).snapshot.id == snapshot_id
    await host.replace_worker()
    assert (host.state, await process_ids(host), host.driver.vms) == ("suspended", [process.id], {})
    await host.do("Start", snapshot_id=snapshot_id)
    await take_in()
    assert (host.state, host.vm.thought) == ("running", "first")
