"""Tests that need working KVM. `test_firecracker.py` runs them in the lab."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sandmesh_checks.harness import leaks
from sandmesh_worker.drivers import probe
from sandmesh_worker.drivers.choice import choose_driver
from sandmesh_worker.drivers.firecracker import api
from sandmesh_worker.drivers.interface import Rates
from tests.drivers.fixtures import MIB, host, saved, shared_host  # noqa: F401
from tests.drivers.shell import run

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_auto_chooses_firecracker_and_remembers_its_probe(host, monkeypatch):  # noqa: F811
    assert (host.driver.name, host.driver.hardware_isolation) == ("firecracker", True)
    monkeypatch.delattr(probe, "_boot_save_and_restore")
    settings = host.settings.model_copy(update={"driver": "auto"})
    driver, reason = await choose_driver(settings, settings.home / "vms", host.assets)
    assert (driver.name, reason) == ("firecracker", "KVM runs a guest on this host")


async def test_a_restored_vm_has_its_own_limits_a_safe_clock_and_its_timer_thread(host, saved):  # noqa: F811
    spec = replace(await host.spec_for(saved), rates=Rates(7, 800, 9))
    vm = await host.driver.restore(spec, saved.image)
    config = await api.request(Path(f"/proc/{vm.pid}/root/api.sock"), "GET", "/vm/config")
    disks = [drive["rate_limiter"] for drive in config["drives"]]
    assert [(d["bandwidth"]["size"], d["ops"]["size"]) for d in disks] == [(7 * MIB, 800)] * 3
    (link,) = config["network-interfaces"]
    for direction in ("rx_rate_limiter", "tx_rate_limiter"):
        assert link[direction]["bandwidth"]["size"] == 9 * MIB, json.dumps(link)

    await vm.resume()
    clock = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
    assert await run(vm, f"cat {clock}") == "kvm-clock"
    groups = [group for group in leaks.cgroups(host.settings) if group.name == vm.id]
    members = {pid for group in groups for pid in (group / "cgroup.procs").read_text().split()}
    assert f"kvm-pit/{vm.pid}\n" in {Path(f"/proc/{pid}/comm").read_text() for pid in members}
