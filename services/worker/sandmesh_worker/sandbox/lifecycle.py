"""One sandbox on this worker: the orders that start, park and end it.

The record on disk is the source of truth. Whenever a worker dies, the next one makes the VM match
the record, and removes any VM that no record names.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import structlog

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_common.internal.v1.worker_pb2 import HostSandboxRequest, StartSandboxRequest
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.failures import explain
from sandmesh_worker.guest import AgentClient, Processes
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.sandbox import sources
from sandmesh_worker.sandbox.order_queue import OrderQueue
from sandmesh_worker.sandbox.policy import Policy
from sandmesh_worker.sandbox.status import Status
from sandmesh_worker.sandbox.stopwatch import Stopwatch
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.records import SandboxRecord, SnapshotInfo, State, VmInfo
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.machine import Machine
from sandmesh_worker.vm.start_command import bring_up

log = structlog.get_logger()


class Sandbox:
    def __init__(self, worker: Worker, folder: Path, record: SandboxRecord) -> None:
        self.id = record.id
        self.folder = folder
        self.disk = folder / "disk"
        self.status = Status(worker, folder, record)
        self.policy = Policy(worker.launcher.network, self.status)
        self.orders = OrderQueue(worker, record)
        self.machine: Machine | None = None
        # The snapshot that a start is reading, before the record names it.
        self.reading: str | None = None
        self._worker = worker
        self._failed_suspend: dict[str, ServiceError] = {}
        self._output = folder / "output"
        self._processes = Processes(self._output, self.id) if self._output.exists() else None

    @property
    def record(self) -> SandboxRecord:
        return self.status.record

    @property
    def processes(self) -> Processes:
        if self._processes is None:
            raise self._wrong_state()
        return self._processes

    @property
    def has_processes(self) -> bool:
        return self._processes is not None

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[AgentClient]:
        """The guest of a running sandbox. `WRONG_STATE` if it is not, or stops meanwhile."""
        if self.machine is None or self.record.state is not State.RUNNING:
            raise self._wrong_state()
        async with self.machine.calling() as agent:
            yield agent

    async def start(self, request: StartSandboxRequest) -> None:
        if request.fence.generation <= self.record.generation:
            return
        watch, before = Stopwatch(), self.record
        with self._worker.pool.yielding():
            with self._starting(request):
                try:
                    source = await self._launch(request, watch)
                except sources.BrokenBootSnapshotError as error:
                    log.error("a boot snapshot does not restore; making another", cause=str(error))
                    source = await self._launch(request, watch)
            await self._run(on_silent_death=lambda: self._undo_start(source, before))
        watch.lap("guest")
        pooled = source.warm is not None
        log.info("started a sandbox", sandbox=self.id, pooled=pooled, ms=watch.milliseconds)
        if request.HasField("restart"):
            await self._run_start_command()

    async def host(self, request: HostSandboxRequest) -> None:
        """Makes it as if it had been suspended here."""
        if request.fence.generation <= self.record.generation:
            return
        archive = self._worker.archive
        snapshots = archive.reader(request.snapshot_id, request.snapshot_key)
        manifest = await in_thread(snapshots.manifest, request.snapshot_id)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        await sources.restore_output(snapshots, manifest, self._output)
        record = SandboxRecord(
            id=self.id,
            generation=request.fence.generation,
            state=State.SUSPENDED,
            has_run=True,
            template=manifest.boot_spec.template,
            suspended_in=archive.describe(manifest),
            snapshot_key=request.snapshot_key,
        )
        logs = [*self._output.iterdir(), self._output]
        await to_completion(self.status.commit(record, durable=True, after=logs))
        self._processes = Processes(self._output, self.id)

    def adopt(self, vm: Vm) -> None:
        assert self.record.vm_info is not None
        slot = self._worker.launcher.network.slots.get(self.record.vm_info.slot)
        self._worker.launcher.occupancy.add(slot.index, self.record.vm_info.boot_spec.shape)
        self.policy.slot = slot
        self._own(Machine(vm, slot, self.processes, self._worker.launcher.network))
        if self.record.state is State.RUNNING:
            # Nobody has watched it, so it may have been busy until now.
            self.status.touch()
        self.orders.submit("adopt the VM", None, self._match_record)

    async def pause(self) -> None:
        machine = self._require_machine()
        if self.record.state is State.RUNNING:
            # Now, since a suspend that follows must not run the guest, and needs its disk whole.
            await machine.flush()
            async with self._stopped(machine):
                self.status.note(state=State.PAUSED, sequence=self.orders.sequence)
            machine.interrupt(Reason.WRONG_STATE, self._wrong_state().message)

    async def resume(self) -> None:
        self._require_machine()
        if self.record.state is State.PAUSED:
            self.status.agent_ready = False
            self.status.note(state=State.RUNNING, sequence=self.orders.sequence)
            await self._run(identify=False)

    async def suspend(self, snapshot_id: str, key: bytes) -> None:
        if self.record.state is not State.SUSPENDED:
            with self._once(snapshot_id):
                await self._commit_suspension(snapshot_id, key)
        await self._evict(self._wrong_state())
        await in_thread(self.disk.unlink, missing_ok=True)

    async def snapshot(self, snapshot_id: str, key: bytes) -> SnapshotInfo:
        archive = self._worker.archive
        if stored := await archive.find(snapshot_id, key):
            return stored
        machine, vm_info = self._housed()
        self._worker.capacity.require_disk("take a snapshot")
        await archive.prepare(snapshot_id, vm_info, machine.vm)
        async with self._saving(machine) as (staging, network):
            async with self._stopped(machine):
                capture = await archive.capture(
                    staging, machine, vm_info, self.processes, self.disk, network, runs_on=True
                )
            return await archive.commit(snapshot_id, key, self.id, vm_info, machine.vm, capture)

    async def stop(self, failure: ServiceError) -> None:
        # A suspend that came first has left no VM, and its snapshot has the only disk.
        if self.record.state is not State.SUSPENDED:
            await self.fail(failure)

    async def copy_disk(self, target: Path) -> None:
        """Copies the writable disk as it is at one instant, and leaves the sandbox as it was."""
        if self.record.state is State.SUSPENDED and self.record.suspended_in:
            snapshot_id = self.record.suspended_in.id
            snapshots = self._worker.archive.reader(snapshot_id, self.record.snapshot_key)
            manifest = await in_thread(snapshots.manifest, snapshot_id)
            await in_thread(snapshots.unpack_disk, manifest, target)
        elif self.machine and self.record.state is State.RUNNING:
            await self.machine.flush()
            async with self._stopped(self.machine):
                await in_thread(sparse.clone, self.disk, target)
        elif self.record.has_disk:
            await in_thread(sparse.clone, self.disk, target)
        else:
            raise self._wrong_state()

    async def fail(self, failure: ServiceError) -> None:
        """Ends the VM, if there is one, and keeps the disk."""
        had_vm = self.record.vm_info is not None
        try:
            await self._evict(failure)
        finally:
            # What could not be removed goes with the next restart, delete or worker.
            self.status.note(state=State.FAILED, vm_info=None, **_failed(failure))
            if had_vm and not self.record.has_disk:
                self.disk.unlink(missing_ok=True)
            elif had_vm and self._processes:
                self._processes.lose_running(failure.message)
            self._worker.report_now.set()

    async def delete(self, why: ServiceError | None = None) -> None:
        """`why` is what its callers are told, if not that it was deleted."""
        async with self.orders.last() as deleted:
            if self._processes:
                self._processes.close(why)
            await self._evict(why or deleted)
            await remove_folder(self.folder)

    async def apply_egress(self, config: EgressConfig) -> None:
        self.policy.offer(config)
        await self.policy.enforce()

    @contextmanager
    def _starting(self, request: StartSandboxRequest) -> Iterator[None]:
        generation = request.fence.generation
        self.policy.offer(request.egress)
        self.status.starting = generation
        self.reading = request.snapshot_id or None
        try:
            yield
        except Exception as error:
            failure = explain(error, "start the sandbox")
            if failure.reason is not Reason.UNAVAILABLE:
                self.status.note(
                    generation=generation, has_run=False, state=State.FAILED, **_failed(failure)
                )
            raise failure from error
        finally:
            self.status.starting = 0
            self.reading = None

    async def _launch(self, request: StartSandboxRequest, watch: Stopwatch) -> sources.Source:
        """Brings up a VM and records it. A failure leaves what the sandbox had kept."""
        worker, launcher = self._worker, self._worker.launcher
        # Before a restart ends the VM that it has.
        launcher.check_may_start()
        ended = ServiceError(Reason.GUEST_FAILED, "the sandbox was restarted")
        if self.machine is not None and self.record.state is State.RUNNING:
            await self.machine.flush()
        await (self.fail(ended) if self.record.vm_info else self._evict(ended))
        restarting = request.HasField("restart")
        if not restarting:
            self._worker.capacity.require_disk("start the sandbox")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        async with AsyncExitStack() as undo:
            if not (restarting and self.record.has_disk and self.disk.exists()):
                self.disk.unlink(missing_ok=True)
                self.status.record = self.status.with_changes(has_disk=False)
                undo.callback(self.disk.unlink, missing_ok=True)
            source = await sources.gather(
                worker, undo, request, self.record, self.disk, self._output
            )
            self._processes = self._processes or Processes(self._output, self.id)
            watch.lap("files")
            warm = source.warm
            slot = warm.slot if warm else await launcher.claim_slot(undo, source.boot_spec.shape)
            watch.lap("slot")
            undo.push_async_callback(self.policy.leave_slot)
            # Before the vCPUs run: a restored guest may send in its first millisecond.
            await self.policy.enter_slot(slot, source.network)
            watch.lap("policy")
            if warm:
                machine = launcher.attach(undo, warm.vm, slot, self._processes)
            else:
                rates = sources.rates_of(request, launcher.rates)
                with source.restoring():
                    machine = await launcher.launch(
                        undo,
                        source.boot_spec,
                        slot,
                        self.disk,
                        source.image,
                        self._processes,
                        rates=rates,
                    )
            watch.lap("restore")

            async def take_over() -> None:
                record = SandboxRecord(
                    id=self.id,
                    generation=request.fence.generation,
                    sequence=request.fence.sequence,
                    state=State.RUNNING,
                    has_run=True,
                    has_disk=True,
                    template=source.boot_spec.template,
                    env=dict(request.env),
                    placeholders=self.policy.placeholders(),
                    vm_info=VmInfo(
                        vm_id=machine.vm.id,
                        slot=slot.index,
                        boot_spec=source.boot_spec,
                        boot_snapshot_id=source.boot_snapshot_id,
                        snapshot_id=source.snapshot_id,
                    ),
                )
                # After a power loss, nothing may take the old snapshot for the latest state, so
                # the disk that replaces it must be whole.
                durable = request.WhichOneof("source") is not None
                await self.status.commit(record, durable=durable, after=[self.disk])
                undo.pop_all()
                self._own(machine)
                if restarting:
                    self.processes.lose_running(ended.message)

            # One step, since the undo would remove a VM and a disk that the record names.
            await to_completion(take_over())
        watch.lap("record")
        return source

    def _undo_start(self, source: sources.Source, before: SandboxRecord) -> None:
        """A restored VM that died at once has done nothing, so its snapshot is still the latest."""
        if source.boot_snapshot:
            source.boot_snapshot.broken = True
        elif source.snapshot_id:
            self.status.record = self.status.with_changes(
                has_run=False,
                has_disk=False,
                suspended_in=before.suspended_in,
                snapshot_key=before.snapshot_key,
            )

    def _own(self, machine: Machine) -> None:
        async def fail_if_current(reason: str) -> None:
            if self.machine is machine:
                log.warning("a guest failed", sandbox=self.id, reason=reason)
                await self.fail(ServiceError(Reason.GUEST_FAILED, reason))

        def on_failure(failure: asyncio.Task[str]) -> None:
            if not failure.cancelled():
                self.orders.submit("end the VM", None, lambda: fail_if_current(failure.result()))

        self.machine = machine
        self.status.agent_ready = False
        self.status.compatibility = machine.vm.compatibility
        machine.failure.add_done_callback(on_failure)

    async def _run(
        self, *, identify: bool = True, on_silent_death: Callable[[], None] | None = None
    ) -> None:
        """Runs the vCPUs and makes the guest ready. One that cannot be made ready has failed."""
        (machine, vm_info), record = self._housed(), self.record
        try:
            await machine.resume()
            async with machine.calling() as agent:
                if identify:
                    identity = self._worker.launcher.identity(
                        self.id, vm_info.boot_spec, record.env
                    )
                    await agent.prepare(identity)
                else:
                    await agent.set_clock()
        except Exception as error:
            cause = explain(error, "run the VM").message.removesuffix("; try again")
            failure = ServiceError(Reason.GUEST_FAILED, f"the guest did not become ready: {cause}")
            if on_silent_death and await machine.died_silent():
                on_silent_death()
            await self.fail(failure)
            raise failure from error
        self.status.agent_ready = True

    async def _run_start_command(self) -> None:
        """A restart is the way back into a broken sandbox, so this cannot fail it."""
        if start := self._worker.launcher.assets.template(self.record.template).start:
            try:
                async with self.calling() as agent:
                    await bring_up(Commands(agent, self.processes), start)
            except ServiceError as error:
                log.info("a start command failed", sandbox=self.id, reason=error.reason.name)

    async def _match_record(self) -> None:
        if self.record.state is State.RUNNING:
            await self._run()
        else:
            await self._require_machine().pause()
        self._worker.report_now.set()

    @asynccontextmanager
    async def _saving(self, machine: Machine) -> AsyncIterator[tuple[Path, bytes]]:
        if self.record.state is State.RUNNING:
            await machine.flush()
        network = await self._worker.launcher.network.export_state(self.id)
        async with self._worker.archive.staging(self.folder) as staging:
            yield staging, network

    @asynccontextmanager
    async def _stopped(self, machine: Machine) -> AsyncIterator[None]:
        """Holds the vCPUs still. They run again afterwards if the record still says so."""
        try:
            await machine.pause()
            yield
        finally:
            # After a cancellation the VM is deleted, or the next worker resumes it.
            current = asyncio.current_task()
            if self.record.state is State.RUNNING and current and not current.cancelling():
                await self._run(identify=False)

    @contextmanager
    def _once(self, snapshot_id: str) -> Iterator[None]:
        """A repeat of a suspend that failed fails too.

        One controller may have recorded the failure, and be removing the snapshot that a repeat
        from another would leave the sandbox in.
        """
        if failure := self._failed_suspend.get(snapshot_id):
            raise failure
        try:
            yield
        except Exception as error:
            if (failure := explain(error, "suspend the sandbox")).reason is not Reason.UNAVAILABLE:
                self._failed_suspend = {snapshot_id: failure}
            raise

    async def _commit_suspension(self, snapshot_id: str, key: bytes) -> None:
        (machine, vm_info), archive = self._housed(), self._worker.archive
        # One that a dead worker committed is stale, since the guest has run on.
        await archive.delete(snapshot_id)
        await archive.prepare(snapshot_id, vm_info, machine.vm)
        async with self._saving(machine) as (staging, network), self._stopped(machine):
            capture = await archive.capture(
                staging, machine, vm_info, self.processes, self.disk, network, runs_on=False
            )
            stored = await archive.commit(snapshot_id, key, self.id, vm_info, machine.vm, capture)
            record = self.status.with_changes(
                state=State.SUSPENDED,
                sequence=self.orders.sequence,
                vm_info=None,
                has_disk=False,
                suspended_in=stored,
                snapshot_key=key,
            )
            # These logs, not the snapshot's, serve readers and a wake on this worker.
            logs = [*self._output.iterdir(), self._output]
            await to_completion(self.status.commit(record, durable=True, after=logs))

    async def _evict(self, why: ServiceError) -> None:
        if machine := self.machine:
            machine.interrupt(why.reason, why.message)
            await self.policy.leave_slot()
            await machine.destroy()
            self.machine = None

    def _housed(self) -> tuple[Machine, VmInfo]:
        if self.machine is None or self.record.vm_info is None:
            raise self._wrong_state()
        return self.machine, self.record.vm_info

    def _require_machine(self) -> Machine:
        return self._housed()[0]

    def _wrong_state(self) -> ServiceError:
        state = self.record.state
        advice = {State.FAILED: "restart it", State.PENDING: "wait for it"}.get(state, "wake it")
        return ServiceError(Reason.WRONG_STATE, f"sandbox {self.id} is {state}; {advice} first")


def _failed(failure: ServiceError) -> dict[str, bytes]:
    return {"failure": failure.to_status().SerializeToString()}
