"""Measures what folders take of a filesystem, and counts a block that they share once."""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandmesh_worker import limits
from sandmesh_worker.storage.extents import physical_map

# A smaller file is not worth the calls that would show whether it is a clone.
_SMALL_BYTES = 64 << 10


class Part(NamedTuple):
    """A file or folder, and whose it is."""

    path: Path
    kind: str
    sandbox_id: str = ""
    # Only the worker writes there. In any other folder no file is opened, so clones count in full.
    trusted: bool = True


@dataclass
class Usage:
    """Bytes, by kind and by sandbox."""

    # A shared block belongs to the first of its parts.
    by_kind: Counter[str] = field(default_factory=Counter)
    by_sandbox: Counter[str] = field(default_factory=Counter)
    # What only that sandbox has.
    exclusive: Counter[str] = field(default_factory=Counter)

    def add(self, size: int, sharers: list[Part]) -> None:
        self.by_kind[sharers[0].kind] += size
        sandbox_ids = {part.sandbox_id for part in sharers}
        for sandbox_id in filter(None, sandbox_ids):
            self.by_sandbox[sandbox_id] += size
            self.exclusive[sandbox_id] += size if len(sandbox_ids) == 1 else 0


def measure(parts: Iterable[Part], device: int) -> Usage:
    """Measures what the parts have on one filesystem. Files may come and go meanwhile.

    A file counts for the first part that has a link to it, so a later part may contain an earlier.
    """
    usage, listed, seen = Usage(), list(parts), set[int]()
    # Where each part's extents begin and end.
    edges: list[tuple[int, int, int]] = []
    for index, part in enumerate(listed):
        for path, status in _walk(str(part.path), device, seen):
            size = status.st_blocks * 512
            mappable = part.trusted and stat.S_ISREG(status.st_mode) and size > _SMALL_BYTES
            if mappable and len(edges) < 2 * limits.MAX_MEASURED_EXTENTS:
                with suppress(FileNotFoundError):
                    for extent in physical_map(Path(path)):
                        if extent.address is not None:
                            end = extent.address + extent.length
                            edges += [(extent.address, 1, index), (end, -1, index)]
                            size -= extent.length
            usage.add(max(0, size), [part])
    for indexes, size in _overlaps(edges).items():
        usage.add(size, [listed[index] for index in sorted(indexes)])
    return usage


def _overlaps(edges: list[tuple[int, int, int]]) -> dict[frozenset[int], int]:
    """How many bytes each set of parts has in common, and shares with no other."""
    sizes: dict[frozenset[int], int] = defaultdict(int)
    depths: Counter[int] = Counter()
    last = 0
    for address, step, index in sorted(edges):
        if depths and address > last:
            sizes[frozenset(depths)] += address - last
        last = address
        depths[index] += step
        if not depths[index]:
            del depths[index]
    return sizes


def _walk(top: str, device: int, seen: set[int]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each inode that is not yet `seen`. It follows no link, and stays on the device."""
    waiting = [top]
    while waiting:
        with suppress(OSError):
            status = os.lstat(path := waiting.pop())
            if status.st_dev == device and status.st_ino not in seen:
                seen.add(status.st_ino)
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    waiting += (f"{path}/{name}" for name in os.listdir(path))
