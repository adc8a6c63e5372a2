"""Folders of snapshots on a worker's own disk, which appear and go whole or not at all."""

import shutil
import tempfile
from pathlib import Path

from sandmesh_common.files import sync_path
from sandmesh_common.ids import new_id

# What is being written or removed. One worker uses a folder, so it sweeps these at its start.
_UNFINISHED = ".unfinished-"


class FolderStore:
    """One folder for each snapshot, committed and removed by renaming."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in root.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover)

    def draft(self) -> Path:
        """Makes an empty folder, for the caller to commit or remove."""
        return Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.root))

    def commit(self, draft: Path, snapshot_id: str) -> None:
        """Makes a flushed draft a snapshot. After a failure it is still a draft."""
        folder = draft.rename(self.root / snapshot_id)
        try:
            sync_path(self.root)
        except OSError:
            folder.rename(draft)
            raise

    def list(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("snp_*"))

    def retire(self, snapshot_id: str) -> Path | None:
        """Takes a snapshot out at once, and returns its folder for the caller to remove."""
        try:
            return (self.root / snapshot_id).rename(self.root / new_id(_UNFINISHED))
        except FileNotFoundError:
            return None
