"""Chooses what leaves a worker's cache."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Cached:
    """A snapshot or a template."""

    id: str
    last_used: float
    # The bytes of each thing that it keeps on the disk. Others may keep the same things.
    pieces: Mapping[str, int]


def surplus(
    entries: Iterable[Cached], needed: Iterable[str], max_bytes: int, max_entries: int
) -> set[str]:
    """The entries that do not fit in the cache, which keeps the most recently used first.

    Pieces that are `needed` stay whatever happens, and so cost the cache nothing.
    """
    counted, total, kept, unwanted = set(needed), 0, 0, set()
    for entry in sorted(entries, key=lambda entry: entry.last_used, reverse=True):
        cost = sum(size for piece, size in entry.pieces.items() if piece not in counted)
        if total + cost > max_bytes or kept >= max_entries:
            unwanted.add(entry.id)
        else:
            counted.update(entry.pieces)
            total, kept = total + cost, kept + 1
    return unwanted
