"""Keeps commands' variables out of the request paths in a report.

A value is only ever in this worker's memory, but the guest may use it at any later time. So what
is stored is the time of the first one. Whoever has that time without the values, as after a
worker's restart, a move or a fork, drops the path of every decision since.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping

from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh_worker import limits
from sandmesh_worker.history import redaction

DROPPED = "some requests' paths are left out, since variables that they may hold were not known"


class PathMasker:
    """Masks one sandbox's paths. Times are in seconds since the epoch."""

    def __init__(self) -> None:
        # When a command first had a value to mask.
        self.first_value_time: float | None = None
        self._unknown_since = math.inf
        self._patterns: set[bytes] = set()
        self._pattern_bytes = 0

    def remember(self, patterns: Iterable[bytes]) -> None:
        """Call it before the command starts. With no room left, it forgets no earlier value."""
        for pattern in set(patterns) - self._patterns:
            if self.first_value_time is None:
                self.first_value_time = time.time()
            if (
                len(self._patterns) < limits.MAX_PATH_VALUES
                and self._pattern_bytes + len(pattern) <= limits.MAX_PATH_VALUES_BYTES
            ):
                self._patterns.add(pattern)
                self._pattern_bytes += len(pattern)
            else:
                self._unknown_since = min(self._unknown_since, time.time())

    def inherit(self, first_value_time: float | None) -> None:
        """Takes in a journal's or a snapshot's `first_value_time`, unless it is this one's own."""
        if first_value_time is not None and first_value_time != self.first_value_time:
            own = time.time() if self.first_value_time is None else self.first_value_time
            self.first_value_time = self._unknown_since = min(first_value_time, own)

    async def mask(self, entries: Iterable[EgressLogEntry], env: Mapping[str, str] | None) -> bool:
        """Masks or drops each path, and says whether it dropped any. Without `env` it drops all."""
        hidden = tuple(sorted({*self._patterns, *redaction.patterns((env or {}).values())}))
        dropped = False
        for entry in (each for each in entries if each.path):
            if env is None or entry.time.ToNanoseconds() / 1e9 >= self._unknown_since:
                entry.path, dropped = "", True
            else:
                entry.path = redaction.mask(entry.path, hidden)
                # All of them at once would stall the worker's other sandboxes.
                await asyncio.sleep(0)
        return dropped
