"""Checks what an agent reports about processes, stores it, and only then acknowledges it."""

from collections import Counter

from sandmesh.v1.processes_pb2 import STREAM_RECORDS, STREAM_STDERR, STREAM_STDOUT, Outcome, Process
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.faults import GuestFault, printable
from sandmesh_worker.guest.processes import Processes
from sandmesh_worker.guest.record import Record

MAX_SIGNAL = 64
_MAX_EXIT_CODE = 255


class Intake:
    """Applies an agent's process events to `Processes`, and tracks what to acknowledge."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        # How many callers are asking the agent for each process right now.
        self.starting: Counter[str] = Counter()
        # How many starts of each the agent may have, and has not answered.
        self._in_doubt = Counter(each.id for each in processes.running() if not each.confirmed)
        self._listed: set[str] = set()
        self._unacknowledged: dict[str, Record] = {}
        # Processes whose frames the disk refused: those still to ask for again, and all of them.
        self._stalled: set[str] = set()
        self._disordered: set[str] = set()

    def offsets(self) -> dict[str, int]:
        """Where each process's output must resume in a new conversation."""
        offsets = {record.id: record.guest_offset for record in self._processes.running()}
        self._listed = set(offsets)
        return offsets

    def welcome(self, welcome: wire.Welcome) -> None:
        """Begins a conversation, and settles the processes that the agent does not know."""
        self._unacknowledged.clear()
        self._stalled.clear()
        self._disordered.clear()
        if len(welcome.unknown_process_ids) > len(self._listed):
            raise GuestFault("the agent answered for processes that it was not asked about")
        self._in_doubt.clear()
        unknown = set(welcome.unknown_process_ids)
        for record in self._processes.running():
            if record.id not in self._listed or record.id in unknown:
                if record.confirmed and record.id in unknown:
                    self._processes.lose(record, "the guest no longer has this process")
                self.discard_if_unstarted(record)
            elif not record.confirmed:
                # Its `Started` follows.
                self._in_doubt[record.id] = 1

    def note_start_sent(self, record: Record) -> None:
        self._in_doubt[record.id] += 1

    def note_start_answered(self, record: Record) -> None:
        self._in_doubt -= {record.id: 1}

    def discard_if_unstarted(self, record: Record) -> None:
        """Discards a record that no caller waits for, and whose process is known not to run."""
        wanted = self.starting[record.id] or self._in_doubt[record.id] or self.is_stalled(record)
        if not (record.confirmed or wanted):
            self._processes.discard(record)

    def accept(self, event: wire.Started | wire.Output | wire.Ended) -> None:
        record = self._processes.find(event.process_id)
        if record is None or record.ended or record.id in self._stalled:
            return
        try:
            if isinstance(event, wire.Started):
                self._start(record, event)
            elif isinstance(event, wire.Output):
                self._output(record, event)
            else:
                self._end(record, event)
        except OSError:
            # The agent still has it. Its window fills, and the command waits for the disk.
            self._stalled.add(record.id)
            self._disordered.add(record.id)

    def is_stalled(self, record: Record) -> bool:
        return record.id in self._disordered

    def acknowledgements(self) -> list[wire.Acknowledgement]:
        due, self._unacknowledged = self._unacknowledged, {}
        return [
            wire.Acknowledgement(
                process_id=record.id, offset=record.guest_offset, ended=record.ended
            )
            for record in due.values()
        ]

    def retries(self) -> list[wire.Acknowledgement]:
        """Asks again for the output that the disk refused."""
        due, self._stalled = self._stalled, set()
        return [
            wire.Acknowledgement(process_id=record.id, offset=record.guest_offset, resend=True)
            for record in map(self._processes.find, due)
            if record is not None
        ]

    def _start(self, record: Record, started: wire.Started) -> None:
        if started.pid <= 0:
            raise GuestFault("the agent reported an impossible process id")
        if not record.confirmed:
            user, cwd = printable(started.user), printable(started.cwd)
            record.update(Process(pid=started.pid, user=user, cwd=cwd))

    def _output(self, record: Record, output: wire.Output) -> None:
        data = output.data
        if not 0 < len(data) <= MAX_CHUNK_BYTES:
            raise GuestFault("the agent sent output of an impossible size")
        if self._is_next(record, output.offset):
            stream = STREAM_STDERR if output.stderr else STREAM_STDOUT
            if output.records and record.process.context:
                stream = STREAM_RECORDS
            self._processes.append(record, stream, data)
            self._unacknowledged[record.id] = record

    def _end(self, record: Record, ended: wire.Ended) -> None:
        if self._is_next(record, ended.output_size):
            record.update(record.ending(_outcome(ended, record.process)))
            self._unacknowledged[record.id] = record

    def _is_next(self, record: Record, offset: int) -> bool:
        if record.confirmed and offset == record.guest_offset:
            return True
        if record.id in self._disordered:
            return False
        raise GuestFault("the agent sent output out of order")


def _outcome(ended: wire.Ended, process: Process) -> Outcome:
    if not (process.shell or process.context):
        return _cause(ended)
    outcome = Outcome(kind=Outcome.KIND_LOST) if ended.not_run else _cause(ended)
    outcome.state_lost = ended.state_lost
    outcome.message = printable(ended.message[: limits.MAX_OUTCOME_TEXT])
    return outcome


def _cause(ended: wire.Ended) -> Outcome:
    match ended.WhichOneof("cause"):
        case "exit_code" if ended.exit_code <= _MAX_EXIT_CODE:
            return Outcome(kind=Outcome.KIND_EXITED, exit_code=ended.exit_code)
        case "signal" if 0 < ended.signal <= MAX_SIGNAL:
            return Outcome(kind=Outcome.KIND_SIGNALED, signal=ended.signal)
        case "timed_out":
            return Outcome(kind=Outcome.KIND_TIMED_OUT)
        case "out_of_memory":
            return Outcome(kind=Outcome.KIND_OUT_OF_MEMORY)
    raise GuestFault("the agent reported an impossible outcome")
