"""A worker cannot report while the controller or its database is down. That is not its fault."""

from sandmesh_controller.db.runner import Store
from sandmesh_controller.limits import STALL_SECONDS


class Wakefulness:
    """Each replica judges only from its own unbroken run, so no replica need trust another's."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._since = self._last_look = store.clock()
        self._outages = store.database.outages

    def since(self) -> float:
        """When this replica last became able to take reports. Call it several times a stall."""
        now, outages = self._store.clock(), self._store.database.outages
        if now - self._last_look > STALL_SECONDS or outages != self._outages:
            self._since = now
        self._last_look, self._outages = now, outages
        return self._since
