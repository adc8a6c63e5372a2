"""The records that file calls return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sandmesh._convert import to_record
from sandmesh.v1 import files_pb2

Progress = Callable[[int, int | None], object]
"""Called with the bytes done, and the total if that is known. A retry may lower the count."""


@dataclass(frozen=True)
class FileInfo:
    """The metadata of a file, directory or link in a sandbox."""

    name: str
    path: str
    """Absolute."""
    type: Literal["file", "directory", "symlink", "fifo", "socket", "device"]
    size: int
    mode: int
    """Permissions, such as `0o644`."""
    modify_time: datetime | None
    uid: int
    gid: int
    owner: str
    group: str
    link_target: str
    etag: str
    """Changes when the file is written or replaced."""
    sha256: str
    """In hex. Set by `write`, and by `stat` with `checksum`."""


@dataclass(frozen=True)
class FileChange:
    """One change that a watch reports."""

    kind: Literal["created", "modified", "removed", "moved", "missed"]
    """After `"missed"`, changes may have gone unreported: look at `path` again."""
    path: str
    old_path: str = ""
    directory: bool = False


@dataclass(frozen=True)
class Transfer:
    """What `upload` or `download` did."""

    size: int
    """Bytes of files' content."""
    skipped: Sequence[str] = ()
    """FIFOs, devices and the like in a directory, which are not copied."""


def file_info(message: files_pb2.FileInfo, sha256: str = "") -> FileInfo:
    return to_record(
        FileInfo, message, mode=int(message.mode or "0", 8), sha256=sha256 or message.sha256
    )
