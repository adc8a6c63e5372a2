"""Decides whether to retry a call, and when to renew a token."""

import time
from dataclasses import dataclass, field

from sandmesh import _limits
from sandmesh.errors import SandmeshError, UnavailableError

# A build outlasts the time for retries, so the call that needs it waits by itself.
TEMPLATE_BUILDING = "TEMPLATE_BUILDING"


def is_transient(error: SandmeshError) -> bool:
    """Whether to retry. A lack of capacity is not retried: waiting is the caller's choice."""
    if error.reason == TEMPLATE_BUILDING:
        return False
    return isinstance(error, UnavailableError) or error.reason == "RATE_LIMITED"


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
