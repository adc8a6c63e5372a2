"""Which sandbox is in which slot, and what outlives a slot: its log and its count of names."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_egress.sandboxes.egress_log import EgressLog
from sandmesh_egress.sandboxes.journal import NewerFormatError
from sandmesh_egress.sandboxes.sandbox import Sandbox
from sandmesh_egress.sandboxes.wildcards import NameBudget

# An id becomes a file name.
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Registry:
    """Finds sandboxes by slot index, source address or id, and opens their logs and counts."""

    def __init__(self, home: Path) -> None:
        self._log_folder, self._names_folder = home / "logs", home / "names"
        for folder in (self._log_folder, self._names_folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        self._budgets: dict[str, NameBudget] = {}
        self._by_index: dict[int, Sandbox] = {}
        self._by_source: dict[str, Sandbox] = {}

    def all(self) -> list[Sandbox]:
        return list(self._by_index.values())

    def at(self, index: int) -> Sandbox | None:
        """The sandbox in the slot with this index."""
        return self._by_index.get(index)

    def get(self, source: str) -> Sandbox | None:
        """The sandbox at this source address. Nothing else in a packet identifies its sender."""
        return self._by_source.get(source)

    def find(self, sandbox_id: str) -> Sandbox | None:
        """The sandbox with this id, in the slot that it was last given."""
        return next((s for s in reversed(self._by_index.values()) if s.id == sandbox_id), None)

    def put(self, sandbox: Sandbox) -> None:
        if earlier := self.at(sandbox.link.index):
            self.remove(earlier)
        self._by_index[sandbox.link.index] = self._by_source[sandbox.source] = sandbox

    def remove(self, sandbox: Sandbox) -> None:
        del self._by_index[sandbox.link.index], self._by_source[sandbox.source]

    def log(self, sandbox_id: str) -> EgressLog:
        path = _path(self._log_folder, sandbox_id)
        if (sandbox := self.find(sandbox_id)) and sandbox.log:
            return sandbox.log
        with _reading("egress log"):
            return EgressLog(path)

    def names(self, sandbox_id: str) -> NameBudget:
        """The sandbox's count of names looked up under wildcards."""
        if sandbox_id not in self._budgets:
            path = _path(self._names_folder, sandbox_id)
            with _reading("count of names"):
                self._budgets[sandbox_id] = NameBudget(path, time.time())
        return self._budgets[sandbox_id]

    def save_names(self) -> None:
        """Retries failed writes. A count leaves memory once it is saved and has no slot."""
        in_slots = {sandbox.id for sandbox in self._by_index.values()}
        for sandbox_id, budget in list(self._budgets.items()):
            if budget.save() and sandbox_id not in in_slots:
                del self._budgets[sandbox_id]

    def forget(self, sandbox_id: str) -> None:
        self._budgets.pop(sandbox_id, None)
        for folder in (self._log_folder, self._names_folder):
            _path(folder, sandbox_id).unlink(missing_ok=True)


def _path(folder: Path, sandbox_id: str) -> Path:
    if not _ID.fullmatch(sandbox_id):
        raise ServiceError(Reason.INVALID_FIELD, "not a sandbox's id", field="sandbox_id")
    return folder / sandbox_id


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except NewerFormatError:
        message = f"this sandbox's {what} is from a newer Sandmesh; upgrade this node"
        raise ServiceError(Reason.WRONG_STATE, message) from None
