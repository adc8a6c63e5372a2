"""What a file operation's stream carries: records, each a kind and a length, then its bytes."""

import struct
from collections.abc import Mapping
from enum import IntEnum, StrEnum

HEADER = struct.Struct(">BI")
# The most content in one record. It is also the grain at which a run of zeros is noticed.
MAX_DATA_BYTES = 256 << 10
# A run of zeros costs its receiver time, so it is sent in parts, between which others can run.
MAX_ZERO_BYTES = 8 << 20
# A page of files whose names and link targets are all as long as they can be.
MAX_MESSAGE_BYTES = 3 << 20
ZEROS = bytes(MAX_DATA_BYTES)
# The extended attributes that callers may read and write. ext4 keeps a file's in one block.
ATTRIBUTE_PREFIX = "user."
MAX_ATTRIBUTE_BYTES = 4096


class Kind(IntEnum):
    """What a record holds: a protobuf message, file content or a run of zeros."""

    MESSAGE = 1
    DATA = 2
    # Stands for that many zero bytes, and has none itself. In a file they become a hole.
    ZEROS = 3


class Problem(StrEnum):
    """Failures that the kernel has no number for."""

    BAD_ARCHIVE = "BAD_ARCHIVE"
    BAD_USER = "BAD_USER"
    CHANGED = "CHANGED"
    KEY_REUSED = "KEY_REUSED"
    PAST_THE_END = "PAST_THE_END"
    SPECIAL_FILE = "SPECIAL_FILE"


def encode(kind: Kind, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def attribute_bytes(attributes: Mapping[str, str]) -> int:
    """The size of attributes whose names lack the prefix, as Linux stores them."""
    return sum(len(f"{ATTRIBUTE_PREFIX}{key}{value}".encode()) for key, value in attributes.items())


def is_zeros(data: bytes) -> bool:
    return ZEROS.startswith(data)
