"""Queues audit entries, and sends them to the token service in background batches."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc
import structlog
from prometheus_client import Counter, Gauge

from sandmesh.v1.audit_pb2 import AuditEntry
from sandmesh_common.errors import ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.audit_trail_pb2 import AppendAuditEntriesRequest
from sandmesh_common.internal.v1.audit_trail_pb2_grpc import AuditTrailServiceStub
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_gateway import limits
from sandmesh_gateway.audit.resources import Resources, of_attachment
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.lru import LruCache

log = structlog.get_logger()

_BACKLOG = Gauge("sandmesh_audit_backlog", "Audit entries that are not yet in the database.")
_LOST = Counter("sandmesh_audit_entries_lost", "Audit entries that are only in the gateway's log.")


class AuditLog:
    """A bounded queue of the audit entries that are not yet in the token service's database."""

    def __init__(self) -> None:
        self._backlog: deque[AuditEntry] = deque()
        self._has_entries = asyncio.Event()
        self._merge_until: LruCache[tuple[str, ...], float] = LruCache(limits.MAX_AUDIT_MERGE_KEYS)
        self._flush_lock = asyncio.Lock()
        self._stub: Any = None
        _BACKLOG.set_function(self._backlog.__len__)

    @property
    def full(self) -> bool:
        return len(self._backlog) >= limits.MAX_AUDIT_BACKLOG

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
    ) -> Mapping[str, object]:
        """Queues an entry, and returns its fields for a log line.

        A repeat within `merge_seconds` is not queued.
        """
        identity = caller.identity if caller else Attachment()
        named: Resources = dict(resources or {})
        if isinstance(identity, Attachment):
            named |= of_attachment(identity)
        facts: dict[str, Any] = {
            "project_id": identity.project_id,
            "subject": identity.subject,
            "credential_id": identity.credential_id,
            "address": address,
            "resources": named,
        }
        # A process's id is the caller's own text until its worker has accepted it.
        process_id = named.get("process_id", "") if outcome == "OK" else ""
        target = (named.get("session_id", ""), process_id)
        merge_key = (path, identity.credential_id, address, outcome, *target)
        if merge_seconds and not self._is_first_within(merge_seconds, merge_key):
            return facts
        # Unauthenticated calls get half of the backlog, so that they cannot block all calls.
        if len(self._backlog) >= limits.MAX_AUDIT_BACKLOG * (2 if caller else 0.5):
            _LOST.inc()
            return facts
        entry = AuditEntry(method=path[1:], outcome=outcome, request_id=request_id, **facts)
        milliseconds = time.time_ns() // 1_000_000
        entry.id = new_id("aud", milliseconds)
        entry.time.FromMilliseconds(milliseconds)
        self._backlog.append(entry)
        self._has_entries.set()
        return facts

    def _is_first_within(self, seconds: float, merge_key: tuple[str, ...]) -> bool:
        now = time.monotonic()
        if now < (self._merge_until.get(merge_key) or 0):
            return False
        self._merge_until.put(merge_key, now + seconds)
        return True

    async def flush(self) -> None:
        """Sends what has been recorded so far."""
        async with self._flush_lock:
            left = len(self._backlog)
            while left:
                batch = list(itertools.islice(self._backlog, min(left, limits.AUDIT_BATCH_ENTRIES)))
                try:
                    await self._stub.AppendAuditEntries(
                        AppendAuditEntriesRequest(entries=batch), timeout=limits.AUDIT_SEND_SECONDS
                    )
                except grpc.aio.AioRpcError as error:
                    raise ServiceError.from_rpc(error) from None
                for _ in batch:
                    self._backlog.popleft()
                left -= len(batch)

    @contextlib.asynccontextmanager
    async def sending(self, tokens: grpc.aio.Channel) -> AsyncIterator[None]:
        """Sends entries in the background while it is open, and flushes the rest on exit."""
        self._stub = AuditTrailServiceStub(tokens)
        sender = asyncio.create_task(self._send_loop())
        try:
            yield
        finally:
            sender.cancel()
            await asyncio.wait([sender])
            try:
                await self.flush()
            except ServiceError:
                log.error("audit entries are only in this log", count=len(self._backlog))

    async def _send_loop(self) -> None:
        failing = False
        while True:
            await self._has_entries.wait()
            await asyncio.sleep(limits.AUDIT_BATCH_SECONDS)
            self._has_entries.clear()
            try:
                await self.flush()
                failing = False
            except ServiceError as error:
                if not failing:
                    log.warning("audit entries are held back", why=error.message)
                failing = True
                self._has_entries.set()
