"""`VmmService`: lets an operator list, retire and reinstate VMMs."""

from sandmesh.v1 import vmms_pb2 as pb
from sandmesh.v1.vmms_pb2_grpc import VmmServiceServicer
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller.api.base import Api
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.workers import vmms


class VmmApi(Api, VmmServiceServicer):
    """Serves `VmmService`."""

    async def ListVmms(self, request: pb.ListVmmsRequest, context: Context) -> pb.ListVmmsResponse:
        access.caller_of(context)
        page = Page.of(request.page_size, request.page_token, "vmms")
        rest = [vmm for vmm in await self._db.read(vmms.list_vmms) if vmm.name > page.after]
        found, token = page.cut(rest, key=lambda vmm: vmm.name)
        return pb.ListVmmsResponse(vmms=found, next_page_token=token)

    async def RetireVmm(
        self, request: pb.RetireVmmRequest, context: Context
    ) -> pb.RetireVmmResponse:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> pb.RetireVmmResponse:
            return vmms.retire(tx, request.name, validate_only=request.validate_only)

        if request.validate_only:
            return await self._db.read(work)
        return await mutate(self._db, caller, request, pb.RetireVmmResponse, work)

    async def ReinstateVmm(
        self, request: pb.ReinstateVmmRequest, context: Context
    ) -> pb.ReinstateVmmResponse:
        caller, kind = access.caller_of(context), pb.ReinstateVmmResponse
        return await mutate(
            self._db, caller, request, kind, lambda tx: vmms.reinstate(tx, request.name)
        )
