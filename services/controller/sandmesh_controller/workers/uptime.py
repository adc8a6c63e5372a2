"""Tracks how long this replica has been able to take reports.

A worker cannot report while the controller or its database is down, and must not count as lost for
that.
"""

from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.limits import STALL_SECONDS


class Uptime:
    """Measures this replica's own unbroken run, so that no replica need trust another's."""

    def __init__(self, db: TransactionRunner) -> None:
        self._db = db
        self._since = self._last_check = db.clock()
        self._outages = db.database.outages

    def since(self) -> float:
        """When this replica last became able to take reports.

        Call it several times in every `STALL_SECONDS`: a longer gap counts as an outage.
        """
        now, outages = self._db.clock(), self._db.database.outages
        if now - self._last_check > STALL_SECONDS or outages != self._outages:
            self._since = now
        self._last_check, self._outages = now, outages
        return self._since
