"""A VM in its network slot, with the channel to its agent."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_worker import limits
from sandmesh_worker.drivers.interface import Driver, MemoryImage, Rates, Vm, VmSpec
from sandmesh_worker.guest import AgentClient, GuestFault, Identity, Processes
from sandmesh_worker.network import slots
from sandmesh_worker.network.egress import Network
from sandmesh_worker.network.slots import Slot
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Shape
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.capacity import Occupancy
from sandmesh_worker.vm.pressure import Demand
from sandmesh_worker.vm.run_state import RunState

# A VMM that dies breaks its channel first, and its exit is the better reason to report.
_VMM_EXIT_SECONDS = 0.5


class HeldError(ServiceError):
    """Ends a call that must not wait for a held VM."""

    def __init__(self) -> None:
        super().__init__(Reason.DISK_FULL, "the VM is paused until the worker's disk has room")


class Machine:
    """A VM with its slot and its agent's client.

    Its owner ends it with `destroy`, or leaves it to the next worker with `detach`.
    """

    def __init__(self, vm: Vm, slot: Slot, processes: Processes, launcher: "Launcher") -> None:
        self.vm = vm
        self.slot = slot
        self.agent = AgentClient(vm.connect, processes)
        self.agent.paused()
        # Whether this worker has told the guest which sandbox it is.
        self.identified = False
        self.flush_failed = False
        self._freeze_deadline = math.inf
        self.shape = launcher.occupancy.shape_in(slot.index)
        self.run_state = RunState(vm, self.agent, self.shape.memory_mib << 20, self._hold_changed)
        # Set by a sandbox, and called when a hold begins or ends.
        self.on_hold_change: Callable[[], None] | None = None
        self._processes = processes
        self._launcher = launcher
        self._impatient: set[asyncio.Timeout] = set()
        self._calls: dict[asyncio.Timeout, ServiceError | None] = {}
        self._vmm_ended = False
        # Gives the reason once the machine is of no more use.
        self.failure = asyncio.create_task(self._watch())

    async def died_silent(self) -> bool:
        """Whether its VMM has ended without the agent ever having answered."""
        await asyncio.wait([self.failure], timeout=2 * _VMM_EXIT_SECONDS)
        return self._vmm_ended and not self.agent.has_answered

    @property
    def held(self) -> bool:
        """Whether it is kept from running, for lack of disk on the host."""
        return self.run_state.held

    def written_bytes(self) -> int:
        """Counts what the guest has made the host write: to its disk, and as output."""
        return self.vm.written_bytes() + self._processes.appended_bytes

    async def pause(self) -> None:
        await self.run_state.pause()

    async def resume(self) -> None:
        await self.run_state.resume()

    async def flush(self, *, freeze: bool = False) -> None:
        """Asks the guest to put all that it has written on its disk, and does not insist."""
        self.flush_failed, self._freeze_deadline = True, math.inf
        with suppress(ServiceError, TimeoutError):
            async with (
                asyncio.timeout(limits.FLUSH_SECONDS),
                self.calling(until_held=True) as agent,
            ):
                await agent.flush(freeze=freeze)
            self.flush_failed = False
            if freeze:
                self._freeze_deadline = time.monotonic() + limits.TRUSTED_FREEZE_SECONDS

    @property
    def may_have_thawed(self) -> bool:
        """Whether the last flush froze the disk so long ago that the guest may be writing again."""
        return time.monotonic() >= self._freeze_deadline

    @asynccontextmanager
    async def calling(self, *, until_held: bool = False) -> AsyncIterator[AgentClient]:
        """Yields the agent. Calls in the block end at `interrupt`, before their time limit.

        They wait out a hold, or with `until_held` raise `HeldError`.
        """
        if until_held and self.held:
            raise HeldError
        if self.failure.done() and not self.failure.cancelled():
            raise ServiceError(Reason.GUEST_FAILED, self.failure.result())
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._calls[scope] = None
                if until_held:
                    self._impatient.add(scope)
                yield self.agent
        except TimeoutError:
            if error := self._calls[scope]:
                raise error from None
            raise
        finally:
            del self._calls[scope]
            self._impatient.discard(scope)

    def interrupt(self, reason: Reason, message: str) -> None:
        """Fails every open `calling` block with this error."""
        for scope, earlier in self._calls.items():
            if earlier is None:
                self._calls[scope] = ServiceError(reason, message)
                scope.reschedule(0)

    async def disconnect(self) -> None:
        """Ends the channel and leaves the VM as it is, for another `Machine`."""
        self.failure.cancel()
        self._launcher.machines.discard(self)
        await self.run_state.close()
        await asyncio.wait([self.failure])

    async def detach(self) -> None:
        await self.disconnect()
        await self.vm.detach()

    async def destroy(self) -> None:
        """Ends the VM and frees its slot. Safe to repeat, and finishes even if cancelled."""

        async def steps() -> None:
            await self.disconnect()
            await self.vm.destroy()
            await self._launcher.network.release(self.slot)

        await to_completion(steps())

    def _hold_changed(self) -> None:
        for scope in self._impatient if self.held else ():
            if self._calls[scope] is None:
                self._calls[scope] = HeldError()
                scope.reschedule(0)
        if self.on_hold_change:
            self.on_hold_change()

    async def _watch(self) -> str:
        ended = asyncio.create_task(self.vm.wait())
        talking = asyncio.create_task(self.agent.run())
        try:
            await asyncio.wait([ended, talking], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([ended], timeout=_VMM_EXIT_SECONDS)
            if ended.done():
                reason, self._vmm_ended = ended.result(), True
            elif isinstance(fault := talking.exception(), GuestFault):
                reason = str(fault)
            else:
                reason = f"the channel to the guest's agent failed with {type(fault).__name__}"
        finally:
            ended.cancel()
            talking.cancel()
            await asyncio.gather(ended, talking, return_exceptions=True)
        self.interrupt(Reason.GUEST_FAILED, reason)
        return reason


class Machines:
    """The VMs that may run now. Other threads may read `all` and `demand`."""

    def __init__(self) -> None:
        self.all: frozenset[Machine] = frozenset()
        self.demand = Demand()
        self.on_change: Callable[[], None] = lambda: None

    def add(self, machine: Machine) -> None:
        """Repeat it once the machine has become a sandbox's."""
        self._replace(self.all | {machine})

    def discard(self, machine: Machine) -> None:
        self._replace(self.all - {machine})

    def _replace(self, machines: frozenset[Machine]) -> None:
        self.all = machines
        self.demand = Demand(
            disk_bytes=sum(each.shape.disk_mib for each in machines) << 20,
            memory_bytes=sum(each.shape.memory_mib for each in machines if each.on_hold_change)
            << 20,
        )
        self.on_change()


