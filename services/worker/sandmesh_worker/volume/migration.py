"""Copies the worker's folder into a new volume, with holes, hard links, owners, modes and times."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from sandmesh_worker.storage.sparse import data_extents
from sandmesh_worker.volume import balloon, limits


def walk(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Everything below `folder`, each folder before what it holds. It follows no link."""
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            # The files may be a copy of another volume's.
            if path == folder / balloon.NAME:
                continue
            status = path.lstat()
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending.append(path)


def measure(folder: Path) -> int:
    """The room that a copy needs: a block for each inode, and each file's blocks once."""
    blocks = {status.st_ino: status.st_blocks for _, status in walk(folder)}
    return sum(blocks.values()) * 512 + len(blocks) * limits.BLOCK_BYTES


def copy_tree(source: Path, target: Path, on_copied: Callable[[int], None]) -> None:
    """Copies what is below `source` into `target`, and calls `on_copied` after each step."""
    folders: list[tuple[Path, Path, os.stat_result]] = []
    linked: dict[int, Path] = {}
    for path, status in walk(source):
        copy = target / path.relative_to(source)
        if stat.S_ISDIR(status.st_mode):
            copy.mkdir()
            folders.append((path, copy, status))
        elif status.st_ino in linked:
            os.link(linked[status.st_ino], copy, follow_symlinks=False)
        else:
            if stat.S_ISREG(status.st_mode):
                _copy_data(path, copy, on_copied)
            elif stat.S_ISLNK(status.st_mode):
                copy.symlink_to(os.readlink(path))
            else:
                os.mknod(copy, status.st_mode, status.st_rdev)
            _copy_metadata(path, copy, status)
            if status.st_nlink > 1:
                linked[status.st_ino] = copy
        on_copied(limits.BLOCK_BYTES)
    # Last, since each new entry changes its folder's time.
    for path, copy, status in folders:
        _copy_metadata(path, copy, status)


def _copy_data(source: Path, target: Path, on_copied: Callable[[int], None]) -> None:
    """Keeps zeros as zeros and holes as holes, which differ in a file of changed pages."""
    with source.open("rb", buffering=0) as reader, target.open("xb", buffering=0) as writer:
        writer.truncate(os.fstat(reader.fileno()).st_size)
        for extent in data_extents(reader.fileno()):
            offset, end = writer.seek(extent.offset), extent.offset + extent.length
            while offset < end:
                step = min(end - offset, limits.COPY_STEP_BYTES)
                if not (copied := os.sendfile(writer.fileno(), reader.fileno(), offset, step)):
                    raise OSError(errno.EIO, f"{source} shrank while it was copied")
                offset += copied
                # Or the last flush would have gigabytes to write, with no progress to show.
                if copied == limits.COPY_STEP_BYTES:
                    os.fdatasync(writer)
                on_copied(copied)


def _copy_metadata(source: Path, target: Path, status: os.stat_result) -> None:
    # First, since a change of owner clears the setuid bit.
    os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    shutil.copystat(source, target, follow_symlinks=False)
