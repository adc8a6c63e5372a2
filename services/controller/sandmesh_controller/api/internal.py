"""The services that only other services can reach: reports, routes, and parking."""

import asyncio
import contextlib

from sandmesh_common.internal.v1 import controller_pb2 as pb
from sandmesh_common.internal.v1 import controller_pb2_grpc
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.rpc import Context
from sandmesh_common.rpc.names import split_worker_address
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api
from sandmesh_controller.db import stored_snapshots
from sandmesh_controller.db.models import Operation, Sandbox, State
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.gc.worker_gc import Collector
from sandmesh_controller.resources import fields, views
from sandmesh_controller.sandboxes import readiness, shutdown, state_machine
from sandmesh_controller.workers import locate, reports


class ReportApi(controller_pb2_grpc.ReportServiceServicer):
    def __init__(self, store: Store, collector: Collector) -> None:
        self._store = store
        self._collector = collector

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        for field in ("worker_id", "control_address", "data_address"):
            if not getattr(request, field):
                raise fields.invalid(field, "is required")
        if self._store.settings.tls_folder:
            _check_addresses(request)
        # The next report says it all again, so a heartbeat need not wait for the disk. It is
        # Allowed on a full disk, since it is what keeps the lease and frees snapshots.
        findings = await self._store.write(
            lambda tx: reports.take_report(tx, request), durable=False, allow_on_full_disk=True
        )
        if findings.news:
            await self._store.write(
                lambda tx: reports.take_news(tx, request.worker_id, findings.news),
                allow_on_full_disk=True,
            )
        self._collector.collect(request, findings)
        return pb.ReportResponse(
            next_report=views.duration(self._store.settings.worker_report_seconds),
            wanted_template_digests=sorted(findings.wanted_digests),
            store_secret=stored_snapshots.secret(self._store.vault)
            if request.store_shared
            else b"",
            open_build_ids=findings.open_builds,
        )


def _check_addresses(report: pb.ReportRequest) -> None:
    """Or a node could have its sandboxes' commands and streams sent to another."""
    for field in ("control_address", "data_address"):
        try:
            worker, _ = split_worker_address(getattr(report, field))
        except ValueError as error:
            raise fields.invalid(field, str(error)) from None
        if worker.worker_id != report.worker_id:
            raise fields.invalid(field, "is another worker's")


class RouteApi(Api, controller_pb2_grpc.RouteServiceServicer):
    async def RouteSandbox(
        self, request: pb.RouteSandboxRequest, context: Context
    ) -> pb.RouteSandboxResponse:
        project = Principal(project_id=request.project_id)

        if request.wake:
            worker = await readiness.until_ready(self._store, project, request.sandbox_id)
        else:
            found = await locate.locate(self._store, self._peers, project, request.sandbox_id)
            if found.worker is None:
                raise state_machine.wrong_state(found.sandbox, found.sandbox.state, "use it")
            worker = found.worker
        return pb.RouteSandboxResponse(data_address=worker.data_address)


class StackApi(Api, controller_pb2_grpc.StackServiceServicer):
    async def Park(self, request: pb.ParkRequest, context: Context) -> pb.ParkResponse:
        self._store.parked = True
        response = pb.ParkResponse()
        for operation_id in await self._store.write(shutdown.park, allow_on_full_disk=True):
            suspend, sandbox = await self._ended(operation_id)
            if sandbox is not None and sandbox.state is State.SUSPENDED:
                response.suspended += 1
            elif sandbox is not None and sandbox.has_vm and suspend.error:
                why = views.stored_error(suspend.error).message
                response.failures.append(f"{sandbox.id}: {why}")
        response.forecast.CopyFrom(await self._store.read(shutdown.forecast))
        return response

    async def _ended(self, operation_id: str) -> tuple[Operation, Sandbox | None]:
        def read(tx: Transaction) -> tuple[Operation, Sandbox | None]:
            operation = tx.sql.get_one(Operation, operation_id)
            return operation, tx.sandbox(operation.sandbox_id or "")

        with self._store.signals.listen(operation_id) as changes:
            while (found := await self._store.read(read))[0].end_time is None:
                await changes.wait(limits.BACKSTOP_SECONDS)
        return found

    async def Unpark(self, request: pb.UnparkRequest, context: Context) -> pb.UnparkResponse:
        self._store.parked = False
        return await self._store.write(shutdown.unpark, allow_on_full_disk=True)

    async def WaitForWakes(
        self, request: pb.WaitForWakesRequest, context: Context
    ) -> pb.WaitForWakesResponse:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.timeout.ToTimedelta().total_seconds()):
                for operation_id in request.operation_ids:
                    await self._ended(operation_id)
        return await self._store.read(lambda tx: shutdown.outcome(tx, request.operation_ids))
