"""Has a shared store searched for what nothing refers to, such as the snapshots of a lost worker.

Any worker of the store can do it. Every step is safe beside any other sweep, suspend or build.
"""

import asyncio
import functools
import math
import time
from collections.abc import Collection

import sqlalchemy as sa
import structlog

from sandmesh_common.internal.v1 import worker_pb2 as pb
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_common.stored_names import name_of
from sandmesh_controller.clients import Peers, answer_of
from sandmesh_controller.db import known_ids, stored_snapshots
from sandmesh_controller.db.models import Sandbox, Snapshot
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.template_models import Build, BuiltTemplate
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.gc.unknown_ids import Unknowns
from sandmesh_controller.limits import COMMAND_SECONDS

log = structlog.get_logger()

# One statement, so that a digest that passes from one table to another is seen in one of them.
_OPEN_BUILDS_AND_DIGESTS = sa.union(
    sa.select(Build.id).where(Build.end_time.is_(None)),
    sa.select(BuiltTemplate.digest),
    sa.select(Sandbox.template_digest),
    sa.select(Snapshot.template_digest),
)


def unused_templates(
    tx: Transaction, templates: Collection[pb.StoredTemplate]
) -> list[pb.StoredTemplate]:
    """A later build of the same digest has a hold of its own, and so loses nothing by these."""
    wanted = set(tx.sql.scalars(_OPEN_BUILDS_AND_DIGESTS)) if templates else set()
    secret = stored_snapshots.secret(tx.vault)
    names = {name_of(secret, digest) for digest in wanted}
    return [each for each in templates if each.build_id not in wanted and each.name not in names]


def _sort(
    tx: Transaction, page: pb.ListStoreResponse
) -> tuple[list[str], list[pb.StoredTemplate], list[str]]:
    """The snapshots and the templates to remove, and the ids of what is unknown."""
    snapshot_ids, unknown = known_ids.sort(tx, stored_snapshots.unreferenced(tx, page.snapshot_ids))
    unused = unused_templates(tx, page.templates)
    ended, unknown_builds = map(set, known_ids.sort(tx, [each.build_id for each in unused]))
    templates = [each for each in unused if each.build_id in ended]
    return snapshot_ids, templates, [*unknown, *unknown_builds]


class Sweeper:
    def __init__(self, store: Store, peers: Peers, tasks: asyncio.TaskGroup) -> None:
        self._store = store
        self._peers = peers
        self._tasks = tasks
        self._unknowns = Unknowns()
        # By store.
        self._running: dict[str, asyncio.Task[None]] = {}
        self._ended: dict[str, float] = {}

    def offer(self, report: ReportRequest) -> None:
        """Uses a worker that has just reported, if its store is due."""
        rested = time.monotonic() - self._ended.get(report.store_id, -math.inf)
        due = rested >= self._store.settings.store_sweep_seconds
        if report.store_shared and due and report.store_id not in self._running:
            self._running[report.store_id] = self._tasks.create_task(self._try(report))

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _try(self, report: ReportRequest) -> None:
        try:
            await self._sweep(report)
        except Exception as error:
            log.warning("could not sweep a store", worker=report.worker_id, why=repr(error))
        finally:
            self._ended[report.store_id] = time.monotonic()
            del self._running[report.store_id]

    async def _sweep(self, report: ReportRequest) -> None:
        worker, token = self._peers.worker(report), ""
        unknown: set[str] = set()
        while True:
            request = pb.ListStoreRequest(page_token=token)
            page = await answer_of(worker.ListStore(request, timeout=COMMAND_SECONDS))
            # Rows are committed before a worker hears of them, so the page is read first.
            sort = functools.partial(_sort, page=page)
            snapshot_ids, templates, unknown_here = await self._store.read(sort)
            unknown.update(unknown_here)
            for snapshot_id in snapshot_ids:
                delete = pb.DeleteSnapshotRequest(snapshot_id=snapshot_id)
                await answer_of(worker.DeleteSnapshot(delete, timeout=COMMAND_SECONDS))
            for template in templates:
                release = pb.ReleaseTemplateRequest(template=template)
                await answer_of(worker.ReleaseTemplate(release, timeout=COMMAND_SECONDS))
            if not (token := page.next_page_token):
                break
        self._unknowns.note(report.store_id, unknown)
        await answer_of(worker.SweepStore(pb.SweepStoreRequest(), timeout=COMMAND_SECONDS))
