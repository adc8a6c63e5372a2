"""Makes a home's volume, and moves into it whatever the worker's folder holds.

1. The data is copied into a new image, and flushed. Until the next step, the image is scrap.
2. One rename commits: the folder's `worker.json` becomes a marker that older releases refuse.
3. The old data is removed, and the image gets its final name.
"""

import errno
import os
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

import structlog

from sandmesh_common.files import sync_path, write_atomically
from sandmesh_common.host.volume import VolumeFiles
from sandmesh_worker.documents import DamagedError, Document
from sandmesh_worker.drivers.host import find_program
from sandmesh_worker.drivers.jails import running_drivers
from sandmesh_worker.volume import limits, loop, migration, mounts, xfs
from sandmesh_worker.volume.image import ImageVolume
from sandmesh_worker.volume.interface import Volume, VolumeError, available_bytes

log = structlog.get_logger()

RECORD_NAME = "worker.json"


class NotNowError(Exception):
    """No volume can be made at this start. The message says why, and what to do."""


class Marker(Document):
    """Lies beneath the mount point, in the place of the worker's record."""

    # Far above the record's, so that a release without volumes refuses the home.
    FORMAT: ClassVar[int] = 1000

    note: str = "The worker's data is in ../volume/worker.xfs, which the worker mounts here."


def is_marked(folder: Path) -> bool:
    try:
        data = (folder / RECORD_NAME).read_bytes()
        return Marker.decode(data).encode() == data
    except (FileNotFoundError, DamagedError):
        return False


def mark(files: VolumeFiles) -> None:
    # Written elsewhere first, so that a crash leaves nothing new among the old data.
    Marker().write(files.folder / RECORD_NAME)
    (files.folder / RECORD_NAME).rename(files.mount_point / RECORD_NAME)
    sync_path(files.mount_point)


def create(files: VolumeFiles, keep_host_bytes: int, stop: threading.Event) -> ImageVolume:
    """Takes all three steps. After a `NotNowError`, the folder is as it was."""
    try:
        volume = _fill_new_image(files, keep_host_bytes, stop)
    except OSError as error:
        raise NotNowError(f"a volume cannot be made: {_describe(error)}") from error
    with ExitStack() as on_failure:
        on_failure.callback(volume.close)
        mark(files)
        finish(files)
        on_failure.pop_all()
    return volume


def finish(files: VolumeFiles) -> None:
    """Takes the last step. It is safe to repeat."""
    for path in files.mount_point.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != RECORD_NAME:
            path.unlink()
    sync_path(files.mount_point)
    files.progress.unlink(missing_ok=True)
    files.new_image.rename(files.image)
    sync_path(files.folder)


def discard(files: VolumeFiles) -> None:
    """Removes a new image that was never committed."""
    files.progress.unlink(missing_ok=True)
    if files.new_image.exists():
        # The host gets its room back only once no loop device has it open.
        loop.wait_until_detached(files.new_image)
        files.new_image.unlink()


def _fill_new_image(files: VolumeFiles, keep_host_bytes: int, stop: threading.Event) -> ImageVolume:
    folder, mkfs = files.mount_point, _check_host(files)
    group, size = xfs.group_bytes(Volume(folder).total_bytes()), migration.measure(folder)
    slack = size + limits.STOPPED_SLACK_BYTES
    # The log, as much again for XFS's reserves, and the index of the data.
    needed = slack + 2 * group // limits.LOG_DIVISOR + size // 100 + keep_host_bytes
    if (free := available_bytes(files.folder)) < needed:
        raise NotNowError(
            f"a volume for the {size >> 20} MiB in {folder} needs {needed >> 20} MiB free while it"
            f" is made, and the disk has {free >> 20} MiB"
        )
    with ExitStack() as on_failure:
        on_failure.callback(discard, files)
        xfs.make(mkfs, files.new_image, group)
        volume = ImageVolume(folder, files.new_image)
        on_failure.callback(volume.close)
        volume.root.chmod(0o700)
        volume.back(new=True)
        volume.provide(slack, keep_host_bytes)
        # ZFS, for one, accepts `fallocate` and sets nothing aside.
        if files.new_image.stat().st_blocks * 512 < volume.free_bytes():
            raise OSError(errno.EOPNOTSUPP, "the home's filesystem cannot preallocate a file")
        if not volume.backed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        migration.copy_tree(folder, volume.root, _Progress(files, size, stop).advance)
        volume.flush()
        sync_path(files.folder)
        sync_path(files.folder.parent)
        on_failure.pop_all()
    return volume


def _check_host(files: VolumeFiles) -> Path:
    """Raises `NotNowError` unless a volume may be made. Returns the path of `mkfs.xfs`."""
    folder = files.mount_point
    if not (mkfs := find_program("mkfs.xfs")):
        raise NotNowError("mkfs.xfs, of the package xfsprogs, is not installed")
    if inner := mounts.at_or_below(folder):
        raise NotNowError(f"{inner[0]} is a mount point, and a volume would be on another disk")
    if folder.stat().st_dev != files.folder.stat().st_dev:
        raise NotNowError(f"{folder} is not on the filesystem of the home, where a volume would be")
    if running_drivers(folder / "vms", ignoring=""):
        raise NotNowError(f"VMs were still running from {folder} when the worker started")
    return mkfs


def _describe(error: OSError) -> str:
    if error.errno == errno.ENODEV and not error.filename:
        return "the kernel has no XFS"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)


class _Progress:
    """Publishes how much has been copied, and ends the copy when it is told to stop."""

    def __init__(self, files: VolumeFiles, total: int, stop: threading.Event) -> None:
        self._files, self._total, self._stop = files, total, stop
        self._copied = 0
        self._next_time = time.monotonic()

    def advance(self, size: int) -> None:
        if self._stop.is_set():
            raise VolumeError("the move into a volume was stopped, and starts again next time")
        self._copied += size
        if time.monotonic() < self._next_time:
            return
        self._next_time = time.monotonic() + limits.PROGRESS_SECONDS
        copied, total = min(self._copied, self._total) >> 20, self._total >> 20
        log.info("moving the worker's data into a volume", copied_mib=copied, total_mib=total)
        with suppress(OSError):
            line = f"moving its data into a volume: {copied} of {total} MiB"
            write_atomically(self._files.progress, line.encode(), durable=False)
