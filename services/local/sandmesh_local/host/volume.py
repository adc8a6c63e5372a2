"""Whether the worker's data has reflinks, and if not, why."""

import contextlib
import os
import shutil

from sandmesh_common.host.findings import Finding
from sandmesh_common.host.mounts import read_mounts
from sandmesh_common.host.volume import VolumeFiles, has_reflinks, read_line
from sandmesh_common.settings.worker import WorkerSettings

_SLOW = "suspends, forks and templates copy whole disks, since"
_RETRY = "a worker tries again at each start, such as after `sandmesh down` and `sandmesh up`"


def check_volume(settings: WorkerSettings) -> Finding:
    files = VolumeFiles(settings.home)
    if os.path.exists(files.folder) and not os.access(files.folder, os.X_OK):
        return Finding("volume", "warning", f"only root can see {files.folder}", "run it with sudo")
    if os.path.exists(files.image):
        return _check_image(files)
    if progress := read_line(files.progress):
        return Finding("volume", "ok", f"the worker is {progress}")
    folder = next(filter(os.path.exists, (files.mount_point, *files.mount_point.parents)))
    # Another user than root may be unable to try.
    with contextlib.suppress(OSError):
        if has_reflinks(folder):
            return Finding("volume", "ok", f"{folder} has reflinks, and needs no volume")
    if settings.worker_volume == "off":
        return Finding("volume", "warning", f"{_SLOW} SANDMESH_WORKER_VOLUME is off", "unset it")
    if not shutil.which("mkfs.xfs"):
        fix = "run `sudo apt-get install xfsprogs`"
        return Finding("volume", "warning", f"{_SLOW} mkfs.xfs is not installed", fix)
    if reason := read_line(files.reason):
        return Finding("volume", "warning", f"{_SLOW} {reason}", _RETRY)
    return Finding("volume", "ok", f"the worker will make an XFS volume in {files.folder}")


def _check_image(files: VolumeFiles) -> Finding:
    if any(mount.point == files.mount_point for mount in read_mounts()):
        try:
            files.mount_point.stat()
        except OSError as error:
            detail = f"the volume at {files.mount_point} has shut down ({error.strerror})"
            fix = "see `dmesg` for the cause, then run `sandmesh down --force` and `sandmesh up`"
            return Finding("volume", "failed", detail, fix)
    weight = files.image.stat().st_blocks * 512 >> 20
    return Finding("volume", "ok", f"the worker's data is in {files.image}, of {weight} MiB")
