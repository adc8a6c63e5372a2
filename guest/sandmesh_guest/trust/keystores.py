"""Edits Java's `cacerts`: JKS, or since Java 18 PKCS #12 without a password."""

import struct
from collections.abc import Sequence
from hashlib import sha1

from sandmesh_guest.trust.certificates import (
    EXPLICIT,
    OCTETS,
    OID,
    SEQUENCE,
    SET,
    children,
    content_of,
    encode,
)

_JKS = bytes.fromhex("feedfeed00000002")
_JKS_TRUSTED_ENTRY = 2
_JKS_KEY = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_DATA = encode(OID, bytes.fromhex("2a864886f70d010701"))
_CERTIFICATE_BAG = encode(OID, bytes.fromhex("2a864886f70d010c0a0103"))
_X509 = encode(OID, bytes.fromhex("2a864886f70d01091601"))
_TRUSTED_FOR = encode(OID, bytes.fromhex("6086480186f966adca7b0101"))
_ANY_USE = encode(OID, bytes.fromhex("551d2500"))


def edit(store: bytes, remove: Sequence[bytes], add: Sequence[bytes]) -> bytes:
    """Removes and adds certificates in DER.

    A store is returned as it is if it is incomplete, of another kind, or has its own password.
    """
    try:
        return (_edit_jks if store.startswith(_JKS) else _edit_pkcs12)(store, remove, add)
    except (ValueError, IndexError, struct.error):
        return store


def _edit_jks(store: bytes, remove: Sequence[bytes], add: Sequence[bytes]) -> bytes:
    body = store[:-20]
    if sha1(_JKS_KEY + body).digest() != store[-20:]:
        raise ValueError("the checksum is not that of the usual password")
    entries, offset = [], len(_JKS) + 4
    while offset < len(body):
        kind, alias_length = struct.unpack_from(">IH", body, offset)
        if kind != _JKS_TRUSTED_ENTRY:
            raise ValueError("it holds a private key")
        # After the alias come a time and the text "X.509".
        length_at = offset + 6 + alias_length + 8 + 7
        end = length_at + 4 + struct.unpack_from(">I", body, length_at)[0]
        if body[length_at + 4 : end] not in remove:
            entries.append(body[offset:end])
        offset = end
    for der in add:
        alias = f"sandmesh-{sha1(der).hexdigest()[:8]}".encode()
        head = struct.pack(">IH", _JKS_TRUSTED_ENTRY, len(alias)) + alias
        entries.append(head + struct.pack(">QH5sI", 0, 5, b"X.509", len(der)) + der)
    body = _JKS + struct.pack(">I", len(entries)) + b"".join(entries)
    return body + sha1(_JKS_KEY + body).digest()


def _edit_pkcs12(store: bytes, remove: Sequence[bytes], add: Sequence[bytes]) -> bytes:
    # A third element would be the checksum of a password.
    version, contents = children(store)
    parts = []
    for part in children(_unwrap(contents)):
        bags = children(_unwrap(part))
        if kept := [bag for bag in bags if not any(der in bag for der in remove)]:
            parts.append(_wrap(kept))
    if add:
        parts.append(_wrap([_trusted_bag(der) for der in add]))
    return encode(SEQUENCE, version, _wrap(parts))


def _trusted_bag(der: bytes) -> bytes:
    value = encode(SEQUENCE, _X509, encode(EXPLICIT, encode(OCTETS, der)))
    trusted = encode(SEQUENCE, _TRUSTED_FOR, encode(SET, _ANY_USE))
    return encode(SEQUENCE, _CERTIFICATE_BAG, encode(EXPLICIT, value), encode(SET, trusted))


def _wrap(elements: Sequence[bytes]) -> bytes:
    return encode(SEQUENCE, _DATA, encode(EXPLICIT, encode(OCTETS, encode(SEQUENCE, *elements))))


def _unwrap(content_info: bytes) -> bytes:
    kind, content = children(content_info)
    if kind != _DATA:
        raise ValueError("it is encrypted")
    return content_of(content_of(content))
