"""`SandboxReportService`: what a project's sandboxes ran, reached and used."""

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import reports_pb2 as pb
from sandmesh.v1.reports_pb2_grpc import SandboxReportServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.labels import LABEL_KEY, LABEL_KEY_RULE
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.db import project_limit, report_retention
from sandmesh_controller.db.report_models import SandboxReport
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import WorkerInfo
from sandmesh_controller.resources import access
from sandmesh_controller.sandbox_reports import fetching, joining, reading, storing

_MAX_AGE_SECONDS = 36500 * limits.DAY


class SandboxReportApi(Api, SandboxReportServiceServicer):
    """Serves `SandboxReportService`."""

    async def GetSandboxReport(
        self, request: pb.GetSandboxReportRequest, context: Context
    ) -> pb.SandboxReport:
        caller = access.caller_of(context)

        def locate(tx: Transaction) -> tuple[str, Sandbox | None, WorkerInfo | None]:
            report, sandbox = reading.find(tx, caller, request.sandbox_id)
            worker_id = sandbox.worker_id if sandbox and sandbox.generation else None
            return report.sandbox_id, sandbox, fetching.live_worker(tx, worker_id)

        sandbox_id, asked, worker = await self._db.read(locate)
        stay = await fetching.fetch(self._clients, worker, asked) if asked and worker else None

        def read(tx: Transaction) -> pb.SandboxReport:
            # Again, since it may have been suspended, moved or deleted meanwhile.
            report, sandbox = reading.find(tx, caller, sandbox_id)
            content = storing.load_content(tx, sandbox_id)
            if stay is not None:
                content = joining.join(report, content, stay)
            elif sandbox and sandbox.has_run and not sandbox.report_is_stored:
                report.awaited_worker_id = sandbox.worker_id
            return reading.view(tx, report, sandbox, content)

        return await self._db.read(read)

    async def ListSandboxReports(
        self, request: pb.ListSandboxReportsRequest, context: Context
    ) -> pb.ListSandboxReportsResponse:
        caller = access.caller_of(context)
        filters, deleted_only = fields.label_filters(request.label), request.deleted_only
        query = ("reports", caller.project_id, filters, deleted_only)
        page = Page.of(
            request.page_size, request.page_token, *query, descending=request.newest_first
        )
        if not (page.after or deleted_only):
            await fetching.refresh_usage(self._db, self._clients, *reading.live_of(caller, filters))
        return await self._db.read(
            lambda tx: reading.read_page(tx, caller, filters, page, deleted_only=deleted_only)
        )

    async def DeleteSandboxReport(
        self, request: pb.DeleteSandboxReportRequest, context: Context
    ) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            report, sandbox = reading.find(tx, caller, request.sandbox_id)
            if sandbox is not None:
                message = f"sandbox {sandbox.id} still exists; delete it first, and then its report"
                raise ServiceError(Reason.IN_USE, message, field="sandbox_id")
            report_retention.remove(tx, [report.sandbox_id])
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)

    async def PurgeSandboxReports(
        self, request: pb.PurgeSandboxReportsRequest, context: Context
    ) -> pb.PurgeSandboxReportsResponse:
        caller = access.caller_of(context)
        fields.check_labels(request.labels, "labels")
        age = fields.seconds(request.older_than, 0, _MAX_AGE_SECONDS, "older_than")
        if not (request.labels or request.HasField("older_than")):
            raise fields.invalid("labels", "or older_than is required; an age of 0 matches all")

        def work(tx: Transaction) -> pb.PurgeSandboxReportsResponse:
            conditions = reading.deleted_of(tx, caller, [request.labels])
            if age:
                conditions.append(SandboxReport.delete_time <= tx.now - age)
            if not (count := report_retention.remove_matching(tx, *conditions)):
                # It frees nothing, and its request id takes room.
                project_limit.admit(tx, caller.project_id)
            return pb.PurgeSandboxReportsResponse(purged=count, more=count == limits.PRUNE_BATCH)

        kind = pb.PurgeSandboxReportsResponse
        return await mutate(self._db, caller, request, kind, work, allow_on_full_disk=True)

    async def ListUsageTotals(
        self, request: pb.ListUsageTotalsRequest, context: Context
    ) -> pb.ListUsageTotalsResponse:
        caller = access.caller_of(context)
        filters, key = fields.label_filters(request.label), request.group_by
        if key and not LABEL_KEY.fullmatch(key):
            raise fields.invalid("group_by", f"must be a label's key; {LABEL_KEY_RULE}")
        query = ("usage", caller.project_id, filters, key)
        page = Page.of(request.page_size, request.page_token, *query)
        if not page.after:
            await fetching.refresh_usage(self._db, self._clients, *reading.live_of(caller, filters))
        return await self._db.read(
            lambda tx: reading.totals_by_label(tx, caller, filters, key, page)
        )

    async def ListProjectUsageTotals(
        self, request: pb.ListProjectUsageTotalsRequest, context: Context
    ) -> pb.ListUsageTotalsResponse:
        page = Page.of(request.page_size, request.page_token, "usage by project")
        if not page.after:
            await fetching.refresh_usage(self._db, self._clients)
        return await self._db.read(lambda tx: reading.totals_by_project(tx, page))
