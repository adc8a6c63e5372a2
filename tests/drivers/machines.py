"""Real VMs without a worker, for the tests of the drivers and of the guest.

    async with open_host() as host:
        first = await host.boot()               # first.vm is running
        saved = await host.save(first)          # pauses it
        second = await host.restore(saved)      # running, on its own copy of the disk

`SANDMESH_DRIVER` chooses the driver; it is QEMU unless that says `firecracker`.
"""

import asyncio
import itertools
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from sandmesh_common.settings import Settings, load_settings
from sandmesh_guest.assets import Assets, ensure_assets, make_writable_disk
from sandmesh_worker.drivers.choice import choose_driver
from sandmesh_worker.drivers.interface import Driver, Extent, MemoryImage, Rates, Vm, VmSpec
from sandmesh_worker.drivers.tap import TUNSETPERSIST, attach
from sandmesh_worker.threads import enter_network_namespace, in_own_thread

TAP = "tap0"
MAC = "06:00:00:00:00:02"


@dataclass
class Machine:
    vm: Vm
    spec: VmSpec
    # What it was restored from.
    image: MemoryImage | None = None


@dataclass(frozen=True)
class Saved:
    spec: VmSpec
    image: MemoryImage
    disk: Path
    extents: list[Extent]


@cache
def guest_assets() -> Assets:
    return ensure_assets(load_settings().cache, progress=print)


def make_namespace_with_tap(name: str) -> int:
    """Moves the calling thread to a network that leads nowhere, and ends with the descriptor."""
    enter_network_namespace(None)
    os.close(attach(name, TUNSETPERSIST, 1))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Host:
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self.settings = settings
        self.driver = driver
        self.assets = guest_assets()
        self._namespaces = ExitStack()
        self._numbers = itertools.count()

    def new_path(self, name: str) -> Path:
        """A free name on the filesystem that jails link from."""
        return self.settings.home / f"{next(self._numbers)}-{name}"

    async def spec(self, *, disk_mib: int = 1024, **changes) -> VmSpec:
        """A new id, namespace and empty disk. `changes` replaces any field."""
        number = next(self._numbers)
        if "writable_disk" not in changes:
            changes["writable_disk"] = self.new_path("disk")
            await asyncio.to_thread(make_writable_disk, changes["writable_disk"], disk_mib)
        namespace = await in_own_thread(lambda: make_namespace_with_tap(TAP))
        self._namespaces.callback(os.close, namespace)
        fields = {
            "id": f"vm_{number}",
            "vcpus": 1,
            "memory_mib": 512,
            "kernel": self.assets.kernel.path,
            "initramfs": self.assets.initramfs.path,
            "agent_disk": self.assets.agent_disk.path,
            "template_disk": self.assets.base.path,
            "rates": Rates.of(self.settings),
            "network_namespace": Path(f"/proc/{os.getpid()}/fd/{namespace}"),
            "tap": TAP,
            "mac": MAC,
        }
        return VmSpec(**fields | changes)

    async def boot(self, **changes) -> Machine:
        spec = await self.spec(**changes)
        return Machine(await self.driver.boot(spec), spec)

    async def save(self, machine: Machine, *, consume: bool = False) -> Saved:
        """Pauses the machine, and makes a whole image of it and a copy of its disk.

        `consume` destroys the machine and deletes its image's memory, which nothing else may need.
        """
        state, memory = self.new_path("state"), self.new_path("memory")
        await machine.vm.pause()
        extents = await machine.vm.save(state, memory)
        if consume:
            await machine.vm.destroy()
            if machine.image:
                machine.image.memory.unlink()
        disk = await self.copy(machine.spec.writable_disk)
        return Saved(
            machine.spec, MemoryImage(state, memory, machine.vm.compatibility), disk, extents
        )

    async def spec_for(self, saved: Saved) -> VmSpec:
        fresh = await self.spec(writable_disk=await self.copy(saved.disk))
        own = ("id", "writable_disk", *(() if saved.spec.offline else ("network_namespace",)))
        return replace(saved.spec, **{name: getattr(fresh, name) for name in own})

    async def restore(self, saved: Saved, *, paused: bool = False) -> Machine:
        spec = await self.spec_for(saved)
        vm = await self.driver.restore(spec, saved.image)
        if not paused:
            await vm.resume()
        return Machine(vm, spec, saved.image)

    async def copy(self, source: Path) -> Path:
        target = self.new_path("copy")
        command = ["cp", "--sparse=auto", source, target]
        await asyncio.to_thread(subprocess.run, command, check=True)
        return target

    def close_namespaces(self) -> None:
        self._namespaces.close()

    async def remove_all(self) -> None:
        for vm_id in self.driver.existing():
            await self.driver.remove(vm_id)


@asynccontextmanager
async def open_host() -> AsyncIterator[Host]:
    """A driver with a home of its own. Every VM and file is gone afterwards."""
    assets = guest_assets()
    settings = load_settings()
    with ExitStack() as opened:
        # In the cache, since jails hard-link its files.
        home = opened.enter_context(tempfile.TemporaryDirectory(dir=settings.cache, prefix="test-"))
        name = "firecracker" if settings.driver == "firecracker" else "qemu"
        settings = settings.model_copy(update={"home": Path(home), "driver": name})
        driver, _ = await choose_driver(settings, settings.home / "vms", assets)
        host = Host(settings, driver)
        opened.callback(host.close_namespaces)
        try:
            yield host
        finally:
            await host.remove_all()
            await host.driver.close()
