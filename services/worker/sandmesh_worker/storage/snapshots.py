"""Snapshots on this worker's disk. Each is a folder of clones, complete by itself. All blocks.

A snapshot is committed before its checksums are made, so that a suspend need not read what the
guest wrote. Until it is *sealed* with them, it has the file `unsealed`.
"""

import math
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from sandmesh_common.files import sync_path
from sandmesh_common.host.volume import has_reflinks
from sandmesh_worker.documents import DamagedError, NewerFormatError
from sandmesh_worker.storage import log_files, sparse
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY, BootSnapshot
from sandmesh_worker.storage.checksums import Relative, Sums, sum_part
from sandmesh_worker.storage.folder_store import FolderStore
from sandmesh_worker.storage.manifest import (
    MANIFEST,
    NETWORK,
    OUTPUT,
    PARTS,
    Manifest,
    SnapshotReader,
    explained,
    read_manifest,
)
from sandmesh_worker.storage.packed_snapshot import PackedSnapshot

SUMS = ".sums"
UNSEALED = "unsealed"
# A part that was made or read this recently, and has not been written since, is not read again.
TRUST_SECONDS = 24 * 3600.0


@dataclass
class _Read:
    """When the chunks that a part hands down were last read, by it or by a descendant."""

    time: float = -math.inf


@dataclass
class _Seen:
    """When this process last knew a part to be whole, and its files' sizes and times then."""

    stamp: int | None = None
    time: float = -math.inf
    handed_down: _Read = field(default_factory=_Read)
    inherited: list[_Read] = field(default_factory=list)
    # So that the children of a fork read a part once between them.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Relatives:
    """The files of earlier snapshots that a new one may share blocks with, held open."""

    # Each file, its checksums, and when they were last seen to match.
    by_part: dict[str, list[tuple[BinaryIO, BinaryIO, _Read]]] = field(default_factory=dict)
    opened: ExitStack = field(default_factory=ExitStack)


class LocalSnapshot:
    """One snapshot's folder. It implements `SnapshotReader`."""

    def __init__(self, folder: Path, *, clones: bool) -> None:
        self.id = folder.name
        self.folder = folder
        self._clones = clones
        self._seen = {part: _Seen() for part in PARTS}

    @property
    def sealed(self) -> bool:
        return not (self.folder / UNSEALED).exists()

    def is_on_filesystem_of(self, other: Path) -> bool:
        return self.folder.stat().st_dev == other.stat().st_dev

    def manifest(self) -> Manifest:
        with explained(self.id, MANIFEST), (self.folder / MANIFEST).open("rb") as file:
            return read_manifest(file, self.id)

    def sums(self, part: str) -> Sums:
        with explained(self.id, part):
            return Sums.read(self.folder / f"{part}{SUMS}")

    def last_read(self, part: str) -> _Read:
        return self._seen[part].handed_down

    def trust(self) -> None:
        """Takes the files as they are now to be whole."""
        for part, seen in self._seen.items():
            seen.stamp = self._stamp(part)
            seen.time = seen.handed_down.time = time.monotonic()

    def check(self, *parts: str) -> None:
        """Raises `SNAPSHOT_CORRUPT` unless each part is as it was saved."""
        for part in parts:
            with (seen := self._seen[part]).lock, explained(self.id, part):
                stamp, now = self._stamp(part), time.monotonic()
                if not self.sealed:
                    if seen.stamp not in (None, stamp):
                        raise DamagedError("it was changed after it was saved")
                elif stamp != seen.stamp or now - seen.time > TRUST_SECONDS:
                    if sum_part(self.folder, part) != self.sums(part):
                        raise DamagedError("its checksum does not match")
                    seen.time = now
                    for read in (seen.handed_down, *seen.inherited):
                        read.time = now
                seen.stamp = stamp

    def seal(self, relatives: Relatives, stop: threading.Event) -> None:
        """Writes the checksums. A part that has been changed gets none, and so stays damaged."""
        for part, seen in self._seen.items():
            with suppress(FileNotFoundError):
                before = self._stamp(part)
                sums = sum_part(self.folder, part, _decode(relatives, part), stop)
                if self._stamp(part) == before and seen.stamp in (None, before):
                    sums.write(self.folder / f"{part}{SUMS}")
                    seen.inherited = [read for *_, read in relatives.by_part.get(part, ())]
                    oldest = min([time.monotonic(), *(read.time for read in seen.inherited)])
                    seen.stamp, seen.time, seen.handed_down.time = before, oldest, oldest
        if stop.is_set():
            raise CancelledError
        (self.folder / UNSEALED).unlink()
        sync_path(self.folder)

    def room_for(self, part: str) -> int:
        return 0 if self._clones else sparse.allocated_bytes(self.folder / part)

    def restore_memory(
        self, manifest: Manifest, boot_snapshot: BootSnapshot | None, folder: Path
    ) -> None:
        self.check(MEMORY, DEVICES)
        for part in (MEMORY, DEVICES):
            sparse.clone(self.folder / part, folder / part)

    def restore_disk(self, target: Path, size_mib: int) -> None:
        self.check(DISK)
        with explained(self.id, DISK):
            if (self.folder / DISK).stat().st_size != size_mib << 20:
                raise DamagedError("it does not have the sandbox's size")
        sparse.clone(self.folder / DISK, target)

    def restore_output(self, target: Path, *, running_only: bool = False) -> None:
        self.check(OUTPUT)
        # Threads that each make a thousand short calls mostly wait for the interpreter's lock.
        with self._seen[OUTPUT].lock:
            log_files.restore(self.folder / OUTPUT, target, open_only=running_only)

    def network_state(self) -> bytes:
        self.check(NETWORK)
        return (self.folder / NETWORK).read_bytes()

    def _stamp(self, part: str) -> int:
        path = self.folder / part
        files: Iterable[Path | os.DirEntry[str]] = os.scandir(path) if part == OUTPUT else [path]
        found = ((file.name, file.stat()) for file in files)
        return hash(frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in found))


