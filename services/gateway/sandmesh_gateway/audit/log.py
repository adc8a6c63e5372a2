"""Queues audit entries, and sends them to the token service in background batches.

An entry is in the spool file from before its call is answered until the database has it.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError
from prometheus_client import Counter, Gauge

from sandmesh.v1.audit_pb2 import AuditEntry
from sandmesh_common.errors import ServiceError
from sandmesh_common.ids import is_id, new_id
from sandmesh_common.internal.v1.audit_trail_pb2 import AppendAuditEntriesRequest
from sandmesh_common.internal.v1.audit_trail_pb2_grpc import AuditTrailServiceStub
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_gateway import limits
from sandmesh_gateway.audit.resources import Resources, of_attachment
from sandmesh_gateway.audit.spool import Spool
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.lru import LruCache

log = structlog.get_logger()

_BACKLOG = Gauge("sandmesh_audit_backlog", "Audit entries that are not yet in the database.")
_LOST = Counter("sandmesh_audit_entries_lost", "Audit entries that are only in the gateway's log.")


# The outcome of a call whose gateway ended before the answer came.
_UNKNOWN = "UNKNOWN"


class AuditLog:
    """A bounded queue of the audit entries that are not yet in the token service's database."""

    def __init__(self, spool: Spool, commit_seconds: float = 0.0) -> None:
        self._spool = spool
        self._commit_seconds = commit_seconds
        # Each entry, with its key in the spool.
        self._backlog: deque[tuple[int, AuditEntry]] = deque()
        self._keys = itertools.count(1)
        self._sent = 0
        self._spooling = True
        self._failing = False
        self._has_entries = asyncio.Event()
        self._merge_until: LruCache[tuple[str, ...], float] = LruCache(limits.MAX_AUDIT_MERGE_KEYS)
        self._flush_lock = asyncio.Lock()
        self._stub: Any = None
        _BACKLOG.set_function(self._backlog.__len__)

    @property
    def full(self) -> bool:
        return len(self._backlog) >= limits.MAX_AUDIT_BACKLOG

    def record_start(
        self, path: str, caller: Caller, *, address: str, request_id: str, resources: Resources
    ) -> int:
        """Spools an entry for a call that is about to be relayed, and returns its key.

        `record` replaces it. It is sent only if this gateway ends first, since the call may have
        had its effect by then.
        """
        entry = _entry(path, _UNKNOWN, request_id, _facts(caller, address, resources))
        self._spool.put(key := next(self._keys), entry.SerializeToString())
        return key

    def record(
        self,
        path: str,
        caller: Caller | None,
        outcome: str,
        *,
        address: str,
        request_id: str = "",
        resources: Mapping[str, str] | None = None,
        merge_seconds: float = 0.0,
        start_key: int | None = None,
    ) -> Mapping[str, object]:
        """Queues an entry, and returns its fields for a log line.

        A repeat within `merge_seconds` is not queued.
        """
        facts = _facts(caller, address, resources or {})
        named = facts["resources"]
        # A process's id is the caller's own text until its worker has accepted it.
        process_id = named.get("process_id", "") if outcome == "OK" else ""
        target = (named.get("session_id", ""), process_id)
        merge_key = (path, facts["credential_id"], address, outcome, *target)
        if merge_seconds and not self._is_first_within(merge_seconds, merge_key):
            return facts
        # Unauthenticated calls get half of the backlog, so that they cannot block all calls.
        if len(self._backlog) >= limits.MAX_AUDIT_BACKLOG * (2 if caller else 0.5):
            _LOST.inc()
            if start_key is not None:
                self._spool.remove([start_key])
            return facts
        entry = _entry(path, outcome, request_id, facts)
        key = next(self._keys) if start_key is None else start_key
        self._spooling = self._spool.put(key, entry.SerializeToString())
        self._backlog.append((key, entry))
        self._has_entries.set()
        return facts

    def _is_first_within(self, seconds: float, merge_key: tuple[str, ...]) -> bool:
        now = time.monotonic()
        if now < (self._merge_until.get(merge_key) or 0):
            return False
        self._merge_until.put(merge_key, now + seconds)
        return True

    async def wait_for_commit(self, *, is_command: bool) -> None:
        """Waits briefly until the database has the latest entry, if the spool is not enough.

        It does not wait for a database that is known to be failing, and it never fails the call.
        """
        seconds = 0.0 if is_command else self._commit_seconds
        if not self._spooling:
            seconds = max(seconds, limits.AUDIT_UNSPOOLED_SECONDS)
        if seconds and not self._failing:
            try:
                async with asyncio.timeout(seconds):
                    await self.flush()
            except (TimeoutError, ServiceError) as error:
                self._report_failure(error)

    async def flush(self) -> None:
        """Sends what has been recorded so far. Callers that wait together share a commit."""
        goal = self._sent + len(self._backlog)
        async with self._flush_lock:
            while self._sent < goal:
                batch = dict(itertools.islice(self._backlog, limits.AUDIT_BATCH_ENTRIES))
                request = AppendAuditEntriesRequest(entries=batch.values())
                try:
                    await self._stub.AppendAuditEntries(request, timeout=limits.AUDIT_SEND_SECONDS)
                except grpc.aio.AioRpcError as error:
                    raise ServiceError.from_rpc(error) from None
                for _ in batch:
                    self._backlog.popleft()
                self._sent += len(batch)
                self._spool.remove(list(batch))
        self._failing = False

    @contextlib.asynccontextmanager
    async def sending(self, tokens: grpc.aio.Channel) -> AsyncIterator[None]:
        """Sends entries in the background, first those in the spool. Flushes the rest on exit."""
        self._stub = AuditTrailServiceStub(tokens)
        with contextlib.closing(self._spool):
            self._recover()
            sender = asyncio.create_task(self._send_loop())
            try:
                yield
            finally:
                sender.cancel()
                await asyncio.wait([sender])
                try:
                    await self.flush()
                except ServiceError:
                    log.error("audit entries wait for the next start", count=len(self._backlog))

    def _recover(self) -> None:
        last_key = 0
        for key, data in self._spool.open():
            last_key = max(last_key, key)
            if entry := _parse(data):
                self._backlog.append((key, entry))
                self._has_entries.set()
            else:
                self._spool.remove([key])
        self._keys = itertools.count(last_key + 1)

    async def _send_loop(self) -> None:
        while True:
            await self._has_entries.wait()
            await asyncio.sleep(limits.AUDIT_BATCH_SECONDS)
            self._has_entries.clear()
            try:
                await self.flush()
            except ServiceError as error:
                self._report_failure(error)

    def _report_failure(self, error: Exception) -> None:
        if not self._failing:
            log.warning("audit entries are held back", why=str(error) or "no answer in time")
        self._failing = True
        self._has_entries.set()


def _facts(caller: Caller | None, address: str, resources: Mapping[str, str]) -> dict[str, Any]:
    identity = caller.identity if caller else Attachment()
    named: Resources = dict(resources)
    if isinstance(identity, Attachment):
        named |= of_attachment(identity)
    return {
        "project_id": identity.project_id,
        "subject": identity.subject,
        "credential_id": identity.credential_id,
        "address": address,
        "resources": named,
    }


def _entry(path: str, outcome: str, request_id: str, facts: Mapping[str, Any]) -> AuditEntry:
    entry = AuditEntry(method=path[1:], outcome=outcome, request_id=request_id, **facts)
    milliseconds = time.time_ns() // 1_000_000
    entry.id = new_id("aud", milliseconds)
    entry.time.FromMilliseconds(milliseconds)
    return entry


def _parse(data: bytes) -> AuditEntry | None:
    """The spooled entry, or None if these bytes are not one."""
    try:
        entry = AuditEntry.FromString(data)
    except (DecodeError, TypeError):
        return None
    return entry if is_id(entry.id, "aud") else None
