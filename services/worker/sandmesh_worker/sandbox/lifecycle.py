"""One sandbox on this worker: its VM, and the orders that pause, resume, stop and delete it.

The record on disk is the source of truth. Whenever a worker dies, the next one makes the VM match
the record, and removes any VM that no record names.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

from sandmesh_common.compatibility import DISK_ONLY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_worker.blocking import remove_folder
from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.failures import explain
from sandmesh_worker.guest import AgentClient, Processes
from sandmesh_worker.history.recorder import Recorder
from sandmesh_worker.sandbox.hold import Hold
from sandmesh_worker.sandbox.order_queue import OrderQueue
from sandmesh_worker.sandbox.policy import Policy
from sandmesh_worker.sandbox.status import Status
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.records import SandboxRecord, State, VmInfo
from sandmesh_worker.vm.machine import HeldError, Machine

log = structlog.get_logger()

# In a sandbox's folder: unfinished work, which the next worker removes.
STAGING = "staging"


class Sandbox:
    """A sandbox's files, state and VM. `starting`, `saving` and `rollback` have more orders."""

    def __init__(
        self, worker: Worker, folder: Path, record: SandboxRecord, recorder: Recorder
    ) -> None:
        self.id = record.id
        self.recorder = recorder
        self.folder = folder
        self.disk = folder / "disk"
        self.status = Status(worker, folder, record)
        self.policy = Policy(worker.launcher.network, self.status)
        self.orders = OrderQueue(worker, record)
        self.hold = Hold(worker, folder, self.status)
        self.machine: Machine | None = None
        # Ends the VM that a rollback has replaced.
        self._retiring: asyncio.Task[None] | None = None
        self._last_step: Callable[[], Awaitable[None]] | None = None
        # The snapshot that a start is reading, before the record names it.
        self.reading: str | None = None
        self.worker = worker
        # The latest suspend that failed, by its snapshot's id.
        self.failed_suspend: dict[str, ServiceError] = {}
        self.output = folder / "output"
        self._processes: Processes | None = None
        if self.output.exists():
            self.load_processes()

    @property
    def record(self) -> SandboxRecord:
        return self.status.record

    @property
    def processes(self) -> Processes:
        if self._processes is None:
            raise self.wrong_state()
        return self._processes

    @property
    def has_processes(self) -> bool:
        return self._processes is not None

    def room_to_copy_disk(self) -> int:
        return 0 if self.worker.archive.snapshots.clones else sparse.allocated_bytes(self.disk)

    def load_processes(self) -> None:
        """Reads the process records in `output`, and makes that folder if it is missing."""
        self._processes = Processes(self.output, self.id)
        self.recorder.watch_processes(self._processes)

    def lose_unsaved_processes(self) -> None:
        """Ends the records of running processes, if it is suspended without its memory."""
        stored = self.record.suspended_in
        if self._processes and stored and stored.compatibility == DISK_ONLY:
            self._processes.lose_running("the sandbox was suspended without its memory")

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[AgentClient]:
        """Yields a running sandbox's agent. `WRONG_STATE` if it is not, or stops meanwhile."""
        while self.record.state is State.RUNNING and self.status.held:
            await self.hold.wait_out()
            if self.machine and not self.machine.identified:
                # It was held as it started, and the order that gives it its identity is queued.
                await self.orders.drained()
        if self.machine is None or self.record.state is not State.RUNNING:
            raise self.wrong_state()
        async with self.machine.calling() as agent:
            yield agent

    def adopt(self, vm: Vm) -> None:
        """Takes over a VM that an earlier worker left running, and makes it match the record."""
        assert self.record.vm_info is not None
        slot = self.worker.launcher.network.slots.get(self.record.vm_info.slot)
        self.worker.launcher.occupancy.add(slot.index, self.record.vm_info.boot_spec.shape)
        self.policy.slot = slot
        machine = Machine(vm, slot, self.processes, self.worker.launcher)
        machine.flush_failed = self.record.state is State.PAUSED and self.record.paused_unflushed
        if self.hold.is_recorded():
            machine.run_state.hold()
        self.take_machine(machine)
        if self.record.state is State.RUNNING:
            # Nobody has watched it, so it may have been busy until now.
            self.status.touch()
        self.orders.submit("adopt the VM", None, self._match_record)

    def require_idle(self, seconds: float) -> None:
        """Raises `IN_USE` if it was used within `seconds`, which a report may not yet have said."""
        self.note_traffic()
        if seconds and time.time() - self.status.last_active_time < seconds:
            raise ServiceError(Reason.IN_USE, f"sandbox {self.id} is no longer idle")

    def note_traffic(self) -> None:
        """Counts the data plane's traffic, and callers who wait for a command, as activity.

        So is a hold, since nobody knows what the guest would be doing.
        """
        if self._processes and self.record.state is State.RUNNING:
            status, processes = self.status, self._processes
            status.last_active_time = max(status.last_active_time, processes.last_traffic_time)
            if processes.waiting_readers or status.held:
                status.touch()

    async def pause(self) -> None:
        machine = self._require_machine()
        if self.record.state is State.RUNNING:
            # Now, since a suspend that follows must not run the guest, and needs its disk whole.
            await machine.flush()
            async with self.vcpus_stopped(machine):
                self.status.note(
                    state=State.PAUSED,
                    sequence=self.orders.sequence,
                    paused_unflushed=machine.flush_failed,
                )
            machine.interrupt(Reason.WRONG_STATE, self.wrong_state().message)

    async def resume(self) -> None:
        self._require_machine()
        await self.hold.wait_out()
        if self.record.state is State.PAUSED:
            self.status.agent_ready = False
            self.status.note(state=State.RUNNING, sequence=self.orders.sequence)
            await self.run_guest()

    async def stop(self, failure: ServiceError) -> None:
        # A suspend that came first has left no VM, and its snapshot has the only disk.
        if self.record.state is not State.SUSPENDED:
            await self.fail(failure)

    async def fail(self, failure: ServiceError) -> None:
        """Ends the VM, if there is one, and keeps the disk."""
        had_vm = self.record.vm_info is not None
        try:
            await self.destroy_vm(failure)
        finally:
            # What could not be removed goes with the next restart, delete or worker.
            self.status.note_failure(failure, vm_info=None)
            if had_vm and not self.record.has_disk:
                self.disk.unlink(missing_ok=True)
            elif had_vm and self._processes:
                self._processes.lose_running(failure.message)
            self.worker.report_now.set()

    async def delete(self, why: ServiceError | None = None) -> None:
        """Ends the VM and removes the files. Callers are told `why`, or that it was deleted."""
        async with self.orders.last() as deleted:
            if self._processes:
                self._processes.close(why)
            await self.destroy_vm(why or deleted)
            await remove_folder(self.folder)

    async def apply_egress(self, config: EgressConfig) -> None:
        self.policy.offer(config)
        await self.policy.enforce()

    def take_machine(self, machine: Machine) -> None:
        """Makes `machine` this sandbox's, so that the sandbox fails when it does."""

        async def fail_if_current(reason: str) -> None:
            if self.machine is machine:
                log.warning("a guest failed", sandbox=self.id, reason=reason)
                await self.fail(ServiceError(Reason.GUEST_FAILED, reason))

        def on_failure(failure: asyncio.Task[str]) -> None:
            if not failure.cancelled():
                self.orders.submit("end the VM", None, lambda: fail_if_current(failure.result()))

        async def run_if_current() -> None:
            if self.machine is machine and self.record.state is State.RUNNING:
                await self.run_guest()
                self.worker.report_now.set()
                await self._finish_start()

        def on_hold_change() -> None:
            self.hold.note(machine.held)
            if not machine.held:
                self.orders.submit("resume the sandbox", None, run_if_current)

        self.machine, self._last_step = machine, None
        self.recorder.watch_machine(machine)
        machine.on_hold_change = on_hold_change
        self.worker.launcher.machines.add(machine)
        self.hold.note(machine.held)
        self.status.agent_ready = False
        self.status.compatibility = machine.vm.compatibility
        machine.failure.add_done_callback(on_failure)

    async def run_guest(self, *, on_silent_death: Callable[[], None] | None = None) -> None:
        """Runs the vCPUs and makes the guest ready. One that refuses or is silent has failed.

        A held one is left as it is, and this is called again when there is room.
        """
        (machine, vm_info), record = self.require_vm(), self.record
        try:
            await machine.resume()
            async with machine.calling(until_held=True) as agent:
                # Also after an adoption: the earlier worker may have left its request pending.
                if not machine.identified:
                    identity = self.worker.launcher.identity(self.id, vm_info.boot_spec, record.env)
                    await agent.prepare(identity, may_defer=True)
                    machine.identified = True
                else:
                    await agent.set_clock()
        except HeldError:
            return
        except Exception as error:
            cause = explain(error, "run the VM").message.removesuffix("; try again")
            failure = ServiceError(Reason.GUEST_FAILED, f"the guest did not become ready: {cause}")
            if on_silent_death and await machine.died_silent():
                on_silent_death()
            await self.fail(failure)
            raise failure from error
        self.status.agent_ready = True

    async def once_identified(self, work: Callable[[], Awaitable[None]]) -> None:
        """Does the last step of a start: now, or after a hold that came before its identity."""
        self._last_step = work
        await self._finish_start()

    async def _finish_start(self) -> None:
        if (work := self._last_step) and self.machine and self.machine.identified:
            self._last_step = None
            await work()

    async def _match_record(self) -> None:
        if self.record.state is State.RUNNING:
            await self.run_guest()
        else:
            await self._require_machine().pause()
        self.worker.report_now.set()

    @asynccontextmanager
    async def vcpus_stopped(self, machine: Machine) -> AsyncIterator[None]:
        """Pauses the vCPUs for the block. They run again afterwards if the record says so."""
        try:
            await machine.pause()
            yield
        finally:
            # After a cancellation the VM is deleted, or the next worker resumes it.
            current = asyncio.current_task()
            if self.record.state is State.RUNNING and current and not current.cancelling():
                await self.run_guest()

    async def destroy_vm(self, why: ServiceError) -> None:
        """Ends the VM, if there is one, and fails its calls with `why`. The record stays."""
        self.recorder.end_machine()
        if machine := self.machine:
            machine.interrupt(why.reason, why.message)
            await self.policy.leave_slot()
            await machine.destroy()
            self.machine = None
            self.hold.note(False)
        await self.retired()

    async def retire_vm(self, why: ServiceError) -> None:
        """As `destroy_vm`, for a stopped VM that another replaces. It ends in the background."""
        self.recorder.end_machine()
        machine, self.machine = self.machine, None
        if machine is None:
            return

        async def end() -> None:
            await self.policy.close_slot(machine.slot)
            await machine.destroy()

        machine.interrupt(why.reason, why.message)
        await machine.disconnect()
        self._retiring = self.worker.spawn(end())

    async def retired(self) -> None:
        """Waits until the VM that the last rollback replaced is gone."""
        if self._retiring:
            await asyncio.wait([self._retiring])

    def require_vm(self) -> tuple[Machine, VmInfo]:
        if self.machine is None or self.record.vm_info is None:
            raise self.wrong_state()
        return self.machine, self.record.vm_info

    def _require_machine(self) -> Machine:
        return self.require_vm()[0]

    def wrong_state(self) -> ServiceError:
        """The error for a call that the sandbox's state does not allow."""
        state = self.record.state
        advice = {State.FAILED: "restart it", State.PENDING: "wait for it"}.get(state, "wake it")
        return ServiceError(Reason.WRONG_STATE, f"sandbox {self.id} is {state}; {advice} first")
