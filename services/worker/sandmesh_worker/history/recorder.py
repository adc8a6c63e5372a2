"""Records one sandbox's commands and usage in its journal, and reads its stay back."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import grpc

from sandmesh.v1.processes_pb2 import Outcome, Process
from sandmesh.v1.reports_pb2 import CumulativeUsage, ReportedCommand
from sandmesh_common import stays
from sandmesh_common.ids import from_dns_label
from sandmesh_common.internal.v1.egress_pb2 import ReadEgressLogRequest
from sandmesh_common.internal.v1.stays_pb2 import JournalEntry, MeterReading, Stay
from sandmesh_worker import limits
from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.guest import Processes
from sandmesh_worker.guest.record import Record
from sandmesh_worker.history import paths, redaction
from sandmesh_worker.history.denials import Denials, Spawn
from sandmesh_worker.history.journal import DAMAGED, Journal
from sandmesh_worker.history.meter import Meter
from sandmesh_worker.network.egress import Network
from sandmesh_worker.vm.machine import Machine

_OUTAGES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_VM_LOST = "a VM ended while no worker was running, and its last usage was not counted"


class Recorder:
    """One sandbox's stay on this worker. It is the `Observer` of that sandbox's processes."""

    def __init__(self, path: Path, network: Network, spawn: Spawn) -> None:
        self._id = path.name
        self._network = network
        self._journal = Journal(path)
        whole = self._journal.load()
        # Zero until the stay has begun.
        self.first_generation = whole.change.first_generation
        self._finished = whole.last
        # Copies, since a part of a message keeps all of it in memory.
        self._meter = Meter(CumulativeUsage(), MeterReading())
        self._meter.usage.CopyFrom(whole.change.usage)
        self._meter.reading.CopyFrom(whole.reading)
        self._save_time = time.monotonic()
        self._denials = Denials(self._id, network, spawn)
        # The commands that callers are starting, and those whose outcome is still to be written.
        self._expected: dict[str, ReportedCommand] = {}
        self._open = {each.id for each in whole.change.commands if not each.HasField("outcome")}
        self._processes: Processes | None = None
        self._paths = paths.PathMasker()
        if DAMAGED in whole.change.gaps:
            self._paths.inherit(0)
        elif whole.HasField("first_value_time"):
            self._paths.inherit(whole.first_value_time)
        self._reading = asyncio.Lock()
        # Where the next read will put its result, for all the callers that wait for it.
        self._next_read: list[Stay] = []

    def begin(self, generation: int) -> None:
        """Begins the stay, unless it has begun."""
        if not self.first_generation:
            self.first_generation = generation
            self._append(Stay(first_generation=generation))

    def begin_late(self, generation: int, processes: Iterable[Process], vm: Vm | None) -> None:
        """Begins the stay of a sandbox that has run here without a journal, and still has `vm`."""
        if vm:
            self._meter.reading = MeterReading(vm_id=vm.id, time=time.time())
        self.inherit_values(0)
        commands = stays.salvage(processes, self._id)
        self._open.update(each.id for each in commands if not each.HasField("outcome"))
        self._meter.usage.commands += len(commands)
        self.begin(generation)
        self._append(Stay(commands=commands, gaps=[stays.EARLIER_RELEASE]))

    def remove(self) -> None:
        self._journal.remove()
        self.first_generation = 0

    def inherit_values(self, first_value_time: float | None) -> None:
        """Notes that the guest may have had commands' variables since then, as a snapshot says."""
        before = self._paths.first_value_time
        self._paths.inherit(first_value_time)
        self._store_value_time(before)

    def watch_machine(self, machine: Machine) -> None:
        """Meters `machine` in place of any earlier one."""

        def on_switch(running: bool) -> None:
            if self._meter.vm is machine.vm and self._meter.reading.running != running:
                self._meter.sample(exact=not running)
                self._meter.reading.running = running
                self._append(Stay())

        self._denials.machine = machine
        self._meter.attach(machine.vm)
        machine.run_state.on_switch = on_switch

    def end_machine(self) -> None:
        """Counts the VM's last usage. Call it before the VM is destroyed."""
        if self._meter.reading.vm_id:
            gaps = [] if self._meter.vm else [_VM_LOST]
            self._meter.detach()
            self._append(Stay(gaps=gaps))
        self._denials.machine = None

    def sample(self) -> None:
        """Reads the meter, and now and then saves it."""
        self._meter.sample()
        if self._meter.vm and time.monotonic() - self._save_time >= limits.SAVE_USAGE_SECONDS:
            self._append(Stay())

    def usage(self, *, exact: bool) -> Stay:
        """The stay with only its usage and its gaps."""
        self._meter.sample(exact=exact)
        return Stay(
            sandbox_id=self._id,
            first_generation=self.first_generation,
            usage=self._meter.usage,
            gaps=self._journal.gaps,
        )

    def watch_processes(self, processes: Processes) -> None:
        """Observes `processes` in place of any earlier ones, and catches up with them."""
        processes.observer, self._processes = self, processes
        self.inherit_values(processes.first_value_time)
        for process_id in sorted(self._open):
            record = processes.find(process_id)
            if record is None:
                self._end(process_id, _lost("the sandbox no longer has this process"))
            elif record.ended:
                self._end(process_id, stays.bare_outcome(record.process.outcome))
        # They may be commands of an earlier stay. Only the controller can tell.
        self._open.update(record.id for record in processes.running() if record.confirmed)

    @contextmanager
    def expecting(
        self, process: Process, env: Mapping[str, str], secrets: Iterable[str] | None
    ) -> Iterator[None]:
        """Records `process` if the block starts it. Without `secrets`, no argument is kept."""
        # Each E2B command is given the id. As a value to mask, it would cost a fork its paths.
        values = [each for each in process.env.values() if from_dns_label(each) != self._id]
        own = redaction.patterns([*values, *redaction.assigned_values(process.argv)])
        before = self._paths.first_value_time
        self._paths.remember(own)
        self._store_value_time(before)
        hidden = tuple(sorted({*own, *redaction.patterns([*env.values(), *(secrets or ())])}))
        process_id = process.id
        self._expected[process_id] = redaction.describe(
            process, hidden, only_program=secrets is None
        )
        try:
            yield
        finally:
            self._expected.pop(process_id, None)

    def added(self, record: Record) -> None:
        self._denials.begin(record)
        if command := self._expected.pop(record.id, None):
            command.id = record.id
            command.start_time.CopyFrom(record.process.start_time)
            self._open.add(record.id)
            self._meter.usage.commands += 1
            self._append(Stay(commands=[command]))

    def ended(self, processes: Processes, record: Record) -> None:
        self._denials.end(processes, record)
        if record.id in self._open:
            self._end(record.id, stays.bare_outcome(record.process.outcome))

    def never_started(self, record: Record) -> None:
        self._denials.forget(record)
        if record.id in self._open:
            self._open.remove(record.id)
            self._meter.usage.commands -= 1
            self._append(Stay(), unstarted_id=record.id)

    async def read(self, env: Mapping[str, str]) -> Stay:
        """The stay so far. It waits only briefly for the egress service.

        Callers that come during one read share the next, and must not change its result.
        """
        shared = self._next_read
        async with self._reading:
            if not shared:
                self._next_read = []
                shared.append(await self._read(env))
        return shared[0]

    async def _read(self, env: Mapping[str, str]) -> Stay:
        try:
            network = await self._read_network(env, patient=False)
        except grpc.aio.AioRpcError:
            network = Stay(lacks_network=True)
        stay = self._journal.read().change
        stay.ClearField("usage")
        stay.ClearField("gaps")
        stay.MergeFrom(self.usage(exact=True))
        stay.MergeFrom(network)
        return stay

    async def finish(self, env: Mapping[str, str] | None) -> Stay:
        """Ends the stay of a deleted sandbox, once its VM is gone, and returns it. Safe to repeat.

        It raises while the egress service is down, as the rest of the delete would.
        """
        if not self._finished:
            for process_id in sorted(self._open):
                self._end(process_id, _lost(stays.DELETED))
            try:
                network = await self._read_network(env, patient=True)
            except grpc.aio.AioRpcError as error:
                if error.code() in _OUTAGES:
                    raise
                network = Stay(lacks_network=True)
            if not self._finished:
                self._finished = True
                self._append(network, last=True)
        stay = self._journal.read().change
        stay.sandbox_id = self._id
        return stay

    async def _read_network(self, env: Mapping[str, str] | None, *, patient: bool) -> Stay:
        request = ReadEgressLogRequest(sandbox_id=self._id)
        seconds = limits.EGRESS_CALL_SECONDS if patient else limits.EGRESS_GLANCE_SECONDS
        log = await self._network.read_log(request, seconds, wait_for_ready=patient)
        entries = stays.latest_decisions(log.entries)
        gaps = [paths.DROPPED] if await self._paths.mask(entries, env) else []
        return Stay(network=entries, network_entries=len(log.entries) + log.dropped, gaps=gaps)

    def _store_value_time(self, before: float | None) -> None:
        """For the next snapshot, and the next worker."""
        if self._processes:
            self._processes.first_value_time = self._paths.first_value_time
        if self._paths.first_value_time != before:
            self._append(Stay())

    def _end(self, process_id: str, outcome: Outcome) -> None:
        self._open.discard(process_id)
        ending = ReportedCommand(id=process_id, outcome=outcome)
        self._append(Stay(commands=[ending]))

    def _append(self, change: Stay, *, unstarted_id: str = "", last: bool = False) -> None:
        if self.first_generation:
            entry = JournalEntry(
                change=change,
                unstarted_id=unstarted_id,
                reading=self._meter.reading,
                last=last,
                first_value_time=self._paths.first_value_time,
            )
            entry.change.usage.CopyFrom(self._meter.usage)
            self._journal.append(entry)
            self._save_time = time.monotonic()


def _lost(why: str) -> Outcome:
    outcome = Outcome(kind=Outcome.KIND_LOST, message=why)
    outcome.end_time.GetCurrentTime()
    return outcome
