"""The build cache: the disk after each step, each imported image, and each cache mount."""

import json
import os
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from sandmesh_common.files import sync_path
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError, digest_of

_ENTRY, _DISK = "entry.json", "disk"


class Entry(Document):
    """The cached result of one step or image."""

    # A later step's key has this, so a step that is run again is followed by all the rest.
    id: str
    key: str
    size_bytes: int
    # For an image: the template that it became.
    template: str = ""
    # For a step that ended a build: the digest of the disk that was made of it.
    stacked: str = ""


def key_of(project_id: str, *inputs: object) -> str:
    """Hashes a step's inputs with its project, so that none can poison or probe another's."""
    return digest_of(json.dumps([project_id, *inputs], sort_keys=True).encode())


def surplus(
    entries: Iterable[tuple[Entry, float]], max_bytes: int, oldest_time: float
) -> list[Entry]:
    """Of entries and when each was last used, those that are too old or no longer fit."""
    unwanted, total = [], 0
    for entry, used in sorted(entries, key=lambda pair: pair[1], reverse=True):
        total += entry.size_bytes
        if total > max_bytes or used < oldest_time:
            unwanted.append(entry)
    return unwanted


class Cache:
    """Entries on disk, found by key and evicted by age and size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self._entries: dict[str, tuple[Entry, float]] = {}
        for path in folder.iterdir():
            try:
                entry = Entry.read(path / _ENTRY)
            except (DamagedError, NewerFormatError, FileNotFoundError):
                entry = None
            if entry and entry.id == path.name:
                self._entries[entry.id] = (entry, path.stat().st_mtime)
            else:
                shutil.rmtree(path)

    @property
    def templates(self) -> set[str]:
        return {entry.template for entry, _ in self._entries.values() if entry.template}

    def find(self, key: str) -> Entry | None:
        matches = [entry_id for entry_id, (entry, _) in self._entries.items() if entry.key == key]
        if not matches:
            return None
        entry, _ = self._entries[max(matches)]
        os.utime(self._folder / entry.id)
        self._entries[entry.id] = (entry, time.time())
        return entry

    def expire(self, entry: Entry) -> None:
        """Makes an entry the first to go. Builds that use it keep it until they end."""
        if entry.id in self._entries:
            self._entries[entry.id] = (entry, 0.0)

    def disk(self, entry: Entry) -> Path:
        return self._folder / entry.id / _DISK

    async def put(self, entry: Entry, disk: Path | None = None) -> None:
        """Adds or updates an entry, and moves its disk in."""
        folder = self._folder / entry.id

        def write() -> None:
            folder.mkdir(mode=0o700, exist_ok=True)
            if disk:
                sync_path(disk)
                disk.rename(self.disk(entry))
            entry.write(folder / _ENTRY)

        # Listed first, but not to be found, so that it is collected however this ends.
        self._entries.setdefault(entry.id, (entry.model_copy(update={"key": ""}), 0.0))
        await in_thread(write)
        self._entries[entry.id] = (entry, time.time())

    def retire(self, in_use: Collection[str], max_bytes: int, max_seconds: float) -> list[Path]:
        """Takes entries out of use at once, and returns their folders for the caller to remove."""
        retired = []
        for entry in surplus(self._entries.values(), max_bytes, time.time() - max_seconds):
            if entry.id not in in_use:
                del self._entries[entry.id]
                if (folder := self._folder / entry.id).exists():
                    retired.append(folder.rename(self._folder / f".retired-{entry.id}"))
        return retired
