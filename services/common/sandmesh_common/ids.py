"""Identifiers that sort by creation time, such as `sbx_01jfy6w2m3...`."""

import hashlib
import re
import secrets
import time
import uuid

# Crockford's alphabet in lower case, so that an id is also a valid DNS label suffix.
_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_LENGTH = 26
# What `as_dns_label` gives.
DNS_LABEL_PATTERN = f"sbx-[{_ALPHABET}]{{{_LENGTH}}}"


def new_id(prefix: str, milliseconds: int | None = None) -> str:
    if milliseconds is None:
        milliseconds = time.time_ns() // 1_000_000
    return _encode(prefix, milliseconds << 80 | secrets.randbits(80))


def first_id_at(prefix: str, milliseconds: int) -> str:
    """The lowest id for a time: every id that was made earlier sorts before it, and no other."""
    return _encode(prefix, min(max(milliseconds, 0), 2**50 - 1) << 80)


def derived_id(prefix: str, content: bytes) -> str:
    """Makes an id from a hash of `content`.

    It has 130 bits, so nobody can find other content for a given id. These do not sort by time.
    """
    return _encode(prefix, int.from_bytes(hashlib.sha256(content).digest()))


def _encode(prefix: str, number: int) -> str:
    digits = (_ALPHABET[number >> shift & 31] for shift in range(5 * (_LENGTH - 1), -1, -5))
    return f"{prefix}_{''.join(digits)}"


def as_uuid(made_id: str) -> str:
    """Writes an id from `new_id` as a UUID, which has room for it until the year 10889."""
    number = sum(
        _ALPHABET.index(digit) << 5 * place for place, digit in enumerate(made_id[:-27:-1])
    )
    return str(uuid.UUID(int=number))


def from_uuid(prefix: str, text: str) -> str:
    """The id that `as_uuid` wrote as `text`. Any other text is returned as it is."""
    is_uuid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text)
    return _encode(prefix, uuid.UUID(text).int) if is_uuid else text


def is_id(text: str, prefix: str) -> bool:
    """Whether `text` has the form of an id, and so is safe as a file name."""
    return re.fullmatch(f"{prefix}_[{_ALPHABET}]{{{_LENGTH}}}", text) is not None


def as_dns_label(sandbox_id: str) -> str:
    """Writes a sandbox's id as `sbx-01j...`, since no wildcard certificate covers an underscore."""
    return sandbox_id.replace("_", "-")


def from_dns_label(name: str) -> str:
    """The id that `as_dns_label` wrote as `name`. Any other name is returned as it is."""
    return name.replace("-", "_") if re.fullmatch(DNS_LABEL_PATTERN, name) else name
