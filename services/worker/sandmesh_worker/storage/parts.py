"""The format of a bucket's bundles, and of the parts of a snapshot of format 1.

A part is one zstd frame of records: an offset, a name's length and the data's length, then the
name and the data. A sparse file's records have no name; a folder's name their file. An empty
record with the highest offset ends the part.
"""

import hashlib
import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import zstandard

from sandmesh_worker.documents import DamagedError, Value
from sandmesh_worker.storage.encryption import Reader
from sandmesh_worker.storage.sparse import CHUNK_BYTES, write_at

_HEADER = struct.Struct(">QHI")
# The smallest block of a filesystem. Only a file's last record is shorter.
_LEAST_COST_BYTES = 512
_END = 2**64 - 1
# A suspend waits for this, and higher levels save little on memory pages.
_COMPRESSION_LEVEL = 1
# The format does not say what a part unpacks to. Disks and memory compress about this well.
USUAL_COMPRESSION = 4


class Part(Value):
    """The size and checksum of one stored part."""

    size: int
    sha256: str


class Record(NamedTuple):
    """A run of bytes at an offset of a file."""

    name: str
    offset: int
    data: bytes


class _Measured(io.RawIOBase):
    """Passes bytes through, and remembers their size and checksum."""

    def __init__(self, file: Reader) -> None:
        self._file = file
        self._checksum = hashlib.sha256()
        self._size = 0

    def read(self, size: int = -1) -> bytes:
        self._checksum.update(data := self._file.read(size))
        self._size += len(data)
        return data

    def part(self) -> Part:
        return Part(size=self._size, sha256=self._checksum.hexdigest())


def packed(records: Iterable[Record]) -> Iterator[bytes]:
    """The part that holds these records."""
    compressor = zstandard.ZstdCompressor(_COMPRESSION_LEVEL, write_checksum=True).compressobj()
    for name, offset, data in records:
        encoded = name.encode()
        header = _HEADER.pack(offset, len(encoded), len(data)) + encoded
        yield compressor.compress(header) + compressor.compress(data)
    yield compressor.compress(_HEADER.pack(_END, 0, 0)) + compressor.flush()


def read_part(file: Reader, expected: Part | None) -> Iterator[Record]:
    """The part's records. Trust none of them until the iterator has ended without an error."""
    measured = _Measured(file)
    reader = zstandard.ZstdDecompressor().stream_reader(measured, closefd=False)

    def take(count: int) -> bytes:
        data = reader.read(count) if count else b""
        if len(data) != count:
            raise DamagedError("it is cut short")
        return data

    try:
        while True:
            offset, name_length, length = _HEADER.unpack(take(_HEADER.size))
            if offset == _END:
                break
            if length > CHUNK_BYTES:
                raise DamagedError("a record is too long")
            yield Record(take(name_length).decode(), offset, take(length))
        if reader.read(1) or measured.read(1):
            raise DamagedError("it has bytes past its end")
    except (zstandard.ZstdError, UnicodeDecodeError) as error:
        raise DamagedError("it does not decompress") from error
    if expected is not None and measured.part() != expected:
        raise DamagedError("its checksum does not match")


def at_most(records: Iterable[Record], max_bytes: int) -> Iterator[Record]:
    """Bounds what a part can unpack to, however well it compresses."""
    for record in records:
        if (max_bytes := max_bytes - max(len(record.data), _LEAST_COST_BYTES)) < 0:
            raise DamagedError("it unpacks to more than it can hold")
        yield record


def lay_over(path: Path, records: Iterable[Record], size: int) -> None:
    """Writes records into a file of `size` bytes, which is made if need be."""
    path.touch(mode=0o600)
    with path.open("r+b", buffering=0) as file:
        file.truncate(size)
        for _, offset, data in at_most(records, size + _LEAST_COST_BYTES):
            if offset + len(data) > size:
                raise DamagedError("a record lies outside its file")
            write_at(file.fileno(), offset, data)


def write_folder(folder: Path, records: Iterable[Record]) -> None:
    folder.mkdir(mode=0o700)
    for name, offset, data in records:
        relative = PurePosixPath(name)
        if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
            raise DamagedError("a record names a file outside its folder")
        path = folder / relative
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.open("ab") as file:
            if file.tell() != offset:
                raise DamagedError("its records are out of order")
            file.write(data)
