"""Snapshots on a worker's own disk: named sets of objects that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from sandmesh_common.files import sync_path
from sandmesh_common.ids import new_id
from sandmesh_worker.storage.encryption import Reader


class Objects(Protocol):
    """Somewhere that a snapshot's objects can be read from: a folder or a bucket."""

    def open(self, snapshot_id: str, name: str) -> AbstractContextManager[Reader]:
        """Blocks, and raises `FileNotFoundError` for a missing snapshot or object."""


class Upload:
    """The objects of a snapshot that is being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with (self._folder / name).open("xb") as file:
            os.fchmod(file.fileno(), 0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())


class FolderStore:
    """One folder for each snapshot, committed and removed by renaming."""

    # What is being written or removed. One worker uses a folder, so it sweeps these at its start.
    _UNFINISHED = ".unfinished-"

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in root.glob(f"{self._UNFINISHED}*"):
            shutil.rmtree(leftover)

    @contextmanager
    def upload(self, snapshot_id: str) -> Iterator[Upload]:
        """Yields a new snapshot, which is durable after a clean exit, and otherwise removed."""
        folder = Path(tempfile.mkdtemp(prefix=self._UNFINISHED, dir=self._root))
        try:
            yield Upload(folder)
            sync_path(folder)
            folder = folder.rename(self._root / snapshot_id)
            sync_path(self._root)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def open(self, snapshot_id: str, name: str) -> BinaryIO:
        return (self._root / snapshot_id / name).open("rb")

    def list(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("snp_*"))

    def delete(self, snapshot_id: str) -> None:
        """Removes a snapshot. Safe to repeat."""
        if folder := self.retire(snapshot_id):
            shutil.rmtree(folder)

    def retire(self, snapshot_id: str) -> Path | None:
        """Takes a snapshot out at once, and returns its folder for the caller to remove."""
        try:
            return (self._root / snapshot_id).rename(self._root / new_id(self._UNFINISHED))
        except FileNotFoundError:
            return None
