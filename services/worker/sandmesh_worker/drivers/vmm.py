"""The part of a driver that differs between VMMs: how one is launched and controlled."""

from contextlib import ExitStack
from typing import Protocol

from sandmesh_worker.drivers.interface import VmSpec
from sandmesh_worker.drivers.jail import Jail, Streams
from sandmesh_worker.drivers.library import KeptVmm, MachineDefinition, VmmFiles
from sandmesh_worker.drivers.pages import Region
from sandmesh_worker.drivers.process import Launch

# The console shows errors only, each with a time stamp, which is how `console.py` knows them.
_KERNEL_ARGUMENTS = "console=ttyS0 panic=-1 reboot=k quiet printk.time=1"


def kernel_arguments(spec: VmSpec) -> str:
    """The part of the guest kernel's command line that is the same under every VMM."""
    return _KERNEL_ARGUMENTS + (" sandmesh.grow=1" if spec.grow_disk else "")


class VmmError(Exception):
    """The VMM refused a request, or answered nonsense."""


class Vmm(Protocol):
    """What the driver needs from one kind of VMM.

    Calls for one VM never overlap, except `connect`. Any may be cut off and made again.
    """

    hardware_isolation: bool
    # What new VMs get. Requests must also suit every older version that a snapshot may bring.
    files: VmmFiles
    machine: MachineDefinition
    # What saved vCPU state needs of the host's processor: a name, and its instruction sets.
    processor: str
    # Where in a VM's folder the VMM's root is.
    root: str

    def prepare_launch(
        self, kept: KeptVmm, jail: Jail, spec: VmSpec, restoring: bool, opened: ExitStack
    ) -> Launch:
        """Returns the launch of the confined VMM. `opened` closes its files after the spawn.

        Runs in the slot's network namespace, in a thread that spawns the VMM and then ends.
        """

    async def boot(self, jail: Jail, spec: VmSpec, pid: int) -> list[Region]:
        """Starts the kernel, and says where guest RAM is."""

    async def reset(self, jail: Jail) -> None:
        """Begins a boot again, if this VMM can."""

    async def load(self, jail: Jail, spec: VmSpec) -> None:
        """Loads the jail's image, and leaves the VM paused."""

    def kernel_thread(self, pid: int) -> int | None:
        """The pid of the kernel's thread that works for a started VM, if one can be seen."""

    async def identify(self, jail: Jail, pid: int) -> VmmFiles:
        """Says which VMM a VM runs that 0.1.0 started, and did not record."""

    async def pause(self, jail: Jail) -> None:
        """Stops vCPUs and devices: until `resume`, no input from the host changes the guest."""

    async def resume(self, jail: Jail) -> None: ...

    async def is_paused(self, jail: Jail) -> bool: ...

    async def save_devices(self, jail: Jail, name: str) -> None:
        """Finishes the guest's disk writes, and puts all state but RAM in a file of the jail."""

    async def connect(self, jail: Jail) -> Streams:
        """Opens the byte stream to the agent."""
