"""`EventService`: streams a project's changes of sandbox state."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import sqlalchemy as sa
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import events_pb2 as pb
from sandmesh.v1.events_pb2_grpc import EventServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api
from sandmesh_controller.db.project_models import Project
from sandmesh_controller.db.sandbox_models import Event
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.sandboxes.transitions import events_signal

_LAST = sa.select(Project.event_sequence).where(Project.id == sa.bindparam("project_id"))
_FIRST = sa.select(sa.func.min(Event.sequence)).where(
    Event.project_id == sa.bindparam("project_id")
)


class EventApi(Api, EventServiceServicer):
    """Serves `EventService` from the table of events."""

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        caller = access.caller_of(context)
        filters = fields.label_filters(request.label)
        query = sa.select(Event).where(
            Event.project_id == caller.project_id,
            Event.sequence > sa.bindparam("after"),
            access.has_labels(Event.labels, caller.sandbox_labels, *filters),
        )
        if request.sandbox_id:
            sandbox_id = await self._db.read(
                lambda tx: access.sandbox_id_of(tx, caller, request.sandbox_id)
            )
            query = query.where(Event.sandbox_id == sandbox_id)
        query = query.order_by(Event.sequence).limit(limits.EVENT_BATCH)

        def read(tx: Transaction) -> tuple[Sequence[Event], int]:
            last = _check_kept(tx, caller.project_id, position)
            return tx.sql.scalars(query, {"after": position}).all(), last

        signal = events_signal(caller.project_id)
        if self._db.signals.count(signal) >= limits.MAX_WATCHES_PER_PROJECT:
            raise ServiceError(
                Reason.RATE_LIMITED,
                f"the project has {limits.MAX_WATCHES_PER_PROJECT} open watches; close one",
            )
        clock = asyncio.get_running_loop().time
        with self._db.signals.listen(signal) as changes:
            position = await self._db.read(lambda tx: _start(tx, caller.project_id, request))
            heartbeat_time = clock()
            while True:
                if clock() >= heartbeat_time:
                    heartbeat_time = clock() + limits.WATCH_HEARTBEAT_SECONDS
                    yield pb.WatchEventsResponse(heartbeat=Empty(), sequence=position)
                try:
                    events, last = await self._db.read(read)
                except ServiceError as error:
                    yield pb.WatchEventsResponse(error=error.to_status(), sequence=position)
                    return
                for event in events:
                    position = event.sequence
                    yield pb.WatchEventsResponse(event=views.event_view(event), sequence=position)
                if len(events) < limits.EVENT_BATCH:
                    position = last
                    await changes.wait(heartbeat_time - clock())


def _bounds(tx: Transaction, project_id: str) -> tuple[int, int]:
    """The earliest position from which nothing has been forgotten, and the latest."""
    last = tx.sql.scalar(_LAST, {"project_id": project_id}) or 0
    first = tx.sql.scalar(_FIRST, {"project_id": project_id})
    return (first - 1 if first else last), last


def _start(tx: Transaction, project_id: str, request: pb.WatchEventsRequest) -> int:
    earliest, last = _bounds(tx, project_id)
    if not request.HasField("after_sequence"):
        return last
    if request.after_sequence < 0:
        raise fields.invalid("after_sequence", "must not be negative")
    position = request.after_sequence or earliest
    _check_kept(tx, project_id, position)
    return position


def _check_kept(tx: Transaction, project_id: str, position: int) -> int:
    """Raises unless all events after `position` are still kept. Returns the latest position."""
    earliest, last = _bounds(tx, project_id)
    if not earliest <= position <= last:
        raise ServiceError(
            Reason.OUT_OF_RANGE,
            f"after_sequence must be from {earliest} to {last}, or 0 for all that is kept; "
            "events are kept for 24 hours, so list the sandboxes and watch again",
            field="after_sequence",
        )
    return last
