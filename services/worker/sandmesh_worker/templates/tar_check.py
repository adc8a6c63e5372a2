"""The program that decompresses, checks and rewrites an untrusted tar. `tar_jobs` confines it.

It starts as root only to load its code, which may be in a folder that no other user can read. It
becomes an unprivileged user before it reads any input. It imports no more than `tar_jobs` mounts.
"""

import errno
import functools
import io
import json
import os
import posixpath
import sys
import tarfile
from typing import IO, Any

from sandmesh_worker.templates import tars

# Which of skopeo's transports reads an archive, by a file that it has. Newer `docker save`
# archives have both.
TRANSPORTS = {"manifest.json": "docker-archive", "oci-layout": "oci-archive"}


class Devices:
    """Recognises device nodes and hard links to them. They are left out: a guest has its own."""

    def __init__(self) -> None:
        self._names: set[int] = set()

    def has(self, member: tarfile.TarInfo) -> bool:
        is_link = member.islnk() and hash(member.linkname) in self._names
        if found := member.ischr() or member.isblk() or is_link:
            self._names.add(hash(member.name))
        else:
            self._names.discard(hash(member.name))
        return found


class LayerRules:
    """What one layer may hold."""

    def __init__(self) -> None:
        # Hashes, since an image chooses how many links it has and how long their names are.
        self._links: set[int] = set()
        self._devices = Devices()

    def keep(self, member: tarfile.TarInfo) -> bool:
        name = member.name
        for path in (name, member.linkname) if member.islnk() else (name,):
            folder = path
            while folder := posixpath.dirname(folder):
                if hash(folder) in self._links:
                    raise ValueError(f"{path[:200]!r} is reached through the link {folder[:200]!r}")
        if member.issym():
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
            if target.partition("/")[0] == "..":
                raise ValueError(f"the link {name[:200]!r} leads out of the tree")
            self._links.add(hash(name))
        if self._devices.has(member):
            # A whiteout, since it still replaces what an earlier layer has there.
            folder, base = posixpath.split(name)
            member.name = posixpath.join(folder, f".wh.{base}")
            member.type, member.linkname = tarfile.REGTYPE, ""
        return True


def _rewrite_archive(source: io.BufferedReader, target: IO[bytes], budget: tars.Budget) -> str:
    """Returns the name of the file that says what kind of archive it is."""
    rules, found = LayerRules(), set()

    def keep(member: tarfile.TarInfo) -> bool:
        found.update(TRANSPORTS.keys() & {member.name})
        member.uid = member.gid = 0
        member.mode, member.pax_headers = 0o700, {}
        return rules.keep(member)

    tars.rewrite(source, target, budget, keep)
    return next((name for name in TRANSPORTS if name in found), "")


class _Part(io.RawIOBase):
    """The next bytes of a file, as a file that ends after them."""

    def __init__(self, source: io.BufferedReader, size: int) -> None:
        self._source = source
        self._left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._source.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


def _join(
    parts: dict[str, int], source: io.BufferedReader, target: IO[bytes], budget: tars.Budget
) -> None:
    """Makes one tar of those that `source` has in a row. `parts` has their folders and sizes."""
    devices, start = Devices(), 0

    def keep(folder: str, member: tarfile.TarInfo) -> bool:
        member.name = posixpath.normpath(f"{folder}/{member.name}")
        if member.islnk():
            member.linkname = f"{folder}/{member.linkname}"
        return not devices.has(member)

    with tars.writing(target) as output:
        for folder, size in parts.items():
            source.seek(start)
            start += size
            part: io.BufferedReader[Any] = io.BufferedReader(_Part(source, size))
            try:
                tars.append(part, output, budget, functools.partial(keep, folder))
            except ValueError as error:
                raise ValueError(f"in the upload {folder}, {error}") from None


def _check(kind: str, source: io.BufferedReader, target: IO[bytes], budget: tars.Budget) -> str:
    if kind == "archive":
        return _rewrite_archive(source, target, budget)
    if kind == "layer":
        tars.rewrite(source, target, budget, LayerRules().keep)
    elif kind == "context" or tars.is_tar(source):
        devices = Devices()
        tars.rewrite(source, target, budget, lambda member: not devices.has(member))
    else:
        return ""
    return "tar"


def main(job: dict[str, Any]) -> dict[str, object]:
    os.setgroups([])
    os.setresgid(*[job["user"]] * 3)
    # This also takes every capability away.
    os.setresuid(*[job["user"]] * 3)
    budget = tars.Budget(**job["budget"])
    try:
        with open(job["source"], "rb") as source, open(job["target"], "wb") as target:
            if job["parts"]:
                _join(job["parts"], source, target, budget)
            found = "tar" if job["parts"] else _check(job["kind"], source, target, budget)
    except ValueError as error:
        return {"refusal": str(error)}
    except MemoryError:
        return {"refusal": "checking it takes too much memory"}
    except OSError as error:
        if error.errno == errno.EFBIG:
            return {"refusal": f"it unpacks to more than {budget.max_bytes >> 20} MiB"}
        return {"errno": error.errno or errno.EIO}
    return {"found": found, "bytes": budget.bytes, "files": budget.files}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
