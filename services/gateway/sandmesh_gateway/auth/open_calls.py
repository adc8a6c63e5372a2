"""Tracks the calls in progress, so that a revocation can end them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Set

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.auth.callers import Caller


class OpenCall:
    """A call in progress, which another task can end with an error."""

    def __init__(self, depends_on: frozenset[str] = frozenset()) -> None:
        self.depends_on = depends_on
        # Cancels the backend call, for when this one is stuck writing to a stalled client.
        self.release: Callable[[], object] = lambda: None
        self._error: ServiceError | None = None
        self._interrupt: asyncio.Timeout | None = None

    def end(self, error: ServiceError) -> None:
        if self._error is None:
            self._error = error
            if self._interrupt:
                self._interrupt.reschedule(0)
            else:
                self.release()

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Interrupts its body, and raises, when the call is ended."""
        if self._error is None:
            try:
                async with asyncio.timeout(None) as self._interrupt:
                    yield
            except TimeoutError:
                if self._error is None:
                    raise
            finally:
                self._interrupt = None
        if self._error is not None:
            raise self._error


class OpenCalls:
    """The registry of calls in progress, with a limit for each credential."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: set[OpenCall] = set()
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def track(self, caller: Caller) -> Iterator[OpenCall]:
        """Registers a call for the length of the block, or refuses it at the limit."""
        credential = caller.identity.credential_id
        if self._counts[credential] >= self._limit:
            raise ServiceError(
                Reason.RATE_LIMITED, f"this credential has {self._limit} calls open; end some first"
            )
        call = OpenCall(caller.depends_on)
        self._calls.add(call)
        self._counts[credential] += 1
        try:
            yield call
        finally:
            self._calls.remove(call)
            self._counts[credential] -= 1
            if not self._counts[credential]:
                del self._counts[credential]

    def end_dependents(self, targets: Set[str], error: Callable[[], ServiceError]) -> None:
        """Ends each call that depends on one of these signing keys, credentials or sessions."""
        for call in self._calls:
            if any(target in targets for target in call.depends_on):
                call.end(error())

    def end_all(self, error: Callable[[], ServiceError]) -> None:
        for call in self._calls:
            call.end(error())
