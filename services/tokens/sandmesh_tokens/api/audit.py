"""The audit log, as gateways write it and admins read it."""

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import audit_pb2, audit_pb2_grpc
from sandmesh_common.database import Database
from sandmesh_common.internal.v1 import audit_trail_pb2, audit_trail_pb2_grpc
from sandmesh_common.rpc import Context
from sandmesh_tokens.api.base import principal_of
from sandmesh_tokens.db import audit_log


class AuditService(
    audit_pb2_grpc.AuditServiceServicer, audit_trail_pb2_grpc.AuditTrailServiceServicer
):
    """Appends gateways' entries to the audit log, and lists them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def AppendAuditEntries(
        self, request: audit_trail_pb2.AppendAuditEntriesRequest, context: Context
    ) -> Empty:
        await self._database.write(lambda sql: audit_log.append(sql, request.entries))
        return Empty()

    async def ListAuditEntries(
        self, request: audit_pb2.ListAuditEntriesRequest, context: Context
    ) -> audit_pb2.ListAuditEntriesResponse:
        caller = principal_of(context)
        return await self._database.read(lambda sql: audit_log.list_page(sql, caller, request))
