"""Reads and writes what busybox's `tar` does not carry in a build's `COPY`.

That is files' extended attributes, and the folders above the copied files. A build runs this in its
guest. Input and output are JSON, with every path, name and value in hex, since any bytes may occur.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

# The others belong to the filesystem that a file is on.
KEPT_ATTRIBUTES = ("security.capability", "user.")

# A path, its mode, user and group, and its attributes.
Facts = tuple[str, int, int, int, dict[str, str]]


def describe(paths: Sequence[str]) -> list[Facts]:
    """The folders above the paths, and everything in them that has attributes."""
    found: dict[bytes, dict[str, str]] = {}
    for top in map(bytes.fromhex, paths):
        found |= {path: kept for path in _walk(top) if (kept := _attributes(path))}
        while (top := os.path.dirname(top)) != b"/":
            found[top] = _attributes(top)
    statuses = ((path, os.lstat(path)) for path in found)
    return [
        (path.hex(), status.st_mode & 0o7777, status.st_uid, status.st_gid, found[path])
        for path, status in statuses
    ]


def make_folders(folders: Sequence[Facts]) -> None:
    """Makes those that are missing. The others stay as they are."""
    for name, mode, uid, gid, _ in folders:
        if not os.path.isdir(path := bytes.fromhex(name)):
            os.mkdir(path)
            os.chown(path, uid, gid)
            os.chmod(path, mode)


def set_attributes(files: Sequence[Facts]) -> None:
    for name, *_, attributes in files:
        for key, value in attributes.items():
            os.setxattr(bytes.fromhex(name), bytes.fromhex(key), bytes.fromhex(value))


def _walk(top: bytes) -> Iterator[bytes]:
    yield top
    if not os.path.islink(top):
        for folder, folders, files in os.walk(top):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def _attributes(path: bytes) -> dict[str, str]:
    with suppress(OSError):
        return {
            os.fsencode(key).hex(): os.getxattr(path, key, follow_symlinks=False).hex()
            for key in os.listxattr(path, follow_symlinks=False)
            if key.startswith(KEPT_ATTRIBUTES)
        }
    return {}


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (describe, make_folders, set_attributes)}
    try:
        print(json.dumps(jobs[sys.argv[1]](json.load(sys.stdin))))
    except OSError as error:
        sys.exit(str(error))
