"""Collects audit entries, and sends them to the token service behind the calls that made them."""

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
from sandmesh_gateway.lru import Recent

log = structlog.get_logger()

_BACKLOG = Gauge("sandmesh_audit_backlog", "Audit entries that are not yet in the database.")
_LOST = Counter("sandmesh_audit_entries_lost", "Audit entries that are only in the gateway's log.")


class Trail:
    def __init__(self) -> None:
        self._backlog: deque[AuditEntry] = deque()
        self._waiting = asyncio.Event()
        self._seen: Recent[tuple[str, ...], float] = Recent(limits.MAX_MERGED_AUDIT_KINDS)
        self._sending = asyncio.Lock()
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
        """Gives the entry's facts, for a log line. Within `merge_seconds`, a repeat is left out."""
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
        kind = (path, identity.credential_id, address, outcome, named.get("session_id", ""))
        if merge_seconds and not self._first_in(merge_seconds, kind):
            return facts
        # Strangers get half of the room, so that they cannot close the gateway by filling it.
        if len(self._backlog) >= limits.MAX_AUDIT_BACKLOG * (2 if caller else 0.5):
            _LOST.inc()
            return facts
        entry = AuditEntry(method=path[1:], outcome=outcome, request_id=request_id, **facts)
        milliseconds = time.time_ns() // 1_000_000
        entry.id = new_id("aud", milliseconds)
        entry.time.FromMilliseconds(milliseconds)
        self._backlog.append(entry)
        self._waiting.set()
        return facts

    def _first_in(self, seconds: float, kind: tuple[str, ...]) -> bool:
        now = time.monotonic()
        if now < (self._seen.get(kind) or 0):
            return False
        self._seen.put(kind, now + seconds)
        return True

    async def flush(self) -> None:
        """Sends what has been recorded so far."""
        async with self._sending:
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
        self._stub = AuditTrailServiceStub(tokens)
        sender = asyncio.create_task(self._keep_sending())
        try:
            yield
        finally:
            sender.cancel()
            await asyncio.wait([sender])
            try:
                await self.flush()
            except ServiceError:
                log.error("audit entries are only in this log", count=len(self._backlog))

    async def _keep_sending(self) -> None:
        failing = False
        while True:
            await self._waiting.wait()
            await asyncio.sleep(limits.AUDIT_BATCH_SECONDS)
            self._waiting.clear()
            try:
                await self.flush()
                failing = False
            except ServiceError as error:
                if not failing:
                    log.warning("audit entries are held back", why=error.message)
                failing = True
                self._waiting.set()
