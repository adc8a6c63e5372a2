"""Memory that cannot be restored costs no snapshot, and a snapshot keeps what it needs."""

from unittest.mock import AsyncMock

import pytest

from sandmesh_common.errors import Reason
from sandmesh_common.internal.v1.worker_pb2 import DeleteSnapshotRequest
from sandmesh_worker.drivers.interface import DriverError, MissingVmmError, Rates
from sandmesh_worker.network.egress import Network
from sandmesh_worker.vm import machine
from tests.controller.world import refusal
from tests.worker.fake_host import FakeAgentClient, FakeHost


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    (home := tmp_path / "home").mkdir()
    host = FakeHost(home)
    host.driver.use_vmm("7.2.0")
    await host.start_worker()
    yield host
    await host.registry.detach()


@pytest.fixture
async def snapshot_id(host):
    await host.do("Start")
    host.vm.learn("first")
    return await host.suspend()


def die_at_the_next_resume(host):
    def before_each(call):
        if call == "resume":
            host.faults.before_each = None
            host.vm.ended.set()
            host.faults.errors["resume"].append(DriverError("KVM refused to enter the guest"))

    host.faults.before_each = before_each


def versions(host):
    return sorted(kept.manifest.version for kept in host.driver.vmms.listed())


async def test_a_boot_snapshot_that_does_not_restore_is_made_again_within_the_create(host):
    broken = await host.worker.images.boot_snapshot(host.default)
    host.faults.errors["restore"].append(DriverError("cannot load its state"))
    await host.do("Start")
    assert host.state == "running"
    assert host.sandbox.record.vm_info.boot_snapshot_id != broken.manifest.id
    await host.collect()
    assert not broken.folder.exists()


async def test_a_boot_snapshot_whose_guest_dies_at_once_is_not_used_again(host):
    broken = await host.worker.images.boot_snapshot(host.default)
    die_at_the_next_resume(host)
    await refusal(host.do("Start"))
    assert await host.worker.images.boot_snapshot(host.default) is not broken


async def test_a_wake_whose_vmm_dies_before_the_guest_answers_keeps_the_snapshot(host, snapshot_id):
    die_at_the_next_resume(host)
    assert "KVM refused" in (await refusal(host.do("Start", snapshot_id=snapshot_id))).message
    assert not host.sandbox.status.observe().has_run
    await host.replace_worker()
    await host.do("Start", snapshot_id=snapshot_id)
    assert (host.vm.thought, host.vm.on_disk) == ("first", "first")


async def test_a_guest_that_has_answered_is_not_taken_back_to_its_snapshot(
    host, snapshot_id, monkeypatch
):
    monkeypatch.setattr(FakeAgentClient, "has_answered", True)
    die_at_the_next_resume(host)
    await refusal(host.do("Start", snapshot_id=snapshot_id))
    assert host.sandbox.status.observe().has_run
    assert host.sandbox.disk.exists()


async def test_each_refusal_names_its_cause_and_the_way_out_and_keeps_the_snapshot(host):
    await host.do("Start")
    host.vm.learn("first")
    snapshot_id = await host.suspend()

    async def cause(**fields):
        error = await refusal(host.do("Start", snapshot_id=snapshot_id, **fields))
        assert (error.reason, "cold=True" in error.message) == (Reason.SNAPSHOT_INCOMPATIBLE, True)
        return error.message

    assert "with a network device" in await cause(offline=True)
    host.faults.errors["restore"].append(MissingVmmError("its copy is damaged"))
    assert "its copy is damaged" in await cause()
    await host.do("Start", snapshot_id=snapshot_id)
    assert host.vm.thought == "first"


async def test_a_cold_start_takes_over_the_count_of_wildcard_names(host, monkeypatch):
    monkeypatch.setattr(Network, "export_state", AsyncMock(return_value=b"counted"))
    monkeypatch.setattr(Network, "enforce", enforce := AsyncMock())
    await host.do("Start")
    await host.do("Start", snapshot_id=await host.suspend(), cold=True)
    assert enforce.call_args.args[-1] == b"counted"


async def test_a_vmm_is_kept_while_a_vm_or_a_snapshot_needs_it_and_no_longer(host):
    await host.do("Start")
    older = host.driver.compatibility
    host.driver.use_vmm("10.0.0")
    await host.replace_worker()
    await host.collect()
    assert (versions(host), host.sandbox.status.observe().compatibility) == (
        ["10.0.0", "7.2.0"],
        older,
    )

    snapshot_id = await host.suspend()
    origin = host.worker.archive.manifests[snapshot_id].origin
    assert (origin.driver_version, origin.compatibility) == ("7.2.0", older)
    await host.collect()
    assert versions(host) == ["10.0.0", "7.2.0"]

    await host.do("Start", restart={})
    await host.api.DeleteSnapshot(DeleteSnapshotRequest(snapshot_id=snapshot_id), None)
    await host.collect()
    assert versions(host) == ["10.0.0"]


async def test_a_start_gets_its_own_rates_and_an_offline_one_gets_no_tap(host):
    await host.do("Start", offline=True, rate_limits={"disk_mib_per_second": 3})
    defaults = Rates.of(host.settings)
    assert host.vm.spec.rates == Rates(
        3, defaults.disk_operations_per_second, defaults.network_mib_per_second
    )
    assert (host.vm.spec.network_namespace, host.vm.spec.tap) == (None, "")
    await host.do("Start", snapshot_id=await host.suspend(), offline=True)
    assert host.vm.spec.offline