class Snapshots:
    """Commits and opens the snapshots in a `FolderStore`."""

    def __init__(self, store: FolderStore, home: Path) -> None:
        self.store = store
        self.clones = has_reflinks(store.root, into=home)
        self._open: dict[str, LocalSnapshot] = {}

    def local(self, snapshot_id: str) -> LocalSnapshot:
        new = LocalSnapshot(self.store.root / snapshot_id, clones=self.clones)
        return self._open.setdefault(snapshot_id, new)

    def reader(self, snapshot_id: str) -> SnapshotReader:
        folder = self.store.root / snapshot_id
        if any((folder / name).exists() for name in (UNSEALED, *(p + SUMS for p in PARTS))):
            return self.local(snapshot_id)
        return PackedSnapshot(snapshot_id, lambda name: (folder / name).open("rb"))

    def relatives(self, snapshot_ids: Iterable[str]) -> Relatives:
        """Opens those that are sealed, since they may be deleted before they are needed."""
        found = Relatives()
        for snapshot_id in snapshot_ids:
            for part in (DISK, MEMORY):
                path = self.store.root / snapshot_id / part
                with suppress(FileNotFoundError):
                    sums = found.opened.enter_context(path.with_suffix(SUMS).open("rb"))
                    file = found.opened.enter_context(path.open("rb", buffering=0))
                    read = self.local(snapshot_id).last_read(part)
                    found.by_part.setdefault(part, []).append((file, sums, read))
        return found

    def commit(self, manifest: Manifest, draft: Path, *, sealed: bool = False) -> LocalSnapshot:
        """Makes a draft durable, with its manifest."""
        (draft / MANIFEST).write_bytes(manifest.encode())
        if not sealed:
            (draft / UNSEALED).touch()
        # A log with a third name was flushed for an earlier snapshot.
        sparse.flush([*log_files.with_links(draft / OUTPUT, at_most=2), *draft.iterdir(), draft])
        self.store.commit(draft, manifest.id)
        (snapshot := self.local(manifest.id)).trust()
        return snapshot

    def retire(self, snapshot_id: str) -> Path | None:
        """Takes a snapshot out at once, and returns its folder for the caller to remove."""
        self._open.pop(snapshot_id, None)
        return self.store.retire(snapshot_id)


def _decode(relatives: Relatives, part: str) -> list[Relative]:
    decoded = []
    for file, sums, _ in relatives.by_part.get(part, ()):
        sums.seek(0)
        with suppress(DamagedError, NewerFormatError):
            decoded.append(Relative(file.fileno(), Sums.decode(sums.read()).files[part].digests()))
    return decoded
