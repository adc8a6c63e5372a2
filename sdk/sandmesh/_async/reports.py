"""The client's calls on sandboxes' reports, and on totals of their usage."""

import builtins
from collections.abc import Mapping

from google.protobuf.empty_pb2 import Empty

from sandmesh import _requests
from sandmesh._async.catalog import ResourceClient
from sandmesh._convert import to_message
from sandmesh._requests import LabelFilter, Seconds
from sandmesh.records import SandboxReport, UsageTotal
from sandmesh.v1 import reports_pb2 as pb


class AsyncReports(ResourceClient):
    """`client.reports`: what sandboxes ran, reached and used, also after they are deleted."""

    async def get(self, sandbox_id: str) -> SandboxReport:
        """Returns the report of a sandbox in any state, by id or alias, without waking it."""
        request = to_message(pb.GetSandboxReportRequest, sandbox_id=sandbox_id)
        return await self._connection.fetch(request, pb.SandboxReport, SandboxReport)

    async def list(
        self, *, labels: LabelFilter | None = None, deleted_only: bool = False
    ) -> builtins.list[SandboxReport]:
        """Returns the reports that have all of `labels`, where `None` matches any value.

        Their `commands` and `network` are left empty; `get` has those.
        """
        label = _requests.label_filter(labels)
        request = to_message(pb.ListSandboxReportsRequest, label=label, deleted_only=deleted_only)
        reply = pb.ListSandboxReportsResponse
        return await self._connection.fetch_all(request, reply, SandboxReport)

    async def delete(self, sandbox_id: str) -> None:
        """Deletes the report of a deleted sandbox. Its usage leaves the totals."""
        request = to_message(pb.DeleteSandboxReportRequest, sandbox_id=sandbox_id)
        await self._connection.call(request, Empty)

    async def purge(
        self, *, labels: Mapping[str, str] | None = None, older_than: Seconds | None = None
    ) -> int:
        """Deletes the reports of deleted sandboxes, and returns how many.

        Give `labels`, which each must have, `older_than`, the time since the delete, or both.
        """
        purged = 0
        while True:
            kind = pb.PurgeSandboxReportsRequest
            request = to_message(kind, labels=labels, older_than=older_than)
            reply = await self._connection.call(request, pb.PurgeSandboxReportsResponse)
            purged += reply.purged
            if not reply.more:
                return purged

    async def total(self, *, labels: LabelFilter | None = None) -> UsageTotal:
        """Totals the usage of the project's live and deleted sandboxes that have `labels`."""
        return (await self.totals_by_label("", labels=labels))[0]

    async def totals_by_label(
        self, key: str, *, labels: LabelFilter | None = None
    ) -> builtins.list[UsageTotal]:
        """Like `total`, with one total for each value of the label `key`."""
        label = _requests.label_filter(labels)
        request = to_message(pb.ListUsageTotalsRequest, label=label, group_by=key)
        return await self._connection.fetch_all(request, pb.ListUsageTotalsResponse, UsageTotal)

    async def totals_by_project(self) -> builtins.list[UsageTotal]:
        """Returns one total for each project that has a report. For operators."""
        request = pb.ListProjectUsageTotalsRequest()
        return await self._connection.fetch_all(request, pb.ListUsageTotalsResponse, UsageTotal)
