"""Chooses how long a polling loop sleeps between rounds."""

import time

from sandmesh_local import limits


class PollInterval:
    """An interval that grows on a slow host, to bound the loop's share of the processor."""

    def __init__(self) -> None:
        self._used = time.process_time()

    def next_seconds(self) -> float:
        """How long to sleep, by the processor time that the last round took."""
        before, self._used = self._used, time.process_time()
        wanted = (self._used - before) / limits.MAX_POLLING_SHARE
        return min(max(wanted, limits.POLL_SECONDS), limits.MAX_POLL_SECONDS)
