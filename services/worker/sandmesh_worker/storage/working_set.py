"""Notes which memory a VM was using, and reads that ahead when its snapshot is restored.

A clone shares no page cache with its origin, so a woken guest would otherwise wait for the disk at
each page. The note is only a hint: it has no checksum, and stays on its worker.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.storage.boot_snapshots import MEMORY

NAME = "working-set"
_EXTENT = struct.Struct(">II")
_UNIT_BYTES = 4096
# Reading a larger set would delay the few pages that a wake does need.
MAX_BYTES = 128 << 20


def note(folder: Path, extents: Sequence[Extent]) -> None:
    if sum(extent.length for extent in extents) <= MAX_BYTES:
        units = ((each.offset // _UNIT_BYTES, each.length // _UNIT_BYTES) for each in extents)
        (folder / NAME).write_bytes(b"".join(_EXTENT.pack(*each) for each in units))


def read_ahead(folder: Path) -> None:
    """Starts the reads, and does not wait for them."""
    with suppress(OSError, struct.error), (folder / MEMORY).open("rb") as memory:
        for offset, length in _EXTENT.iter_unpack((folder / NAME).read_bytes()):
            place = offset * _UNIT_BYTES, length * _UNIT_BYTES
            os.posix_fadvise(memory.fileno(), *place, os.POSIX_FADV_WILLNEED)
