"""Reads and writes a file's extended attributes in the `user.` namespace, named without it."""

import os
from collections.abc import Mapping
from contextlib import suppress

from sandmesh_guest.records import ATTRIBUTE_PREFIX, MAX_ATTRIBUTE_BYTES


def read(path: str) -> dict[str, str]:
    """Those that are text, as many as fit the limit. A file that cannot be read has none."""
    found, room = {}, MAX_ATTRIBUTE_BYTES
    with suppress(OSError):
        for name in os.listxattr(path):
            if name.startswith(ATTRIBUTE_PREFIX):
                value = os.getxattr(path, name)
                with suppress(UnicodeError):
                    if (size := len(name.encode()) + len(value)) <= room:
                        found[name.removeprefix(ATTRIBUTE_PREFIX)] = value.decode()
                        room -= size
    return found


def write(descriptor: int, attributes: Mapping[str, str]) -> None:
    for name, value in attributes.items():
        os.setxattr(descriptor, ATTRIBUTE_PREFIX + name, value.encode())
