"""Finds, lists and totals the reports that a caller may see, in their form in the API."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import sqlalchemy as sa

from sandmesh.policy import explain_denial
from sandmesh.v1 import reports_pb2 as pb
from sandmesh.v1.processes_pb2 import Outcome
from sandmesh.v1.sandboxes_pb2 import State as StateView
from sandmesh_common import stays
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import from_dns_label
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_common.paging import Page
from sandmesh_controller import limits
from sandmesh_controller.db import label_index, report_retention
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.report_models import SandboxReport
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.sandbox_reports import fetching, joining, storing

Filters = Sequence[Mapping[str, str | None]]

UNANSWERED = "its worker has not answered, so what it last did there is missing"
_OWN_REPORT = SandboxReport.sandbox_id == Sandbox.id


def find(tx: Transaction, caller: Principal, name: str) -> tuple[SandboxReport, Sandbox | None]:
    """Loads a report by id or alias, with its sandbox unless that is deleted.

    The report is detached, so that changes to it are not stored.
    """
    try:
        sandbox = access.find_sandbox(tx, caller, name)
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            raise
    else:
        return _of_live(tx, storing.load(tx, sandbox), sandbox), sandbox
    name = from_dns_label(name)
    column = SandboxReport.sandbox_id if name.startswith("sbx_") else SandboxReport.alias
    query = sa.select(SandboxReport).where(column == name, *deleted_of(tx, caller, ()))
    report = tx.sql.scalar(query.order_by(SandboxReport.delete_time.desc()).limit(1))
    if report is None:
        raise access.not_found("report of a sandbox", name, "sandbox_id")
    tx.sql.expunge(report)
    return report, None


def _of_live(tx: Transaction, report: SandboxReport | None, sandbox: Sandbox) -> SandboxReport:
    report = report or SandboxReport(sandbox_id=sandbox.id, project_id=sandbox.project_id)
    if report in tx.sql:
        tx.sql.expunge(report)
    storing.describe(report, sandbox)
    return report


def deleted_of(
    tx: Transaction, caller: Principal, filters: Filters
) -> list[sa.ColumnElement[bool]]:
    """The SQL for "a deleted sandbox's report that the caller sees, and that has these labels"."""
    return [
        SandboxReport.project_id == caller.project_id,
        SandboxReport.delete_time > report_retention.kept_since(tx),
        access.has_labels(SandboxReport.labels, caller.sandbox_labels, *filters),
    ]


def live_of(caller: Principal, filters: Filters) -> list[sa.ColumnElement[bool]]:
    """The SQL for "a live sandbox that the caller sees, and that has these labels"."""
    return [
        Sandbox.project_id == caller.project_id,
        Sandbox.state != State.DELETED,
        label_index.matching(caller.project_id, caller.sandbox_labels, *filters),
    ]


def view(
    tx: Transaction, report: SandboxReport, sandbox: Sandbox | None, content: Stay | None = None
) -> pb.SandboxReport:
    """Without `content`, it is an item of a list."""
    shown = pb.SandboxReport(
        sandbox_id=report.sandbox_id,
        alias=report.alias or "",
        labels=report.labels,
        template=report.template,
        state=StateView.Value(f"STATE_{(sandbox.state if sandbox else State.DELETED).name}"),
        create_time=views.timestamp(report.create_time),
        usage=joining.usage_of(report),
        gaps=[*report.gaps, *[UNANSWERED] * bool(report.awaited_worker_id)],
    )
    if report.delete_time is not None:
        retention = tx.settings.report_retention_days * limits.DAY
        shown.delete_time.CopyFrom(views.timestamp(report.delete_time))
        shown.expire_time.CopyFrom(views.timestamp(report.delete_time + retention))
    if content is not None:
        shown.commands.extend(content.commands)
        shown.commands_dropped = max(0, report.commands - len(content.commands))
        shown.network.extend(content.network)
        shown.network_dropped = max(0, report.network_entries - len(content.network))
    for entry in shown.network:
        explain_denial(entry)
    for command in shown.commands if sandbox is None else ():
        if not command.HasField("outcome"):
            lost = Outcome(kind=Outcome.KIND_LOST, message=stays.DELETED)
            command.outcome.CopyFrom(lost)
            command.outcome.end_time.CopyFrom(shown.delete_time)
    return shown


def read_page(
    tx: Transaction, caller: Principal, filters: Filters, page: Page, *, deleted_only: bool
) -> pb.ListSandboxReportsResponse:
    """Reads a page of each of the live and the deleted sandboxes, and keeps the first of both."""
    deleted = sa.select(SandboxReport).where(
        page.follows(SandboxReport.sandbox_id), *deleted_of(tx, caller, filters)
    )
    rows = tx.sql.scalars(deleted.order_by(page.order(SandboxReport.sandbox_id)).limit(page.fetch))
    found = {report.sandbox_id: view(tx, report, None) for report in rows}
    if not deleted_only:
        live_worker = cache(partial(fetching.live_worker, tx))
        live = sa.select(SandboxReport, Sandbox).select_from(Sandbox)
        live = live.outerjoin(SandboxReport, _OWN_REPORT)
        live = live.where(page.follows(Sandbox.id), *live_of(caller, filters))
        live = live.order_by(page.order(Sandbox.id)).limit(page.fetch)
        for report, sandbox in tx.sql.execute(live).all():
            shown = _of_live(tx, report, sandbox)
            if sandbox.has_run and not sandbox.report_is_stored:
                if (worker := live_worker(sandbox.worker_id)) is None:
                    shown.awaited_worker_id = sandbox.worker_id
                elif worker.protocol < fetching.RECORDS_STAYS:
                    joining.join_gaps(shown, Stay(gaps=[stays.EARLIER_RELEASE]))
            found[sandbox.id] = view(tx, shown, sandbox)
    listed, size = pb.ListSandboxReportsResponse(), 0
    for _, item in sorted(found.items(), reverse=page.descending):
        size += item.ByteSize()
        if len(listed.reports) == page.size or size > limits.MAX_PAGE_BYTES:
            listed.next_page_token = page.token_after(listed.reports[-1].sandbox_id)
            break
        listed.reports.append(item)
    return listed


def totals_by_label(
    tx: Transaction, caller: Principal, filters: Filters, key: str, page: Page
) -> pb.ListUsageTotalsResponse:
    """Totals by the values of the label `key`, or without one, all together."""
    live, deleted = (
        sa.func.coalesce(labels[key].as_string(), "") if key else sa.literal("", sa.String)
        for labels in (Sandbox.labels, SandboxReport.labels)
    )
    arms = (live, live_of(caller, filters)), (deleted, deleted_of(tx, caller, filters))
    listed = _totals(tx, *arms, page)
    if not (key or listed.totals):
        listed.totals.add(usage=pb.CumulativeUsage())
    return listed


def totals_by_project(tx: Transaction, page: Page) -> pb.ListUsageTotalsResponse:
    kept = SandboxReport.delete_time > report_retention.kept_since(tx)
    live = (Sandbox.project_id, [Sandbox.state != State.DELETED])
    return _totals(tx, live, (SandboxReport.project_id, [kept]), page)


def _totals(
    tx: Transaction,
    live: tuple[Any, list[sa.ColumnElement[bool]]],
    deleted: tuple[Any, list[sa.ColumnElement[bool]]],
    page: Page,
) -> pb.ListUsageTotalsResponse:
    """Has the database add up. `live` and `deleted` are each a group's name and the conditions."""
    amounts = [getattr(SandboxReport, name) for name in (*joining.SUMMED, "peak_memory_bytes")]
    rows = sa.union_all(
        sa.select(live[0].label("name"), *amounts)
        .select_from(Sandbox)
        .outerjoin(SandboxReport, _OWN_REPORT)
        .where(*live[1]),
        sa.select(deleted[0].label("name"), *amounts).where(*deleted[1]),
    ).subquery()
    sums = [sa.cast(sa.func.sum(rows.c[name]), rows.c[name].type) for name in joining.SUMMED]
    query = sa.select(rows.c.name, sa.func.count(), sa.func.max(rows.c.peak_memory_bytes), *sums)
    if page.after:
        query = query.where(rows.c.name > page.after[1:])
    found = tx.rows(query.group_by(rows.c.name).order_by(rows.c.name).limit(page.fetch))
    # With a prefix, since the empty name is a group too.
    groups, token = page.cut(found, key=lambda row: f"={row.name}")
    listed = pb.ListUsageTotalsResponse(next_page_token=token)
    for name, count, peak, *summed in groups:
        usage = dict(zip(joining.SUMMED, summed, strict=True), peak_memory_bytes=peak)
        listed.totals.add(group=name, sandboxes=count, usage=pb.CumulativeUsage(**usage))
    return listed
