"""`SnapshotService`: a project's named snapshots."""

from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import snapshots_pb2 as pb
from sandmesh.v1.snapshots_pb2_grpc import SnapshotServiceServicer
from sandmesh_common import fields
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller.api.base import Api, read_page
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, operations, views
from sandmesh_controller.sandboxes import creation, specs
from sandmesh_controller.scheduling import quotas


class SnapshotApi(Api, SnapshotServiceServicer):
    """Serves `SnapshotService`."""

    async def CreateSnapshot(
        self, request: pb.CreateSnapshotRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        return await self._operate(
            caller, request, lambda tx: _create(tx, caller, request.snapshot)
        )

    async def GetSnapshot(self, request: pb.GetSnapshotRequest, context: Context) -> pb.Snapshot:
        caller = access.caller_of(context)
        found = await self._db.read(
            lambda tx: access.find_snapshot(tx, caller, request.snapshot_id, "snapshot_id")
        )
        return views.snapshot_view(found)

    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, context: Context
    ) -> pb.ListSnapshotsResponse:
        caller = access.caller_of(context)
        filters = fields.label_filters(request.label)
        query = ("snapshots", caller.project_id, filters, request.sandbox_id)
        page = Page.of(request.page_size, request.page_token, *query)

        def read(tx: Transaction) -> tuple[list[pb.Snapshot], str]:
            conditions = [
                Snapshot.project_id == caller.project_id,
                Snapshot.stored_id.is_not(None),
                access.has_labels(Snapshot.labels, caller.sandbox_labels, *filters),
            ]
            if request.sandbox_id:
                sandbox_id = access.sandbox_id_of(tx, caller, request.sandbox_id)
                conditions.append(Snapshot.sandbox_id == sandbox_id)
            return read_page(tx, page, Snapshot, Snapshot.id, conditions, views.snapshot_view)

        found, token = await self._db.read(read)
        return pb.ListSnapshotsResponse(snapshots=found, next_page_token=token)

    async def DeleteSnapshot(self, request: pb.DeleteSnapshotRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            # What is stored goes once nothing else refers to it.
            tx.sql.delete(access.find_snapshot(tx, caller, request.snapshot_id, "snapshot_id"))
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)


def _create(tx: Transaction, caller: Principal, spec: pb.Snapshot) -> Operation:
    fields.check_alias(spec.alias, "snapshot.alias")
    expire_time = None
    if spec.HasField("ttl"):
        expire_time = tx.now + fields.seconds(
            spec.ttl, 1, fields.MAX_LIFETIME_SECONDS, "snapshot.ttl"
        )
    sandbox = access.find_sandbox(tx, caller, spec.sandbox_id, "snapshot.sandbox_id")
    labels = specs.layered_labels(caller, "snapshot.labels", sandbox.labels, spec.labels)
    creation.check_can_snapshot(tx, sandbox, "snapshot it")
    quotas.admit_snapshot(tx, caller.project_id)
    snapshot_id = new_id("snp")
    env = tx.vault.open_env(sandbox.sealed_env, sandbox.id)
    tx.sql.add(
        Snapshot(
            id=snapshot_id,
            project_id=caller.project_id,
            alias=access.claim_alias(tx, Snapshot, caller.project_id, spec.alias, "snapshot.alias"),
            labels=labels,
            sandbox_id=sandbox.id,
            template=sandbox.template,
            template_digest=sandbox.template_digest,
            vcpus=sandbox.vcpus,
            memory_mib=sandbox.memory_mib,
            disk_mib=sandbox.disk_mib,
            offline=sandbox.offline,
            sealed_env=tx.vault.seal_env(env, snapshot_id),
            create_time=tx.now,
            expire_time=expire_time,
        )
    )
    operation = operations.enqueue(tx, Verb.SNAPSHOT, sandbox, caller)
    operation.snapshot_id, operation.disk_only = snapshot_id, spec.disk_only
    operation.labels = dict(labels.items() & sandbox.labels.items())
    return operation
