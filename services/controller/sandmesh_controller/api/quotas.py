"""`QuotaService`: reads a project's quota and use, and lets an operator set the quota."""

from sandmesh.v1 import quotas_pb2 as pb
from sandmesh.v1.quotas_pb2_grpc import QuotaServiceServicer
from sandmesh_common import fields
from sandmesh_common.internal.v1.authority_pb2 import FindProjectRequest
from sandmesh_common.rpc import Context
from sandmesh_controller.api.base import Api
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db.project_models import Project
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.scheduling import quotas

_CHANGEABLE = [f"limits.{field.name}" for field in pb.QuotaAmounts.DESCRIPTOR.fields]


class QuotaApi(Api, QuotaServiceServicer):
    """Serves `QuotaService`."""

    async def GetQuota(self, request: pb.GetQuotaRequest, context: Context) -> pb.Quota:
        return await self._read(access.caller_of(context).project_id)

    async def GetProjectQuota(
        self, request: pb.GetProjectQuotaRequest, context: Context
    ) -> pb.Quota:
        access.caller_of(context)
        return await self._read(await self._find(request.project_id))

    async def UpdateQuota(self, request: pb.UpdateQuotaRequest, context: Context) -> pb.Quota:
        caller = access.caller_of(context)
        given = {f"limits.{field.name}": most for field, most in request.quota.limits.ListFields()}
        paths = fields.mask_paths(request.update_mask, given, _CHANGEABLE)
        for path, most in given.items():
            if most < 0:
                raise fields.invalid(f"quota.{path}", "must not be negative; unset is no limit")
        project_id = await self._find(request.project_id)

        def work(tx: Transaction) -> pb.Quota:
            project = tx.project(project_id)
            access.check_etag(str(project.limits_version), request.etag, request.quota.etag)
            old = pb.QuotaAmounts.FromString(project.limits).ListFields()
            new = {f.name: most for f, most in old if f"limits.{f.name}" not in paths}
            new |= {path.removeprefix("limits."): given[path] for path in paths & given.keys()}
            project.limits = pb.QuotaAmounts(**new).SerializeToString()
            project.limits_version += 1
            return _view(tx, project)

        return await mutate(self._db, caller, request, pb.Quota, work)

    async def _find(self, name: str) -> str:
        """Asks the token service for a project's id.

        So a misspelt name is an error, and not a quota that binds nobody.
        """
        if not name:
            raise fields.invalid("project_id", "is required")
        request = FindProjectRequest(project_id=name)
        return (await with_retries(self._clients.directory.FindProject, request)).project_id

    async def _read(self, project_id: str) -> pb.Quota:
        return await self._db.read(
            lambda tx: _view(tx, tx.sql.get(Project, project_id) or Project(id=project_id))
        )


def _view(tx: Transaction, project: Project) -> pb.Quota:
    return pb.Quota(
        limits=quotas.limits_of(project),
        used=quotas.usage(tx, project),
        etag=str(project.limits_version),
    )
