"""Runs each tool call as a task of the server's, so that it outlives the request that began it.

A client gives up after a time, by default 60 seconds with the TypeScript SDK whatever progress it
hears, and then sends a cancellation. So a request is answered before that, with a handle if the
call still runs. A cancellation ends only the waiting: its reason is free text, and nothing in it
reliably tells a timeout from a user's wish.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from sandmesh.errors import CapacityError, NotFoundError
from sandmesh.mcp import limits, text
from sandmesh.mcp.images import Image

Answer = dict[str, Any]
# Takes a number that rises, and a line for a person.
ReportProgress = Callable[[float, str], Awaitable[None]]


@dataclass(frozen=True)
class Reply:
    """What a request is answered with."""

    answer: Answer
    images: Sequence[Image] = ()


def with_notes(answer: Answer, *notes: str) -> Answer:
    """Adds sentences for the model to an answer's `note`."""
    note = " ".join(filter(None, [answer.get("note"), *notes]))
    return answer | {"note": note} if note else answer


class Call:
    """One tool call, running or ended."""

    def __init__(self, call_id: str, description: Answer, work: "Work", *, stoppable: bool) -> None:
        self.id = call_id
        self.description = description
        # The work sets these three: what there is to show before its end, and with it.
        self.so_far: Callable[[], Answer] = dict
        self.latest_line = ""
        self.images: list[Image] = []
        self.answered = False
        self.task = asyncio.create_task(work(self))
        # An error that nobody asks for is no fault of the server's.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._stoppable = stoppable
        self._start_time = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    def log(self, data: bytes) -> None:
        """Keeps the last line of some output, for progress notifications."""
        if lines := text.last(data, limits.MAX_SUMMARY_CHARACTERS).strip().splitlines():
            self.latest_line = text.render(lines[-1])

    def stop(self) -> None:
        if self._stoppable and not self.task.cancelling():
            self.task.cancel()

    def reply(self) -> Reply:
        """Returns the answer, or what there is so far. Raises the error that the call ended in."""
        if not self.task.done():
            running = {"outcome": "running", "call_id": self.id, "seconds": round(self.seconds)}
            advice = "It is still running. Call wait_call for its answer"
            advice += ", or stop_call to end it." if self._stoppable else "; it cannot be stopped."
            return Reply(with_notes(self.so_far() | running, advice))
        self.answered = True
        if self.task.cancelled():
            return Reply(self.so_far() | {"outcome": "stopped"})
        return Reply(self.task.result(), self.images)


Work = Callable[[Call], Coroutine[Any, Any, Answer]]


class Calls:
    """Starts calls, and keeps those that run and the latest that have ended."""

    def __init__(self, answer_seconds: float) -> None:
        self._answer_seconds = answer_seconds
        self._calls: dict[str, Call] = {}
        self._numbers = itertools.count(1)
        self._given_up: set[str] = set()

    def start(self, description: Answer, work: Work, *, stoppable: bool) -> Call:
        ended = [call for call in self._calls.values() if call.task.done()]
        if len(self._calls) - len(ended) >= limits.MAX_RUNNING_CALLS:
            raise CapacityError(
                f"{limits.MAX_RUNNING_CALLS} calls are running; see list_calls, and stop some"
            )
        # Answered ones are kept too, since an answer can cross the client's timeout.
        answered = [call for call in ended if call.answered][: -limits.KEPT_CALLS]
        unheard = [call for call in ended if not call.answered][: -limits.KEPT_UNANSWERED_CALLS]
        for old in answered + unheard:
            del self._calls[old.id]
            self._given_up.discard(old.id)
        call = Call(f"call_{next(self._numbers)}", description, work, stoppable=stoppable)
        self._calls[call.id] = call
        return call

    def get(self, call_id: str) -> Call:
        if call_id not in self._calls:
            raise NotFoundError("there is no such call, or it ended long ago; see list_calls")
        return self._calls[call_id]

    def unanswered(self) -> list[Call]:
        """The calls that run, and those whose end no request has been told of."""
        return [call for call in self._calls.values() if not call.answered]

    def take_given_up(self) -> list[Call]:
        """The unanswered calls whose request was cancelled since this was last asked."""
        ids, self._given_up = self._given_up, set()
        return [call for call in self.unanswered() if call.id in ids]

    async def wait(self, call: Call, report: ReportProgress) -> Reply:
        """Waits for as long as a client can be expected to, and reports progress meanwhile."""
        deadline = time.monotonic() + self._answer_seconds
        interval = min(limits.PROGRESS_SECONDS, self._answer_seconds / 4)
        try:
            while not call.task.done() and (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([call.task], timeout=min(left, interval))
                if not call.task.done():
                    await report(call.seconds, call.latest_line or "Still running")
        except asyncio.CancelledError:
            self._given_up.add(call.id)
            raise
        return call.reply()

    def cancel_all(self) -> None:
        for call in self._calls.values():
            call.task.cancel()

    async def wait_for_all(self) -> None:
        if self._calls:
            await asyncio.wait([call.task for call in self._calls.values()])
