"""Waiting for a condition, so that no check depends on how fast the machine is."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from sandmesh_checks.harness.failure import Failure

T = TypeVar("T")

# Only a failing check waits this long, so it can allow for a very loaded machine.
DEFAULT_TIMEOUT_SECONDS = 60.0
POLL_SECONDS = 0.05


def wait_until(
    condition: Callable[[], T | None],
    what: str = "",
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    interval: float = POLL_SECONDS,
) -> T:
    """Returns the first true value of `condition`, or fails, naming `what`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise _gave_up(condition, what, timeout, value)
        time.sleep(interval)
    # A coroutine is always true, so the wait would prove nothing.
    assert not inspect.isawaitable(value), "use async_wait_until for an async condition"
    return value


async def async_wait_until(
    condition: Callable[[], Awaitable[T | None] | T | None],
    what: str = "",
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    interval: float = POLL_SECONDS,
) -> T:
    """`wait_until` that lets the event loop run. `condition` may be plain or async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return cast(T, value)
        if time.monotonic() > deadline:
            raise _gave_up(condition, what, timeout, value)
        await asyncio.sleep(interval)


def _gave_up(condition: object, what: str, timeout: float, last: object) -> Failure:
    what = what or getattr(condition, "__qualname__", repr(condition))
    return Failure(f"waited {timeout:g} s for {what}; the last value was {last!r}")
