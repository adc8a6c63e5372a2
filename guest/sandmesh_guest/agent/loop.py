"""A small event loop. Under emulation, asyncio's layers would be most of a command's cost."""

import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable

from sandmesh_guest.agent.linux import open_signal_queue, open_timer

_TICK_SECONDS = 0.1
# A longer iteration means that the VM was paused, so the excess is not running time.
_LONGEST_ITERATION_SECONDS = 1.0


class Loop:
    """Runs callbacks when epoll says that their descriptors are ready."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._looked_at = time.monotonic()
        self._running_seconds = 0.0

    def now(self) -> float:
        """Seconds of running time, which neither a pause nor a change of date moves.

        It is accurate only while the loop ticks.
        """
        earlier, self._looked_at = self._looked_at, time.monotonic()
        self._running_seconds += min(self._looked_at - earlier, _LONGEST_ITERATION_SECONDS)
        return self._running_seconds

    def watch(self, descriptor: int, events: int, callback: Callable[[], object]) -> None:
        """Calls `callback` on `events`. It may also run when there is nothing to do."""
        if descriptor in self._callbacks:
            self._poller.modify(descriptor, events)
        else:
            self._poller.register(descriptor, events)
        self._callbacks[descriptor] = callback

    def ignore(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def close(self, descriptor: int) -> None:
        self.ignore(descriptor)
        os.close(descriptor)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[], None]) -> None:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        self._drain_and_call(reading, callback)

    def on_child_exit(self, callback: Callable[[], None]) -> None:
        """Calls `callback` after `SIGCHLD`. Each command ends so, and a handler costs more."""
        self._drain_and_call(open_signal_queue(signal.SIGCHLD), callback)

    def every(self, seconds: int, callback: Callable[[], None]) -> None:
        self._drain_and_call(open_timer(seconds), callback)

    def _drain_and_call(self, descriptor: int, callback: Callable[[], None]) -> None:
        def on_ready() -> None:
            os.read(descriptor, 4096)
            callback()

        self.watch(descriptor, select.EPOLLIN, on_ready)

    def run_once(self, ticking: bool) -> None:
        """Waits for events and runs their callbacks. If `ticking`, it waits one tick at most."""
        events = self._poller.poll(_TICK_SECONDS if ticking else -1, 64)
        # One callback may close a descriptor, and the next reuse its number.
        for descriptor, callback in [(each, self._callbacks[each]) for each, _ in events]:
            if self._callbacks.get(descriptor) == callback:
                guarded(callback)


def guarded(work: Callable[[], object]) -> None:
    """Logs an error to the console and carries on: one command's error must not end the VM."""
    try:
        work()
    except Exception:
        traceback.print_exc(file=sys.stderr)
