"""One cell, or one command in a shell."""

from collections.abc import Callable
from typing import Protocol

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.relay import Relay, Route
from sandmesh_guest.v1 import agent_pb2 as wire


class Runner(Protocol):
    """What runs a call, or has it queued."""

    def stop(self, call: "Call") -> None: ...

    def on_deadline(self, call: "Call") -> None: ...

    def send_signal(self, call: "Call", number: int) -> None: ...


class Call(Relay):
    """A call, which the worker sees as a process."""

    def __init__(
        self,
        start: wire.Start,
        started: wire.Started,
        route: Route,
        runner: Runner,
        on_end: Callable[[Relay], None],
    ) -> None:
        super().__init__(started, route)
        self.start = start
        # Its outcome, once it is being stopped by a kill or its timeout.
        self.verdict: wire.Ended | None = None
        # When it was first interrupted, in running time.
        self.interrupt_time: float | None = None
        # Input that is to follow an interrupt, one piece at each deadline.
        self.follow_ups: list[bytes] = []
        self._runner = runner
        self._on_end = on_end
        self._signals = RecentKeys(limits.REMEMBERED_KEYS)

    @property
    def gone(self) -> bool:
        return self.ended is not None

    def expire_after(self, seconds: float) -> None:
        """Sets the deadline, or with zero clears it."""
        self.deadline = self._loop.now() + seconds if seconds else None

    def kill(self) -> None:
        if not self.gone and self.verdict is None:
            self.verdict = wire.Ended(signal=9)
            self._runner.stop(self)

    def signal(self, request: wire.Signal) -> None:
        if not self.gone and request.key not in self._signals:
            self._signals.add(request.key)
            self._runner.send_signal(self, request.number)

    def expire(self) -> None:
        self._runner.on_deadline(self)

    def end(self, ended: wire.Ended) -> None:
        super().end(ended)
        self._on_end(self)
