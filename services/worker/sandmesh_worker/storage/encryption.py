"""How an object is encrypted in a shared store.

It is a header of a mark, a version and a random salt, and then chunks of AES-256-GCM. The cipher's
key comes from the given key, the header and the object's label, so one object does not open as
another. A chunk's nonce is its number and whether it is the last, which alone is not full.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sandmesh_worker.documents import DamagedError, NewerFormatError

KEY_BYTES = 32
CHUNK_BYTES = 1 << 20
TAG_BYTES = 16
_MARK = b"sandmesh"
_VERSION = 1
_SALT_BYTES = 32
HEADER_BYTES = len(_MARK) + 1 + _SALT_BYTES


class Reader(Protocol):
    def read(self, size: int, /) -> bytes:
        """At most `size` bytes, and none only at the end."""


class Writer(Protocol):
    def write(self, data: bytes, /) -> int:
        """Takes all of it."""


class _Chunks:
    def __init__(self, key: bytes, label: str, header: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise ValueError(f"there is no key for {label}")
        self._cipher = AESGCM(HKDF(SHA256(), KEY_BYTES, header, label.encode()).derive(key))
        self._count = 0

    def _next_nonce(self, *, last: bool) -> bytes:
        self._count += 1
        return self._count.to_bytes(11, "big") + bytes([last])

    def seal(self, data: bytes) -> bytes:
        return self._cipher.encrypt(self._next_nonce(last=len(data) < CHUNK_BYTES), data, None)

    def open(self, sealed: bytes) -> bytes:
        nonce = self._next_nonce(last=len(sealed) < CHUNK_BYTES + TAG_BYTES)
        try:
            return self._cipher.decrypt(nonce, sealed, None)
        except InvalidTag:
            raise DamagedError("it was changed or cut short, or has another key") from None


class _Sealer:
    def __init__(self, target: Writer, chunks: _Chunks) -> None:
        self._target = target
        self._chunks = chunks
        self._pending = bytearray()

    def write(self, data: bytes) -> int:
        self._pending += data
        while len(self._pending) >= CHUNK_BYTES:
            self.emit()
        return len(data)

    def emit(self) -> None:
        self._target.write(self._chunks.seal(bytes(self._pending[:CHUNK_BYTES])))
        del self._pending[:CHUNK_BYTES]


@contextmanager
def sealing(target: Writer, key: bytes, label: str) -> Iterator[Writer]:
    header = _MARK + bytes([_VERSION]) + secrets.token_bytes(_SALT_BYTES)
    sealer = _Sealer(target, _Chunks(key, label, header))
    target.write(header)
    yield sealer
    sealer.emit()


class Opener:
    """Gives only bytes that are authentic, and the end only if it is the true one."""

    def __init__(self, source: Reader, key: bytes, label: str) -> None:
        header = read_up_to(source, HEADER_BYTES)
        if len(header) < HEADER_BYTES or not header.startswith(_MARK):
            raise DamagedError("it does not begin as an encrypted object")
        if (version := header[len(_MARK)]) > _VERSION:
            raise NewerFormatError(
                f"it has encryption format {version}, and this release reads up to {_VERSION}"
            )
        self._source = source
        self._chunks = _Chunks(key, label, header)
        self._ready = memoryview(b"")
        self._ended = False

    def read(self, size: int) -> bytes:
        if not self._ready and not self._ended:
            data = self._chunks.open(read_up_to(self._source, CHUNK_BYTES + TAG_BYTES))
            self._ready, self._ended = memoryview(data), len(data) < CHUNK_BYTES
        piece, self._ready = self._ready[:size], self._ready[size:]
        return bytes(piece)


def read_up_to(source: Reader, size: int) -> bytes:
    """Fewer than `size` bytes only at the end."""
    pieces = []
    while size and (piece := source.read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
