"""The asset cache. Each part is named by a hash of its inputs, made once, and whole or absent."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sandmesh_guest.assets.tools import SUITE, AssetError, architecture

# Part of every name, so that other layouts are never read.
_FORMAT = 1
MANIFEST = "digests.json"


@dataclass(frozen=True)
class Asset:
    """A root-owned, read-only file."""

    path: Path
    digest: str


@dataclass(frozen=True)
class Part:
    """One finished folder of the cache, and the digests of its files."""

    folder: Path
    digests: dict[str, str]

    def asset(self, name: str) -> Asset:
        return Asset(self.folder / name, self.digests[name])


@dataclass(frozen=True)
class PartSpec:
    """Says how to make one part of the cache."""

    name: str
    description: str
    # Everything that decides the result. Its `repr` is hashed.
    inputs: object
    # Fills an empty folder. The files directly in it become assets.
    build: Callable[[Path], None]
    needs_mib: int


def part_name(spec: PartSpec) -> str:
    key = hashlib.sha256(repr((_FORMAT, SUITE, architecture(), spec.inputs)).encode())
    return f"{spec.name}-{key.hexdigest()[:16]}"


def find_part(root: Path, spec: PartSpec) -> Part | None:
    """Returns a part if it is cached, and marks it as used."""
    folder = root / part_name(spec)
    mark_used(folder)
    return _load(folder)


def mark_used(folder: Path) -> None:
    """Keeps a folder of the cache from being pruned. Call it before reading the folder."""
    # Whoever cannot write to the cache may still use it.
    with contextlib.suppress(OSError), locked(folder, fcntl.LOCK_SH):
        os.utime(folder)


@contextlib.contextmanager
def locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def ensure_part(root: Path, spec: PartSpec, progress: Callable[[str], None]) -> Part:
    """Returns a cached part. If it is missing, makes it under a file lock."""
    if part := find_part(root, spec):
        return part
    folder = root / part_name(spec)
    if os.geteuid():
        raise AssetError(f"building {spec.description} needs root; run this with sudo")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f".{spec.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another build of {spec.description}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            return _load(folder) or _build(folder, spec, progress)
    except OSError as error:
        fix = "free some space, or set" if error.errno == errno.ENOSPC else "check it, or set"
        raise AssetError(
            f"cannot build {spec.description} in {root}: {error}; {fix} SANDMESH_CACHE"
        ) from error


def _load(folder: Path) -> Part | None:
    try:
        digests = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return Part(folder, digests) if all((folder / name).is_file() for name in digests) else None


def _build(folder: Path, spec: PartSpec, progress: Callable[[str], None]) -> Part:
    scratch = folder.with_name(f".{spec.name}.partial")
    for leftover in (scratch, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    free_mib = shutil.disk_usage(folder.parent).free >> 20
    if free_mib < spec.needs_mib:
        raise AssetError(
            f"building {spec.description} needs {spec.needs_mib} MiB in {folder.parent}, "
            f"which has {free_mib}; free some space, or set SANDMESH_CACHE"
        )
    progress(f"Building {spec.description}")
    started = time.monotonic()
    # Private until it is done: a half-built tree holds set-user-id programs.
    scratch.mkdir(mode=0o700)
    try:
        spec.build(scratch)
        digests = {path.name: _finalize(path) for path in scratch.iterdir() if path.is_file()}
        (scratch / MANIFEST).write_text(json.dumps(digests))
        _finalize(scratch / MANIFEST)
        scratch.chmod(0o755)
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    progress(f"Built {spec.description} in {time.monotonic() - started:.0f} s")
    return Part(folder, digests)


def _finalize(path: Path) -> str:
    """Makes a file read-only and durable, and returns its digest."""
    path.chmod(0o444)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
