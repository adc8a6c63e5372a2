"""The servicers' base class, and their shared helpers for paging and for workers' answers."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.message import Message
from sqlalchemy.orm import InstrumentedAttribute

from sandmesh.v1.processes_pb2 import GetProcessRequest, Process
from sandmesh.v1.sessions_pb2 import Session
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.paging import Page
from sandmesh_controller import limits
from sandmesh_controller.api import waiting
from sandmesh_controller.api.idempotency import begin_operation
from sandmesh_controller.clients import Clients, with_retries
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import attachments
from sandmesh_controller.workers import locate, orders

if TYPE_CHECKING:
    from sandmesh_common.internal.v1.worker_pb2_grpc import MachineServiceAsyncStub as Machines

Row = TypeVar("Row")
M = TypeVar("M", bound=Message)


class Api:
    """Gives a servicer the database and the clients of other services."""

    def __init__(self, db: TransactionRunner, clients: Clients) -> None:
        self._db = db
        self._clients = clients

    async def _locate(self, caller: Principal, name: str) -> "tuple[Sandbox, Machines | None]":
        """Finds a sandbox, and its worker's stub if that is known to have had anything of it."""
        found = await locate.locate(self._db, self._clients, caller, name)
        worker = found.worker if found.sandbox.observed_generation else None
        return found.sandbox, self._clients.worker(worker) if worker else None

    async def _get_process(self, caller: Principal, name: str, process_id: str) -> Process:
        """Asks a sandbox's worker for one process, without waking the sandbox."""
        sandbox, worker = await self._locate(caller, name)
        if worker is not None and is_id(process_id, "prc"):
            request = GetProcessRequest(sandbox_id=sandbox.id, process_id=process_id)
            if process := await none_if_missing(with_retries(worker.GetProcess, request)):
                return process
        raise access.not_found("process", process_id, "process_id")

    async def _operate(
        self,
        caller: Principal,
        request: Any,
        work: Callable[[Transaction], Operation],
        *,
        allow_on_full_disk: bool = False,
    ) -> OperationView:
        """Opens an operation, once for each request id, and waits for the request's `wait`."""
        seconds = fields.seconds(request.wait, 0, limits.MAX_WAIT_SECONDS, "wait")
        # A repeat may wait for another time, and is still the same request.
        request.ClearField("wait")

        def begin(tx: Transaction) -> tuple[Operation, list[Attachment]]:
            operation = begin_operation(tx, caller, request, work)
            if operation.begun:
                orders.prepare_start(tx, operation.sandbox_id)
            return operation, waiting.early_sessions(tx, caller, operation) if seconds else []

        db, sends = self._db, self._db.signals.sends
        operation, early = await db.write(
            begin, allow_on_full_disk=allow_on_full_disk, lock_key=caller.project_id
        )
        if not seconds or operation.end_time is not None:
            return await waiting.show(db, self._clients, caller, operation)
        # The one signal is this write's own, so nothing else has changed the operation.
        is_current = db.signals.sends == sends + 1
        return await waiting.follow(
            db, self._clients, caller, operation, seconds, early, is_current=is_current
        )

    async def _issue(self, attachment: Attachment) -> Session:
        return await attachments.issue(self._clients, self._db.settings.data_plane_url, attachment)


async def none_if_missing(answer: Awaitable[M]) -> M | None:
    """Awaits a worker's answer, and gives `None` if the worker has nothing to show.

    That is so for a sandbox that failed before it ran.
    """
    try:
        return await answer
    except ServiceError as error:
        if error.reason not in (Reason.NOT_FOUND, Reason.WRONG_STATE):
            raise
        return None


def read_page(
    tx: Transaction,
    page: Page,
    table: type[Row],
    key: InstrumentedAttribute[str],
    conditions: Iterable[sa.ColumnElement[bool]],
    view: Callable[[Row], M],
) -> tuple[list[M], str]:
    """Reads one page in the order of `key`, and gives it with the next page's token."""
    query = sa.select(table).where(*conditions).limit(page.fetch)
    if page.after:
        query = query.where(page.follows(key))
    query = query.order_by(page.order(key))
    items: list[M] = []
    size, last_key = 0, ""
    for row in tx.sql.scalars(query).all():
        item = view(row)
        size += item.ByteSize()
        if len(items) == page.size or (items and size > limits.MAX_PAGE_BYTES):
            return items, page.token_after(last_key)
        items.append(item)
        last_key = getattr(row, key.key)
    return items, ""
