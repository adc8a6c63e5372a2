"""What the worker needs from a VMM. Both drivers implement it, and one suite tests both."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sandmesh_common.settings.rates import RateLimitSettings
from sandmesh_worker.drivers.library import VmmLibrary


class DriverError(Exception):
    """A VMM operation failed. The message says which, and the cause is chained."""


class MissingVmmError(DriverError):
    """The VMM that saved an image is not on this worker, or is damaged."""


@dataclass(frozen=True)
class Rates:
    """How fast a guest may use each of its disks, and the network in each direction."""

    disk_mib_per_second: int
    disk_operations_per_second: int
    network_mib_per_second: int

    @classmethod
    def of(cls, settings: RateLimitSettings) -> "Rates":
        return cls(**{name: getattr(settings, name) for name in RateLimitSettings.model_fields})


@dataclass(frozen=True)
class VmSpec:
    """A VM to start. A restore must use the shape, devices and read-only files that were saved."""

    id: str
    vcpus: int
    memory_mib: int
    # Shared files: root-owned, read-only, and on the same filesystem as the driver's folder.
    kernel: Path
    initramfs: Path
    agent_disk: Path  # /dev/vda
    template_disk: Path  # /dev/vdb
    # /dev/vdc. The driver links it into the jail; the file outlives the VM.
    writable_disk: Path
    rates: Rates
    # Its slot's namespace and tap. Without them the machine has no network device, and its VMM
    # gets an empty namespace.
    network_namespace: Path | None = None
    tap: str = ""
    mac: str = ""
    # For a boot: the guest first grows the writable disk's filesystem to the size of that file.
    grow_disk: bool = False

    @property
    def offline(self) -> bool:
        return self.network_namespace is None


@dataclass(frozen=True)
class MemoryImage:
    """A VM's saved RAM and devices. The files are shared, read-only, and never written again."""

    device_state: Path
    # All of the guest's RAM, sparse. A restore maps it privately.
    memory: Path
    # Of the VM that was saved. Empty for one that had the driver's own.
    compatibility: str = ""


@dataclass(frozen=True)
class Extent:
    """A page-aligned range of a memory file."""

    offset: int
    length: int


@dataclass(frozen=True)
class VmUsage:
    """The CPU time and memory that one VM has used on the host."""

    cpu_seconds: float
    # Memory that is this VM's alone, without the pages that it shares with its image.
    memory_bytes: int


class Vm(Protocol):
    """A confined VMM process. It outlives this object and the worker; only `destroy` ends it."""

    @property
    def id(self) -> str: ...

    @property
    def pid(self) -> int: ...

    @property
    def version(self) -> str:
        """The version of this VM's VMM, which may be older than the driver's."""

    @property
    def compatibility(self) -> str:
        """What is needed to restore its memory. See `sandmesh_common.compatibility`."""

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Opens the byte stream to the agent, in place of any earlier one.

        Raises `ConnectionError` while the agent does not listen. The stream may still be reset,
        or begin with an earlier connection's bytes: the protocol above it shakes hands.
        """

    async def pause(self) -> None:
        """Stops the vCPUs. Safe to repeat."""

    async def resume(self) -> None:
        """Runs the vCPUs, also after `save`. Safe to repeat."""

    async def is_paused(self) -> bool: ...

    def freeze(self) -> None:
        """Stops the whole VMM at once, from any thread. It answers nothing until `thaw`."""

    def thaw(self) -> None:
        """Undoes `freeze`, also an earlier worker's. Safe to repeat."""

    def written_bytes(self) -> int:
        """How much the VMM has written to files. Any thread may ask."""

    async def save(self, device_state: Path, memory: Path) -> list[Extent]:
        """Writes a paused VM's state to two new root-owned files, and leaves it paused.

        `memory` is the whole of RAM, and sparse. It is a clone of the image that this VM was
        restored from, with the returned extents written over it. Every disk write that the guest
        has made is in `writable_disk` on return. The agent's stream may be reset.
        """

    def working_set(self) -> list[Extent]:
        """The parts of RAM that it has used since it started. Empty if it has ended. It blocks."""

    def unsaved_bytes(self) -> int:
        """The most that `save` would now write over that clone. It blocks."""

    def cpu_seconds(self) -> float:
        """The CPU time used, which is cheaper to read than all of `usage`."""

    def usage(self) -> VmUsage: ...

    def console(self) -> str:
        """The bounded end of the serial console, made safe to print."""

    async def wait(self) -> str:
        """Returns once the VMM has ended (panic, power-off, reboot, kill), with the reason."""

    async def detach(self) -> None:
        """Closes our handles to the VM and leaves it as it is, for a later `adopt`."""

    async def destroy(self) -> None:
        """Ends the VMM and removes its jail and cgroups. Safe to repeat."""


class Driver(Protocol):
    """Starts, adopts and removes the VMs of one stack, with one kind of VMM."""

    @property
    def name(self) -> str:
        """`firecracker` or `qemu`."""

    @property
    def version(self) -> str:
        """The version of the VMM that new VMs get."""

    @property
    def hardware_isolation(self) -> bool: ...

    @property
    def compatibility(self) -> str:
        """The `Vm.compatibility` of a VM that is booted now."""

    @property
    def boot_key(self) -> str:
        """The cache key of boot snapshots.

        It changes with anything that one could depend on, even on the same host.
        """

    @property
    def vmms(self) -> VmmLibrary: ...

    def kept_vmms(self) -> list[str]:
        """The names of the VMMs that it has for snapshots that name no digest."""

    def retire_vmms(self, needed: Collection[str], *, keep_inherited: bool) -> list[Path]:
        """Drops the older VMMs that none of the `needed` compatibilities names.

        Returns their folders, for the caller to remove.
        """

    async def boot(self, spec: VmSpec) -> Vm:
        """Cold-boots the kernel and returns the VM running. A failure leaves nothing behind."""

    async def restore(self, spec: VmSpec, image: MemoryImage) -> Vm:
        """Loads `image` into its own VMM, and returns the VM paused. A failure leaves nothing."""

    def existing(self) -> list[str]:
        """The id of every VM of this stack that has left anything on the host, live or not."""

    async def adopt(self, vm_id: str) -> Vm | None:
        """Takes over a VM that an earlier worker started; `None` if it no longer runs."""

    async def remove(self, vm_id: str) -> None:
        """`Vm.destroy` by id, for whatever a crash left of it."""

    async def close(self) -> None:
        """Removes the stack's parent cgroups if no VM is left in them. Ends no VM."""
