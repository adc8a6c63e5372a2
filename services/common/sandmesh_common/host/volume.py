"""The files of a worker's volume, which the worker writes and `up` and `doctor` read."""

import errno
import fcntl
import tempfile
from pathlib import Path

from sandmesh_common.rpc import Service

_FICLONE = 0x40049409


class VolumeFiles:
    """The paths of one home's volume."""

    def __init__(self, home: Path) -> None:
        self.mount_point = (home / Service.WORKER).resolve()
        self.folder = home / "volume"
        self.image = self.folder / "worker.xfs"
        # The image, until it holds all that the mount point held and that has been removed.
        self.new_image = self.folder / "worker.xfs.new"
        # One line each: why the last worker made no volume, and how far a migration has come.
        self.reason = self.folder / "reason"
        self.progress = self.folder / "progress"


def read_line(path: Path) -> str:
    """The content of `reason` or `progress`. Empty if there is none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def has_reflinks(folder: Path, into: Path | None = None) -> bool:
    """Tries to clone an empty file within `folder`, or from it into another."""
    with (
        tempfile.TemporaryFile(dir=folder) as source,
        tempfile.TemporaryFile(dir=into or folder) as target,
    ):
        try:
            fcntl.ioctl(target, _FICLONE, source.fileno())
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL, errno.EXDEV):
                return False
            raise
    return True
