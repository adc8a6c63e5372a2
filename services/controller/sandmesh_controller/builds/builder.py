"""Sees every open build through to its end, whichever service is restarted meanwhile."""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import NoReturn

import sqlalchemy as sa
import structlog

from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest, SendInputRequest
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller.builds import lifecycle, uploads
from sandmesh_controller.builds.upload_storage import shelf_of
from sandmesh_controller.clients import Peers, answer_of, backoff, load_worker
from sandmesh_controller.db.models import Worker
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.template_models import Build, Upload
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import COMMAND_SECONDS, LEASE_SECONDS
from sandmesh_controller.templates import catalog, limits
from sandmesh_controller.workers.uptime import Wakefulness

log = structlog.get_logger()

_OPEN = (
    sa.select(Build.id, Build.replica, Build.deadline_time, Worker.lease_expire_time)
    .join(Worker, Worker.id == Build.worker_id)
    .where(Build.end_time.is_(None))
)


class Builder:
    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self._shelf = shelf_of(store.settings)
        self._drivers: dict[str, asyncio.Task[None]] = {}
        self._awake = Wakefulness(store)
        self._sweep_time = -math.inf

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            with self._store.signals.listen(Build.__tablename__) as changes:
                while True:
                    try:
                        await self._look(tasks)
                    except Exception as error:
                        log.warning("builds will be looked at again", why=repr(error))
                    await changes.wait(limits.LOOK_SECONDS)

    async def _look(self, tasks: asyncio.TaskGroup) -> None:
        now, awake_since = self._store.clock(), self._awake.since()
        me = self._store.database.replica
        rows = await self._store.read(lambda tx: tx.sql.execute(_OPEN).all())
        for build_id in self._drivers.keys() - {row.id for row in rows if row.replica == me}:
            self._drivers.pop(build_id).cancel()
        for build_id, replica, deadline_time, lease_expire_time in rows:
            silent_since = max(lease_expire_time, awake_since + LEASE_SECONDS)
            if now >= deadline_time:
                message = "the build did not finish in time; give it a longer timeout"
                await self._end(build_id, ServiceError(Reason.DEADLINE_EXCEEDED, message))
            elif now > silent_since + self._store.settings.worker_grace_seconds:
                message = "the build's worker stopped reporting"
                await self._end(build_id, ServiceError(Reason.WORKER_LOST, message))
            elif build_id not in self._drivers and await self._claim(build_id, replica):
                self._drivers[build_id] = tasks.create_task(self._drive(build_id))
        if abs(now - self._sweep_time) >= limits.SWEEP_SECONDS:
            self._sweep_time = now
            await self._store.write(_sweep, durable=False, allow_on_full_disk=True)
        await self._shelf.remove_orphans(self._store)

    async def _claim(self, build_id: str, holder: int | None) -> bool:
        """Whether this replica is the one to talk to the build's worker."""
        database = self._store.database

        def is_taken(tx: Transaction) -> bool:
            return holder is not None and database.is_present(tx.sql.connection(), holder)

        def claim(tx: Transaction) -> bool:
            build = tx.sql.get_one(Build, build_id)
            if build.replica == holder:
                build.replica = database.replica
            return build.replica == database.replica

        if holder == database.replica:
            return True
        return not await self._store.read(is_taken) and await self._store.write(
            claim, allow_on_full_disk=True
        )

    async def _drive(self, build_id: str) -> None:
        for delay in backoff():
            try:
                if (result := await self._ask(build_id)) is not None:
                    await self._end(build_id, result)
                    return
            except Exception as error:
                log.warning("a build will be asked for again", build=build_id, why=repr(error))
            await asyncio.sleep(delay)

    async def _ask(self, build_id: str) -> Template | ServiceError | None:
        """`None` while the outcome is unknown."""

        def read(tx: Transaction) -> tuple[Build, ReportRequest]:
            build = tx.sql.get_one(Build, build_id)
            return build, load_worker(tx, build.worker_id)[0]

        build, report = await self._store.read(read)
        if build.end_time is not None:
            return None
        order = RunBuildRequest.FromString(self._store.vault.open(build.sealed_order, build_id))
        worker = self._peers.builder(report)
        try:
            answer = await answer_of(worker.RunBuild(order, timeout=COMMAND_SECONDS))
            if answer.HasField("needs_input"):
                size = await self._store.read(lambda tx: self._input_size(tx, build))
                if size is None:
                    message = "the build's upload is gone; build it again"
                    return ServiceError(Reason.NOT_FOUND, message)
                await answer_of(worker.SendInput(self._pieces(build, size)))
                return None
        except ServiceError as error:
            return None if error.reason is Reason.UNAVAILABLE else error
        failed = answer.HasField("failure")
        return ServiceError.from_status(answer.failure) if failed else answer.template

    async def _end(self, build_id: str, result: Template | ServiceError) -> None:
        await self._store.write(
            lambda tx: lifecycle.end(tx, build_id, result), allow_on_full_disk=True
        )

    def _input_size(self, tx: Transaction, build: Build) -> int | None:
        upload = tx.sql.get(Upload, build.upload_id)
        size = self._shelf.received(tx, build.upload_id)
        return size if upload is not None and upload.size_bytes == size else None

    async def _pieces(self, build: Build, size: int) -> AsyncIterator[SendInputRequest]:
        async for data in self._shelf.read(self._store, build.upload_id):
            yield SendInputRequest(build_id=build.id, size_bytes=size, data=data)


def _sweep(tx: Transaction) -> None:
    uploads.forget_stale(tx)
    lifecycle.forget_old(tx)
    catalog.forget_unnamed(tx)
