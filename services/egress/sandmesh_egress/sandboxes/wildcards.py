"""Caps the distinct names that a sandbox looks up under wildcard rules, in a sliding window.

The count belongs to the sandbox, not to its slot or policy. It is kept in a file until the sandbox
is forgotten, and a copy travels in each snapshot. Times are on the wall clock, which is the only
one that goes on through a suspend, a reboot and a move to another node.
"""

import contextlib
from collections.abc import Collection, Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

from sandmesh_egress import limits
from sandmesh_egress.sandboxes.journal import Journal

# A name, and when it was counted.
Use = tuple[str, float]


def decode_use(encoded: Any) -> Use:
    """Parses a counted name. Raises `ValueError` for anything but a name and a time."""
    match encoded:
        case [str(name), int(time) | float(time)] if 0 <= time < 2**63:
            return name, time
    raise ValueError("not a counted name")


class NameBudget:
    """The names that one sandbox has looked up under wildcards within the window."""

    def __init__(self, path: Path, now: float) -> None:
        self._journal = Journal(path)
        # Oldest first.
        self._uses: dict[str, float] = {}
        uses = []
        for record in self._journal.read():
            with contextlib.suppress(ValueError):
                uses.append(decode_use(record))
        self._merge(uses, now)
        # Whether this node has been counting for the sandbox.
        self._known = self._journal.exists
        self._saved = True

    def spend(self, name: str, now: float) -> bool:
        """Counts a name, unless it is counted already. False if the cap is reached."""
        self._expire(now)
        if name in self._uses:
            return True
        if len(self._uses) >= limits.MAX_WILDCARD_NAMES:
            return False
        self._uses[name], self._known = now, True
        appendable = self._saved and not self._journal.needs_rewrite(len(self._uses))
        self._saved = appendable and self._journal.append((name, now))
        self.save()
        return True

    def uses(self, now: float) -> list[Use]:
        self._expire(now)
        return list(self._uses.items())

    def restore(self, uses: Collection[Use], now: float, lost_at: float | None = None) -> None:
        """Adds a snapshot's count to this node's.

        `lost_at` is when a snapshot was saved without one. Unless this node has its own, the
        sandbox is taken to have used its whole budget then.
        """
        if lost_at is not None and not self._known:
            # No lookup matches these, since a name has no space.
            uses = [(f"unknown {number}", lost_at) for number in range(limits.MAX_WILDCARD_NAMES)]
        if uses or not self._known:
            self._merge(uses, now)
            self._known, self._saved = True, False
            self.save()

    def save(self) -> bool:
        """Writes what the file lacks. False if it cannot, as on a full disk."""
        self._saved = self._saved or self._journal.rewrite(self._uses.items())
        return self._saved

    def _merge(self, uses: Iterable[Use], now: float) -> None:
        merged: dict[str, float] = {}
        for name, time in sorted([*self._uses.items(), *uses], key=itemgetter(1)):
            merged.pop(name, None)
            # A clock that was ahead must not hold a name for longer than one window from now.
            merged[name] = min(time, now)
        self._uses = dict(list(merged.items())[-limits.MAX_WILDCARD_NAMES :])

    def _expire(self, now: float) -> None:
        while self._uses:
            oldest = next(iter(self._uses))
            if now - self._uses[oldest] < limits.WILDCARD_WINDOW_SECONDS:
                break
            del self._uses[oldest]