def vm_spec(
    assets: AssetLibrary, boot_spec: BootSpec, slot: Slot, disk: Path, rates: Rates, vm_id: str = ""
) -> VmSpec:
    """Resolves a `BootSpec` and a slot to the files and devices that a driver needs."""
    spec = VmSpec(
        id=vm_id or new_id("vm"),
        vcpus=boot_spec.shape.vcpus,
        memory_mib=boot_spec.shape.memory_mib,
        kernel=assets.file(boot_spec.platform.kernel),
        initramfs=assets.file(boot_spec.platform.initramfs),
        agent_disk=assets.file(boot_spec.platform.agent),
        template_disk=assets.file(assets.template(boot_spec.template).disk),
        writable_disk=disk,
        rates=rates,
    )
    if boot_spec.offline:
        return spec
    return replace(spec, network_namespace=slot.namespace, tap=slots.TAP, mac=slots.GUEST_MAC)


@dataclass(frozen=True)
class Launcher:
    """Claims slots and starts VMs in them, for sandboxes, builds and the pool."""

    driver: Driver
    network: Network
    assets: AssetLibrary
    # For a VM that is given none. Every slot is made with them.
    rates: Rates
    # Why no VM may start on this host, if so.
    refusal: str = ""
    occupancy: Occupancy = field(default_factory=Occupancy)
    machines: Machines = field(default_factory=Machines)

    def check_may_start(self) -> None:
        if self.refusal:
            raise ServiceError(Reason.UNAVAILABLE, f"this worker starts no VM: {self.refusal}")

    async def claim_slot(self, undo: AsyncExitStack, shape: Shape, *, pooled: bool = False) -> Slot:
        """Claims a slot and capacity for a VM. Pooled VMs are evicted for any that is not."""
        self.check_may_start()
        with self.occupancy.expecting(shape):
            if self.occupancy.evict_pooled and not pooled:
                await self.occupancy.evict_pooled()
            slot = await self.network.slots.claim()
        self.occupancy.add(slot.index, shape)
        undo.push_async_callback(lambda: to_completion(self.network.release(slot)))
        return slot

    async def launch(
        self,
        undo: AsyncExitStack,
        boot_spec: BootSpec,
        slot: Slot,
        disk: Path,
        image: MemoryImage | None,
        processes: Processes,
        *,
        vm_id: str = "",
        rates: Rates | None = None,
        grow_disk: bool = False,
    ) -> Machine:
        """Restores `image`, paused. Without one it boots, so the slot's policy must be in force."""
        await self.assets.verify(boot_spec.template)
        rates = rates or self.rates
        if rates.network_mib_per_second != self.rates.network_mib_per_second:
            await self.network.slots.limit_rate(slot, rates.network_mib_per_second)
        spec = vm_spec(self.assets, boot_spec, slot, disk, rates, vm_id)
        spec = replace(spec, grow_disk=grow_disk)
        vm = await (self.driver.restore(spec, image) if image else self.driver.boot(spec))
        undo.push_async_callback(vm.destroy)
        return self.attach(undo, vm, slot, processes)

    def attach(self, undo: AsyncExitStack, vm: Vm, slot: Slot, processes: Processes) -> Machine:
        """Makes a `Machine` of an existing VM, and connects to its agent."""
        machine = Machine(vm, slot, processes, self)
        self.machines.add(machine)
        undo.push_async_callback(machine.destroy)
        return machine

    def identity(self, hostname: str, boot_spec: BootSpec, env: dict[str, str]) -> Identity:
        """The hostname, defaults, address and CA that a guest is to be given."""
        template = self.assets.template(boot_spec.template)
        return Identity(
            hostname=hostname,
            user=template.user,
            cwd=template.cwd,
            env=template.env | env,
            address="" if boot_spec.offline else str(slots.GUEST_ADDRESS),
            prefix=slots.GUEST_PREFIX,
            gateway=str(slots.GUEST_GATEWAY),
            ca_certificate=self.network.trust_root,
        )
