"""`OperationService`: gets, lists and waits for operations."""

from google.longrunning.operations_pb2 import Operation as OperationView

from sandmesh.v1 import operations_pb2 as pb
from sandmesh.v1.operations_pb2_grpc import OperationServiceServicer
from sandmesh_common import fields
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api import waiting
from sandmesh_controller.api.base import Api, read_page
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views


class OperationApi(Api, OperationServiceServicer):
    """Serves `OperationService`. A caller needs no scope to read its own operations."""

    async def GetOperation(
        self, request: pb.GetOperationRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        operation = await waiting.wait(self._db, caller, request.name, 0)
        return await waiting.show(self._db, self._clients, caller, operation)

    async def WaitOperation(
        self, request: pb.WaitOperationRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        timeout = limits.DEFAULT_WAIT_SECONDS
        if request.HasField("timeout"):
            timeout = fields.seconds(request.timeout, 0, limits.MAX_WAIT_SECONDS, "timeout")
        operation = await waiting.wait(self._db, caller, request.name, timeout)
        return await waiting.show(self._db, self._clients, caller, operation)

    async def ListOperations(
        self, request: pb.ListOperationsRequest, context: Context
    ) -> pb.ListOperationsResponse:
        caller = access.caller_of(context)
        query = ("operations", caller.project_id, request.sandbox_id, request.open_only)
        page = Page.of(request.page_size, request.page_token, *query)

        def read(tx: Transaction) -> tuple[list[OperationView], str]:
            conditions = [
                Operation.project_id == caller.project_id,
                access.has_labels(Operation.labels, caller.sandbox_labels),
            ]
            if request.sandbox_id:
                sandbox_id = access.sandbox_id_of(tx, caller, request.sandbox_id)
                conditions.append(Operation.sandbox_id == sandbox_id)
            if request.open_only:
                conditions.append(Operation.end_time.is_(None))
            return read_page(
                tx, page, Operation, Operation.id, conditions, lambda row: _view(tx, caller, row)
            )

        found, token = await self._db.read(read)
        return pb.ListOperationsResponse(operations=found, next_page_token=token)


def _view(tx: Transaction, caller: Principal, operation: Operation) -> OperationView:
    return views.operation_view(operation, tx.vault, with_env=access.sees_env(caller))
