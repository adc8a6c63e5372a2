"""The audit log, as gateways write it and admins read it."""

from google.protobuf.empty_pb2 import Empty
from prometheus_client import Counter

from sandmesh.v1 import audit_pb2, audit_pb2_grpc
from sandmesh_common.database import Database
from sandmesh_common.internal.v1 import audit_trail_pb2, audit_trail_pb2_grpc
from sandmesh_common.rpc import Context
from sandmesh_tokens.api.base import principal_of
from sandmesh_tokens.db import audit_log

_EVICTED = Counter(
    "sandmesh_audit_entries_evicted", "Entries removed early, since their project is at its limit."
)


class AuditService(
    audit_pb2_grpc.AuditServiceServicer, audit_trail_pb2_grpc.AuditTrailServiceServicer
):
    """Appends gateways' entries to the audit log, and lists them."""

    def __init__(self, database: Database, limit_bytes: int) -> None:
        self._database = database
        self._limit_bytes = limit_bytes

    async def AppendAuditEntries(
        self, request: audit_trail_pb2.AppendAuditEntriesRequest, context: Context
    ) -> Empty:
        evicted = await self._database.write(
            lambda sql: audit_log.append(sql, request.entries, self._limit_bytes)
        )
        _EVICTED.inc(evicted)
        return Empty()

    async def ListAuditEntries(
        self, request: audit_pb2.ListAuditEntriesRequest, context: Context
    ) -> audit_pb2.ListAuditEntriesResponse:
        caller = principal_of(context)
        return await self._database.read(lambda sql: audit_log.list_page(sql, caller, request))
