"""Reads the few parts of a certificate that trust stores are keyed by, and DER in general."""

import binascii
from hashlib import sha1
from typing import NamedTuple

SEQUENCE, SET, OCTETS, OID, EXPLICIT = 0x30, 0x31, 0x04, 0x06, 0xA0
_UTF8_STRING = 0x0C
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


def encode(tag: int, *contents: bytes) -> bytes:
    content = b"".join(contents)
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8 or 1)
    return bytes([tag] if len(content) < 0x80 else [tag, 0x80 | len(length)]) + length + content


def content_of(element: bytes) -> bytes:
    return element[slice(*_span(element, 0))]


def children(element: bytes) -> list[bytes]:
    """The whole elements inside one. Raises `ValueError` or `IndexError` if it is malformed."""
    found, (offset, end) = [], _span(element, 0)
    while offset < end:
        start, offset = offset, _span(element, offset)[1]
        found.append(element[start:offset])
    return found


def _span(data: bytes, offset: int) -> tuple[int, int]:
    start, length = offset + 2, data[offset + 1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(data[offset + 2 : start])
    if start + length > len(data):
        raise ValueError("an element is cut short")
    return start, start + length


class Certificate(NamedTuple):
    """A certificate, and three of its fields in DER."""

    der: bytes
    serial: bytes
    issuer: bytes
    subject: bytes

    @property
    def subject_hash(self) -> str:
        """The name under which OpenSSL looks for it in a folder."""
        names = (sorted(map(_canonical, children(name))) for name in children(self.subject))
        digest = sha1(b"".join(encode(SET, *attributes) for attributes in names)).digest()
        return digest[3::-1].hex()


def parse(pem: bytes) -> list[Certificate]:
    found = []
    for block in pem.split(_BEGIN)[1:]:
        der = binascii.a2b_base64(block.partition(_END)[0])
        fields = [field for field in children(children(der)[0]) if field[0] != EXPLICIT]
        found.append(Certificate(der, serial=fields[0], issuer=fields[2], subject=fields[4]))
    return found


def _canonical(attribute: bytes) -> bytes:
    kind, value = children(attribute)
    text = b" ".join(content_of(value).lower().split())
    return encode(SEQUENCE, kind, encode(_UTF8_STRING, text))
