"""Schedules requests to an agent: a few of each kind are sent, and the rest queue in the worker.

An agent serves one byte stream in order, so whatever is sent delays all that follows. With little
in the stream, the worker's own requests, and a kill, are next however many callers wait.
"""

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.faults import GuestFault, printable
from sandmesh_worker.guest.limits import Lane


@dataclass(eq=False)
class Call:
    """A request that awaits its reply."""

    lane: Lane
    # Called for each sending, so that a request with the time in it is never stale.
    make_request: Callable[[], wire.Request]
    # In seconds of running time. A caller's starts again with each reply in its lane.
    timeout: float
    # Names a request that must be served even if it times out. The next of that name replaces it.
    deferrable_as: str = ""
    # Also runs if the caller has left since the request was sent.
    on_reply: Callable[[], None] = lambda: None
    id: int = 0
    since: float = 0.0
    # None after the timeout.
    reply: asyncio.Future[wire.Reply | ServiceError | None] = field(default_factory=asyncio.Future)


@dataclass
class _LaneState:
    """The calls of one lane."""

    # Those of `wanted` that this conversation has not sent.
    queued: dict[int, Call] = field(default_factory=dict)
    wanted: int = 0
    unread: int = 0
    last_reply_time: float = 0.0


class Calls:
    """The unanswered requests of one channel."""

    def __init__(self, send: Callable[[wire.Request], None]) -> None:
        self._send = send
        self._ids = itertools.count(1)
        self._wanted: dict[int, Call] = {}
        self._lanes = {lane: _LaneState() for lane in Lane}
        # What may still be in the byte stream, in its order, whether or not its caller has left.
        self._unread: dict[int, Call] = {}
        self._deferred: dict[str, Call] = {}
        self._probe_id = 0
        self._connected = False
        self._now = 0.0

    def require_capacity(self, lane: Lane) -> None:
        if lane is not Lane.WORKER and self._lanes[lane].wanted >= limits.MAX_PENDING_REQUESTS:
            raise ServiceError(Reason.RATE_LIMITED, "the sandbox has too many calls in progress")

    async def make(self, call: Call) -> wire.Reply:
        """Sends a request, again after each reset, until it is answered. Raises `TimeoutError`."""
        self.require_capacity(call.lane)
        if replaced := self._deferred.pop(call.deferrable_as, None):
            self._remove(replaced)
        call.id, call.since = next(self._ids), self._now
        lane = self._lanes[call.lane]
        self._wanted[call.id] = lane.queued[call.id] = call
        lane.wanted += 1
        try:
            self._fill_windows()
            reply = await call.reply
        finally:
            if self._deferred.get(call.deferrable_as) is not call:
                self._remove(call)
        if reply is None:
            raise TimeoutError
        if isinstance(reply, ServiceError):
            raise ServiceError(reply.reason, reply.message)
        return reply

    def accept(self, reply: wire.Reply) -> None:
        call = self._unread.get(reply.id) or self._wanted.get(reply.id)
        if call is None or call.id in self._lanes[call.lane].queued:
            return
        # The agent reads in order, so a reply shows that it has read all that was sent before.
        while call.id in self._unread:
            self._lanes[self._unread.pop(next(iter(self._unread))).lane].unread -= 1
        if call.lane is not Lane.WORKER:
            self._lanes[call.lane].last_reply_time = self._now
        self._remove(call)
        call.on_reply()
        if self._deferred.get(call.deferrable_as) is call:
            del self._deferred[call.deferrable_as]
            if reply.HasField("failure"):
                cause = printable(reply.failure.message)
                raise GuestFault(f"the guest did not become ready: {cause}")
        if not call.reply.done():
            call.reply.set_result(reply)
        self._fill_windows()

    def connect(self) -> None:
        """Begins a conversation, in which every request is sent anew, the worker's own first."""
        self.disconnect()
        self._connected = True
        self._fill_windows()

    def disconnect(self) -> None:
        self._connected = False
        self._unread.clear()
        for lane in self._lanes.values():
            lane.queued.clear()
            lane.unread = 0
        for call in self._wanted.values():
            self._lanes[call.lane].queued[call.id] = call

    def tick(self, seconds: float, *, heard: bool) -> None:
        """Counts running time, and ends the waits that are overdue.

        A request is deferred only if the guest was just `heard`: a silent one is to fail instead.
        """
        self._now += seconds
        for call in self._wanted.values():
            since = max(call.since, self._lanes[call.lane].last_reply_time)
            if self._now - since <= call.timeout or call.reply.done():
                continue
            if call.deferrable_as:
                if not heard:
                    continue
                self._deferred[call.deferrable_as] = call
            call.reply.set_result(None)

    def fail_all(self, error: ServiceError) -> None:
        for call in self._wanted.values():
            if not call.reply.done():
                call.reply.set_result(error)

    def _remove(self, call: Call) -> None:
        if self._wanted.pop(call.id, None):
            lane = self._lanes[call.lane]
            lane.wanted -= 1
            lane.queued.pop(call.id, None)

    def _fill_windows(self) -> None:
        for name, lane in self._lanes.items():
            while self._connected and lane.queued and lane.unread < limits.WINDOWS[name]:
                call = lane.queued.pop(next(iter(lane.queued)))
                # Its caller was cancelled, or timed out, and is about to remove it.
                if not call.reply.done() or call.deferrable_as:
                    self._transmit(call)
        # Input is answered only when its process reads. A ping's reply frees the window before.
        if (
            self._connected
            and self._lanes[Lane.INPUT].queued
            and self._probe_id not in self._unread
        ):
            self._probe_id = next(self._ids)
            self._transmit(Call(Lane.WORKER, ping, math.inf, id=self._probe_id))

    def _transmit(self, call: Call) -> None:
        self._unread[call.id] = call
        self._lanes[call.lane].unread += 1
        request = call.make_request()
        request.id = call.id
        self._send(request)


def ping() -> wire.Request:
    return wire.Request(ping=wire.Ping())
