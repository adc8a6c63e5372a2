"""How a snapshot is kept in a bucket: an index of each part, and chunks in shared *packs*.

A pack is one object with the chunks that one snapshot was first to have, each compressed and
encrypted by itself. Later snapshots of the sandbox and its forks name the same chunks. A chunk's
key comes from its pack's random id and its own digest, which only their indexes hold.
"""

import hashlib
import hmac
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandmesh_worker.documents import DamagedError, Value
from sandmesh_worker.storage.checksums import FileSums, Sums

INDEX = ".index"
# Each costs a request when a snapshot is saved, and a sixth of a hold.
MAX_PACKS = 18
_PLACE = struct.Struct(">BQI")
_IN_BOOT_SNAPSHOT = 255
# Each key encrypts one chunk, once.
_NONCE = bytes(12)
# A suspend waits for this, and higher levels save little on memory pages.
_COMPRESSION_LEVEL = 1


class Pack(Value):
    """One pack, which is a shared object with a random id in place of a digest."""

    id: str
    copy_name: str
    size: int


class Place(NamedTuple):
    """Where a chunk is stored."""

    pack: Pack
    offset: int
    length: int


class Chunk(NamedTuple):
    """One chunk of a file."""

    file: str
    number: int
    digest: bytes
    # None for a chunk of memory that is as the boot snapshot has it.
    place: Place | None


class Index(Sums):
    """A part's checksums, and the place of each chunk in the same order."""

    packs: list[Pack]
    places: bytes

    @classmethod
    def of(cls, sums: Sums, chunks: Iterable[Chunk]) -> Self:
        packs: dict[Pack, int] = {}
        places = b"".join(
            _PLACE.pack(packs.setdefault(place.pack, len(packs)), place.offset, place.length)
            if (place := chunk.place)
            else _PLACE.pack(_IN_BOOT_SNAPSHOT, 0, 0)
            for chunk in chunks
        )
        return cls(files=sums.files, packs=list(packs), places=places)

    def chunks(self) -> list[Chunk]:
        try:
            places = [
                None if pack == _IN_BOOT_SNAPSHOT else Place(self.packs[pack], offset, length)
                for pack, offset, length in _PLACE.iter_unpack(self.places)
            ]
            pairs = zip(chunks_of(self.files), places, strict=True)
            return [Chunk(*chunk[:3], place) for chunk, place in pairs]
        except (struct.error, IndexError, ValueError):
            raise DamagedError("its index is not well formed") from None


def chunks_of(files: Mapping[str, FileSums]) -> Iterator[Chunk]:
    """Every chunk in the order of an index, with no place."""
    for name in sorted(files):
        for number, digest in files[name].digests().items():
            yield Chunk(name, number, digest, None)


def packs_worth_keeping(wanted: Iterable[Place]) -> list[Pack]:
    """Of the packs that have these chunks, those that a new snapshot should go on using.

    The chunks of the others are uploaded again. So a snapshot never holds more than twice its own
    data, and what a guest deleted leaves the bucket.
    """
    used: Counter[Pack] = Counter()
    for place in set(wanted):
        used[place.pack] += place.length
    return [pack for pack, size in used.most_common() if 2 * size >= pack.size][: MAX_PACKS - 1]


def compress(data: bytes) -> bytes:
    return zstandard.compress(data, _COMPRESSION_LEVEL)


def decompress(data: bytes, max_bytes: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= max_bytes:
            raise DamagedError("it unpacks to more than it can hold")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise DamagedError("it does not decompress") from error


def encrypt_chunk(pack_key: bytes, digest: bytes, data: bytes) -> bytes:
    _require_digest(data, digest)
    return _cipher(pack_key, digest).encrypt(_NONCE, compress(data), None)


def decrypt_chunk(pack_key: bytes, digest: bytes, stored: bytes, max_bytes: int) -> bytes:
    try:
        data = decompress(_cipher(pack_key, digest).decrypt(_NONCE, stored, None), max_bytes)
    except InvalidTag:
        raise DamagedError("a chunk of it was changed or cut short") from None
    _require_digest(data, digest)
    return data


def _cipher(pack_key: bytes, digest: bytes) -> AESGCM:
    return AESGCM(hmac.digest(pack_key, b"chunk/" + digest, "sha256"))


def _require_digest(data: bytes, digest: bytes) -> None:
    if hashlib.sha256(data).digest() != digest:
        raise DamagedError("its checksum does not match")
