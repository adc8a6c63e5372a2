"""Decides whether and when to retry a call, and when to renew a token."""

import random
import time
from dataclasses import dataclass, field

from sandmesh import _limits
from sandmesh.errors import SandmeshError, UnavailableError


def is_transient(error: SandmeshError) -> bool:
    """Whether to retry. A lack of capacity is not retried: waiting is the caller's choice."""
    return isinstance(error, UnavailableError) or error.reason == "RATE_LIMITED"


class Backoff:
    """Exponential backoff for one call. Its retry window starts at the first failure."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._delay = _limits.FIRST_BACKOFF_SECONDS

    def delay_after(self, error: SandmeshError, window: float) -> float | None:
        """Returns the seconds until the next attempt, or `None` if there is to be none."""
        if not is_transient(error):
            return None
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        # The jitter keeps clients that failed together from returning together.
        delay = max(error.retry_after or 0, self._delay) * random.uniform(1, 1.25)
        self._delay = min(self._delay * 2, _limits.MAX_BACKOFF_SECONDS)
        return delay if now + delay <= self._failing_since + window else None


@dataclass(frozen=True)
class Token:
    """A bearer token, and the time at which to renew it."""

    value: str = field(repr=False)
    renew_time: float

    @classmethod
    def expiring(cls, value: str, expire_time: float) -> "Token":
        """Makes a token that is due for renewal shortly before `expire_time`."""
        # With a clock that runs far ahead, every token would look stale on arrival.
        margin = _limits.TOKEN_MARGIN_SECONDS
        return cls(value, max(expire_time - margin, time.time() + margin))

    @property
    def is_fresh(self) -> bool:
        return time.time() < self.renew_time
