"""A few sparse files as one part: for each, an empty record at its size, and then its data."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from pathlib import Path

from sandmesh_worker.documents import DamagedError
from sandmesh_worker.storage import parts, sparse
from sandmesh_worker.storage.encryption import Reader

# Beyond any disk or memory that a sandbox may have.
MAX_FILE_BYTES = 1 << 41
# QEMU has the most: some 60 libraries.
MAX_FILES = 512
_PLAIN_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_ZEROS = bytes(sparse.CHUNK_BYTES)


def bundled(files: Mapping[str, Path]) -> Iterator[bytes]:
    def records() -> Iterator[parts.Record]:
        for name, path in files.items():
            yield parts.Record(name, path.stat().st_size, b"")
            for offset, data in sparse.read_chunks(path):
                if not _ZEROS.startswith(data):
                    yield parts.Record(name, offset, data)

    return parts.packed(records())


def read_bundle(source: Reader, names: Collection[str] | None, folder: Path) -> None:
    """Makes exactly the named files, or else those that it has. The caller checks their digests."""
    made: set[str] = set()
    for name, records in groupby(parts.read_part(source, None), lambda record: record.name):
        size = next(records).offset
        expected = _PLAIN_NAME.fullmatch(name) if names is None else name in names
        if not expected or name in made or len(made) == MAX_FILES or size > MAX_FILE_BYTES:
            raise DamagedError("it has a file that does not belong")
        made.add(name)
        parts.lay_over(folder / name, records, size)  # noqa: B031
    if not made.issuperset(names or ()):
        raise DamagedError("it lacks a file")
