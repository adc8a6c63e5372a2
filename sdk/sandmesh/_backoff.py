"""Exponential backoff with jitter, for the retry loops of the SDK and of every service."""

import random
import time
from collections.abc import Iterator

# A delay is up to this share longer, so that callers who failed together do not return together.
JITTER = 0.25
# More would overflow a float, and no cap is this far above its first delay.
_MAX_DOUBLINGS = 64


class Backoff:
    """The delays of one retry loop: `first` seconds, and then doubling up to `longest`.

    It does not sleep, so that tasks, threads and timers can all use it. Iterating never ends.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self.reset()

    def reset(self) -> None:
        """Starts again from the first delay, after a success."""
        self._failures = 0
        self._failing_since: float | None = None

    def delay(self, earlier_failures: int, *, at_least: float | None = None) -> float:
        """The delay for a caller that counts failures itself. `at_least` is a server's wish."""
        doubled = self._first * 2.0 ** min(earlier_failures, _MAX_DOUBLINGS)
        return max(at_least or 0, min(doubled, self._longest)) * random.uniform(1, 1 + JITTER)

    def next_delay(self, *, at_least: float | None = None) -> float:
        """Counts a failure, and returns the seconds until the next attempt."""
        self._failures += 1
        return self.delay(self._failures - 1, at_least=at_least)

    def next_delay_within(self, window: float, *, at_least: float | None = None) -> float | None:
        """Like `next_delay`, but `None` if it would end over `window` after the first failure."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        delay = self.next_delay(at_least=at_least)
        return delay if now + delay <= self._failing_since + window else None

    def __iter__(self) -> Iterator[float]:
        while True:
            yield self.next_delay()
