"""Chooses this host's driver. A host with KVM emulates only if a setting says so."""

import asyncio
import os
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.host import facts
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_guest.assets import AssetError, BootAssets
from sandmesh_worker.drivers import host, probe
from sandmesh_worker.drivers.driver import JailingDriver
from sandmesh_worker.drivers.firecracker.release import find_programs
from sandmesh_worker.drivers.firecracker.vmm import Firecracker
from sandmesh_worker.drivers.interface import Driver, DriverError, Rates
from sandmesh_worker.drivers.jails import running_drivers
from sandmesh_worker.drivers.qemu.vmm import Qemu

_OR_EMULATE = "set SANDMESH_DRIVER=qemu to emulate, which is not a security boundary"


async def choose_driver(
    settings: WorkerServiceSettings, folder: Path, assets: BootAssets
) -> tuple[Driver, str]:
    """Returns the driver, and one line that says why it was chosen. `folder` holds its jails."""
    try:
        _check_host(folder)
        running = running_drivers(folder, ignoring=probe.VM_ID)
        name, reason = _decide(settings, running)
        if name == "qemu":
            return await asyncio.to_thread(_qemu, settings, folder), reason
        driver = await asyncio.to_thread(_firecracker, settings, folder)
        # Skip the probe if VMs are running: they prove KVM works, and adopting them must not wait.
        if not running and (
            cause := await probe.failure(driver, folder, assets, Rates.of(settings))
        ):
            await driver.close()
            raise StartupError(
                f"Firecracker {driver.version} cannot run a guest on this host's KVM: {cause}; "
                f"see `sandmesh doctor`, or {_OR_EMULATE}"
            )
        return driver, reason
    except (OSError, AssetError, DriverError) as error:
        raise StartupError(f"cannot set up a VM driver: {error}") from error


def _decide(settings: WorkerServiceSettings, running: set[str]) -> tuple[str, str]:
    if settings.driver != "auto":
        if others := running - {settings.driver}:
            # This driver could not adopt them, and would end them as leftovers.
            raise StartupError(
                f"SANDMESH_DRIVER is {settings.driver}, but this stack has {min(others)} VMs "
                "running; unset it, and stop the stack or drain the worker first"
            )
        return settings.driver, f"SANDMESH_DRIVER is {settings.driver}"
    if running:
        return min(running), "this stack's running VMs use it"
    if reason := facts.kvm_absence():
        return "qemu", reason
    return "firecracker", "KVM runs a guest on this host"


def _qemu(settings: WorkerServiceSettings, folder: Path) -> Driver:
    return JailingDriver(Qemu(settings, folder), settings, folder)


def _firecracker(settings: WorkerServiceSettings, folder: Path) -> Driver:
    if obstacle := host.kvm_obstacle():
        raise StartupError(
            f"Firecracker needs KVM, but {obstacle}; enable virtualization (nested, on a VM), "
            f"or {_OR_EMULATE}"
        )
    if os.statvfs(folder).f_flag & os.ST_NODEV:
        raise StartupError(f"{folder} is mounted nodev, where no jail works; move SANDMESH_HOME")
    programs = find_programs(settings, own_copies=folder / "downloads")
    return JailingDriver(Firecracker(programs, folder), settings, folder)


def _check_host(folder: Path) -> None:
    if os.geteuid():
        raise StartupError("confining VMs needs root; run this with sudo")
    if (machine := os.uname().machine) != "x86_64":
        raise StartupError(f"the VM drivers run on x86-64 only, not {machine}; use such a host")
    if not os.path.exists("/dev/net/tun"):
        raise StartupError(
            "/dev/net/tun is missing; run `modprobe tun`, or give it to the container"
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise StartupError(f"{folder} is mounted noexec, where no jail works; move SANDMESH_HOME")
