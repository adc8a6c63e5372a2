"""How long a polling loop rests between rounds."""

import time

from sandmesh_local import limits


class Pace:
    def __init__(self) -> None:
        self._used = time.process_time()

    def rest(self) -> float:
        """Seconds, by the processor time that the last round took."""
        before, self._used = self._used, time.process_time()
        wanted = (self._used - before) / limits.MAX_POLLING_SHARE
        return min(max(wanted, limits.POLL_SECONDS), limits.MAX_POLL_SECONDS)
