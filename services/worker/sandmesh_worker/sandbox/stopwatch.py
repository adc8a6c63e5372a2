"""Times the stages of a start, for the log."""

import time


class Stopwatch:
    """Collects the milliseconds of consecutive stages."""

    def __init__(self) -> None:
        self.milliseconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        """Gives `stage` the time since the last lap."""
        earlier, self._last = self._last, time.perf_counter()
        self.milliseconds[stage] = round((self._last - earlier) * 1000, 2)
