"""What every service needs."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa
from google.protobuf.message import Message
from sqlalchemy.orm import InstrumentedAttribute

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page
from sandmesh_controller.clients import Peers
from sandmesh_controller.db.models import Sandbox
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import MAX_PAGE_BYTES
from sandmesh_controller.workers import locate

if TYPE_CHECKING:
    from sandmesh_common.internal.v1.worker_pb2_grpc import MachineServiceAsyncStub as Machines

Row = TypeVar("Row")
M = TypeVar("M", bound=Message)


class Api:
    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers

    async def _locate(self, caller: Principal, name: str) -> "tuple[Sandbox, Machines | None]":
        """A sandbox, and its worker if that is known to have had anything of it."""
        found = await locate.locate(self._store, self._peers, caller, name)
        worker = found.worker if found.sandbox.observed_generation else None
        return found.sandbox, self._peers.worker(worker) if worker else None


async def if_kept(answer: Awaitable[M]) -> M | None:
    """`None` where the worker has nothing to show, as for a sandbox that failed before it ran."""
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
    *,
    descending: bool = False,
) -> tuple[list[M], str]:
    """One page in the order of `key`, and the next page's token."""
    query = sa.select(table).where(*conditions).limit(page.fetch)
    if page.after:
        query = query.where(key < page.after if descending else key > page.after)
    query = query.order_by(key.desc() if descending else key)
    items: list[M] = []
    size, last_key = 0, ""
    for row in tx.sql.scalars(query).all():
        item = view(row)
        size += item.ByteSize()
        if len(items) == page.size or (items and size > MAX_PAGE_BYTES):
            return items, page.token_after(last_key)
        items.append(item)
        last_key = getattr(row, key.key)
    return items, ""
