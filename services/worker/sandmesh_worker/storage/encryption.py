"""How an object is encrypted in a shared store.

It is a header of a mark, a version and a random salt, and then chunks of AES-256-GCM. The cipher's
key comes from the given key, the header and the object's label, so one object does not open as
another. A chunk's nonce is its number and whether it is the last, which alone is not full.
"""

import secrets
import sys
from collections.abc import Iterable, Iterator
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
    """A source of bytes."""

    def read(self, size: int, /) -> bytes:
        """At most `size` bytes, and none only at the end."""


class Joined:
    """A reader of pieces that come one after another. A read is short only at the end."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._ready = memoryview(b"")

    def read(self, size: int = sys.maxsize) -> bytes:
        taken = []
        while size:
            if not self._ready:
                if (piece := next(self._pieces, None)) is None:
                    break
                self._ready = memoryview(piece)
            taken.append(self._ready[:size])
            self._ready, size = self._ready[size:], size - len(taken[-1])
        return b"".join(taken)


class _Chunks:
    """Encrypts or decrypts one object's chunks, in order."""

    def __init__(self, key: bytes, label: str, header: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise ValueError(f"there is no key for {label}")
        self._cipher = AESGCM(HKDF(SHA256(), KEY_BYTES, header, label.encode()).derive(key))
        self._count = 0

    def _next_nonce(self, *, last: bool) -> bytes:
        self._count += 1
        return self._count.to_bytes(11, "big") + bytes([last])

    def encrypt(self, data: bytes) -> bytes:
        return self._cipher.encrypt(self._next_nonce(last=len(data) < CHUNK_BYTES), data, None)

    def decrypt(self, encrypted: bytes) -> bytes:
        nonce = self._next_nonce(last=len(encrypted) < CHUNK_BYTES + TAG_BYTES)
        try:
            return self._cipher.decrypt(nonce, encrypted, None)
        except InvalidTag:
            raise DamagedError("it was changed or cut short, or has another key") from None


def encrypted(pieces: Iterable[bytes], key: bytes, label: str) -> Iterator[bytes]:
    """The object that holds these bytes. Its last chunk comes only if they end without an error."""
    header = _MARK + bytes([_VERSION]) + secrets.token_bytes(_SALT_BYTES)
    chunks, source = _Chunks(key, label, header), Joined(pieces)
    yield header
    while len(data := source.read(CHUNK_BYTES)) == CHUNK_BYTES:
        yield chunks.encrypt(data)
    yield chunks.encrypt(data)


class Decryptor:
    """A reader that decrypts. It gives only authentic bytes, and only the true end."""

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
            data = self._chunks.decrypt(read_up_to(self._source, CHUNK_BYTES + TAG_BYTES))
            self._ready, self._ended = memoryview(data), len(data) < CHUNK_BYTES
        piece, self._ready = self._ready[:size], self._ready[size:]
        return bytes(piece)


def read_up_to(source: Reader, size: int) -> bytes:
    """Reads `size` bytes, or fewer only at the end."""
    pieces = []
    while size and (piece := source.read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
