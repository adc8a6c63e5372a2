"""A sandbox's processes, with their output and outcomes. They outlive its VM and its worker."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1.processes_pb2 import (
    ListProcessesResponse,
    Outcome,
    OutputEvent,
    Process,
    Stream,
)
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_common.paging import Page
from sandmesh_worker.guest import limits, process_files
from sandmesh_worker.guest.output_log import Cursor
from sandmesh_worker.guest.record import Record, key_of_id
from sandmesh_worker.guest.tombstones import Tombstones


class Observer(Protocol):
    """Is told of each process's beginning and end."""

    def added(self, record: Record) -> None: ...

    def ended(self, processes: "Processes", record: Record) -> None: ...

    def never_started(self, record: Record) -> None: ...


class Processes:
    """The records and output logs of one sandbox's processes.

    It owns `folder`, and loads what that holds: an earlier worker's, or a snapshot's.
    """

    def __init__(self, folder: Path, sandbox_id: str) -> None:
        self._folder = folder
        self._sandbox_id = sandbox_id
        self._records: dict[str, Record] = {}
        self._by_request: dict[bytes, Record] = {}
        # Each record is in one of these, so that a start need not go through those that ended.
        self._running: dict[str, Record] = {}
        self._ended: OrderedDict[str, Record] = OrderedDict()
        self._ended_bytes = 0
        self._tombstones = Tombstones(folder)
        self._exports = 0
        self.observer: Observer | None = None
        self._closed: ServiceError | None = None
        # Callers who wait for a running command, and when a caller last moved data (Unix time).
        self.waiting_readers = 0
        self.last_traffic_time = 0.0
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for record in process_files.load_records(folder):
            self._index(record)
        # When a command first had a variable that reports mask. A snapshot carries it along.
        self.first_value_time = process_files.load_first_value_time(folder)
        self.appended_bytes = 0
        self._output_bytes = sum(record.log.file_bytes for record in self._records.values())

    def get(self, process_id: str) -> Process:
        return self._describe(self.require(process_id))

    def all(self) -> Sequence[Process]:
        return [record.process for _, record in sorted(self._records.items()) if record.confirmed]

    def started_by(self, key: StartKey) -> Record | None:
        """Finds the process that an earlier sending of this request started, or began to.

        Raises if that request differed, or if its process is no longer kept.
        """
        self._check_open()
        record = self._by_request.get(key.request)
        if record is None and key.request in self._tombstones:
            raise ServiceError(
                Reason.NOT_FOUND,
                "this request has already run, as a process that is no longer kept",
                field="request_id",
            )
        if record is not None and record.key.fingerprint != key.fingerprint:
            raise ServiceError(
                Reason.REQUEST_ID_REUSED,
                "this request_id was used for a different command",
                field="request_id",
            )
        return record

    def list(
        self,
        page_size: int = 0,
        page_token: str = "",
        *,
        running_only: bool = False,
        newest_first: bool = False,
    ) -> ListProcessesResponse:
        query = ("processes", self._sandbox_id, running_only)
        page = Page.of(page_size, page_token, *query, descending=newest_first)
        response = ListProcessesResponse()
        bytes_left = limits.MAX_PAGE_BYTES
        for process_id, record in sorted(self._records.items(), reverse=newest_first):
            if not (page.follows(process_id) and record.confirmed) or (
                running_only and record.ended
            ):
                continue
            bytes_left -= record.file_bytes
            if len(response.processes) == page.size or (response.processes and bytes_left < 0):
                response.next_page_token = page.token_after(response.processes[-1].id)
                break
            response.processes.append(self._describe(record))
        return response

    def read_output(
        self, process_id: str, offset: int = 0, follow: bool = True
    ) -> AsyncGenerator[OutputEvent, None]:
        """The log from `offset`, then the outcome. A bad id or offset raises at once.

        Close the iterator (`contextlib.aclosing`) if you leave it early.
        """
        record = self.require(process_id)
        if not 0 <= offset <= record.log.size:
            raise ServiceError(
                Reason.OUT_OF_RANGE,
                f"offset must be from 0 to {record.log.size}, the end of the output so far",
                field="offset",
            )
        return self._read(record, Cursor(offset), follow)

    def lose_running(self, message: str) -> None:
        """Gives the outcome `lost` to every process that has none, because its VM is gone."""
        for record in self.running():
            self.lose(record, message)

    def roll_back(self, restored: Sequence[Record], message: str) -> None:
        """Makes a snapshot's running processes the ones that run, and loses the others.

        No record, tombstone or output is taken back. A repeat changes nothing more.
        """
        running_ids = {each.id for each in restored}
        for record in self.running():
            if record.id not in running_ids:
                self.lose(record, message)
        for each in restored:
            try:
                self._resume(each)
            except OSError as error:
                if (own := self._records.get(each.id)) and not own.ended:
                    self.lose(own, f"it could not be followed past a rollback: {error.strerror}")
        self._trim_output()
        with suppress(OSError, ServiceError):
            self._evict(sum(record.file_bytes for record in self.running()))

    def hold_outcome(self, record: Record) -> None:
        """Keeps a process's new outcome from its readers until `release_outcome`."""
        record.outcome_held = True
        # In case the worker dies first.
        self._amend_outcome(record, Outcome(denials_incomplete=True))

    def release_outcome(self, record: Record, more: Outcome) -> None:
        """Merges `more` into a held outcome, and lets the readers have it."""
        # A rollback may have taken the outcome back meanwhile.
        if record.outcome_held:
            record.outcome_held = False
            self._amend_outcome(record, more)

    async def export(self, target: Path) -> None:
        """Puts everything into `target` as it is at this call. The caller makes it durable."""
        records = self._records.values()
        self._exports += 1
        try:
            await process_files.export(
                self._folder, records, self._tombstones, self.first_value_time, target
            )
        finally:
            self._exports -= 1

    def close(self, why: ServiceError | None = None) -> None:
        """Ends every reader, and writes no more. The caller removes the folder."""
        deleted = ServiceError(Reason.NOT_FOUND, f"sandbox {self._sandbox_id} was deleted")
        self._closed = why or deleted
        for record in self._records.values():
            record.notify()
        self._records.clear()
        self._by_request.clear()
        self._running.clear()
        self._ended.clear()

    # The rest is for `AgentClient`.

    def find(self, process_id: str) -> Record | None:
        return self._records.get(process_id)

    def require(self, process_id: str) -> Record:
        self._check_open()
        record = self._records.get(process_id)
        if record is None or not record.confirmed:
            raise ServiceError(
                Reason.NOT_FOUND,
                f"sandbox {self._sandbox_id} has no process {process_id!r}, or keeps it no longer",
            )
        return record

    def running(self) -> Sequence[Record]:
        """Returns the running processes, after moving those that have ended to the history."""
        ended = [record for record in self._running.values() if record.ended]
        for record in sorted(ended, key=attrgetter("end_nanos")):
            self._ended[record.id] = self._running.pop(record.id)
            self._ended_bytes += record.file_bytes
        return [*self._running.values()]

    def ended_since(self, unix_nanos: int) -> Sequence[Record]:
        """Returns those of the history that ended after a time. Call `running` first."""
        return [record for record in self._ended.values() if record.end_nanos > unix_nanos]

    def touch(self) -> None:
        self.last_traffic_time = time.time()

    def add(self, process: Process, key: StartKey) -> Record:
        """Records a process before the agent hears of it, so that no crash can hide one."""
        self._check_open()
        if not is_id(process.id, "prc"):
            raise ServiceError(Reason.INVALID_FIELD, "not a process id", field="process.id")
        record = Record(self._folder, process.id, key)
        first = Process()
        first.CopyFrom(process)
        for field in ("env", "sandbox_id", "pid", "outcome", "output_size"):
            first.ClearField(field)
        first.start_time.GetCurrentTime()
        try:
            self._free_space_for(first.ByteSize())
            record.update(first)
        except OSError as error:
            raise ServiceError(
                Reason.DISK_FULL, f"the worker cannot record the process: {error.strerror}"
            ) from error
        self._index(record)
        if self.observer:
            self.observer.added(record)
        return record

    def discard(self, record: Record) -> None:
        if self._records.get(record.id) is record:
            del self._records[record.id], self._by_request[record.key.request]
            if not self._running.pop(record.id, None):
                self._ended_bytes -= self._ended.pop(record.id).file_bytes
            self._output_bytes -= record.log.file_bytes
            record.remove()
            if self.observer and not record.confirmed:
                self.observer.never_started(record)

    def lose(self, record: Record, message: str) -> None:
        change = record.ending(Outcome(kind=Outcome.KIND_LOST, message=message))
        try:
            record.update(change)
        except OSError:
            # Waiters must hear it even so. The next worker finds no VM, and says it again.
            record.apply(change)

    def append(self, record: Record, stream: Stream.ValueType, data: bytes) -> None:
        """Stores output, or raises `OSError` and stores nothing."""
        before = record.log.file_bytes
        record.log.append(stream, data)
        self._output_bytes += record.log.file_bytes - before
        self.appended_bytes += record.log.file_bytes - before
        record.notify()
        if self._exports:
            return
        while record.log.file_bytes > limits.MAX_PROCESS_OUTPUT_BYTES:
            self._drop_oldest(record)
        self._trim_output()

    def _trim_output(self) -> None:
        while self._output_bytes > limits.MAX_SANDBOX_OUTPUT_BYTES:
            # The largest log pays, so that a noisy command cannot erase a quiet one's output.
            # A running process keeps its last file, which records the end of its log.
            spare = [r for r in self._records.values() if len(r.log.segments) > (not r.ended)]
            if not spare:
                break
            self._drop_oldest(max(spare, key=lambda other: other.log.file_bytes))

    def _resume(self, restored: Record) -> None:
        if (record := self._records.get(restored.id)) is None:
            record = restored.copy_to(self._folder)
            if record.key.request in self._by_request:
                # It was evicted so long ago that its request id has been used again.
                record.key = key_of_id(record.id)
            self._output_bytes += record.log.file_bytes
        else:
            before = record.file_bytes
            record.resume_as(restored)
            if self._ended.pop(record.id, None):
                self._ended_bytes -= before
        self._index(record)

    def _index(self, record: Record) -> None:
        self._records[record.id] = self._by_request[record.key.request] = record
        self._running[record.id] = record
        record.on_end = None if record.ended else self._tell_end

    def _tell_end(self, record: Record) -> None:
        if self.observer:
            self.observer.ended(self, record)

    def _amend_outcome(self, record: Record, more: Outcome) -> None:
        before = record.file_bytes
        record.apply(Process(outcome=more))
        if self._records.get(record.id) is record:
            with suppress(OSError):
                # All of it, since a full disk may have refused the outcome itself.
                record.store(Process(outcome=record.process.outcome, output_size=record.log.size))
            self._ended_bytes += (record.file_bytes - before) * (record.id in self._ended)

    def _drop_oldest(self, record: Record) -> None:
        self._output_bytes -= record.log.segments[0].file_bytes
        record.log.drop_oldest()

    def _free_space_for(self, needed: int) -> None:
        running = self.running()
        needed += sum(record.file_bytes for record in running)
        if len(running) >= limits.MAX_RUNNING_PROCESSES or needed > limits.MAX_KEPT_RECORD_BYTES:
            raise ServiceError(
                Reason.QUOTA_EXCEEDED,
                f"a sandbox runs at most {limits.MAX_RUNNING_PROCESSES} commands at once, with "
                f"{limits.MAX_KEPT_RECORD_BYTES >> 20} MiB of arguments; wait for one, or kill one",
            )
        self._evict(needed)

    def _evict(self, running_bytes: int) -> None:
        while (
            self._ended
            and not self._exports
            and (
                len(self._records) >= limits.MAX_KEPT_PROCESSES
                or running_bytes + self._ended_bytes > limits.MAX_KEPT_RECORD_BYTES
            )
        ):
            oldest = next(iter(self._ended.values()))
            self._tombstones.add(oldest.key.request)
            self.discard(oldest)

    async def _read(
        self, record: Record, cursor: Cursor, follow: bool
    ) -> AsyncGenerator[OutputEvent, None]:
        end = record.log.size
        self.waiting_readers += follow
        try:
            while True:
                self._check_open()
                if cursor.offset < (record.log.size if follow else end):
                    self.touch()
                    for event in record.log.read(cursor):
                        yield event
                    if cursor.offset < record.log.size:
                        await asyncio.sleep(0)
                elif record.outcome_held:
                    await record.changed.wait()
                elif record.ended and cursor.offset == record.log.size:
                    self.touch()
                    yield OutputEvent(outcome=record.process.outcome)
                    return
                elif not follow:
                    return
                elif not await _changes(record):
                    yield OutputEvent(heartbeat=Empty())
        finally:
            self.waiting_readers -= follow

    def _describe(self, record: Record) -> Process:
        process = Process(sandbox_id=self._sandbox_id, output_size=record.log.size)
        process.MergeFrom(record.process)
        return process

    def _check_open(self) -> None:
        if self._closed:
            raise ServiceError(self._closed.reason, self._closed.message)


async def _changes(record: Record) -> bool:
    """Waits for a process to change. False if a heartbeat is due first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.HEARTBEAT_SECONDS):
            return await record.changed.wait()
    return False
