"""Mounts folders straight from the writable disk, for what cannot live on the root's overlay.

That is swap files, and the upper folders of other overlays, such as a container's. On a new disk
each begins as a copy of the template's, since no overlay can share it.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from sandmesh_guest.agent import linux
from sandmesh_guest.system_files import list_folder

# Where they are on the writable disk, and so on each layer of a template.
ON_DISK = "/folders"
FOR_USERS = "/mnt/disk"
FOR_CONTAINERS = ("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers")

# Those whose mount covers no file of the root's.
_covering_nothing: set[str] = set()


def mount_all(root: str, writable: str, layers: Sequence[str], *, new_disk: bool) -> None:
    """`layers` are the template's, topmost first. Call it before entering `root`."""
    for folder in (FOR_USERS, *FOR_CONTAINERS):
        target, own = root + folder, writable + ON_DISK + folder
        # A link is the image's own arrangement, and would lead out of `root` here.
        if os.path.realpath(target) != target:
            continue
        source = _newest(folder, [writable, *layers]) or target
        # A disk in use keeps its files on the overlay: a copy might not fit, or end in time.
        if source != own and list_folder(source) and not (new_disk and _copy(source, own)):
            if source != target:
                raise SystemExit(f"sandmesh: the disk is too small for the template's {folder}")
            continue
        # The disk may be full.
        with suppress(OSError):
            if not os.path.lexists(target):
                os.makedirs(target)
                os.chmod(target, 0o1777 if folder == FOR_USERS else 0o755)
            if not os.path.isdir(own):
                _make_like(target, own)
            if not os.listdir(target):
                _covering_nothing.add(folder)
            linux.mount(own, target, flags=linux.MS_BIND)


def unmount_empty(folders: Sequence[str]) -> None:
    for folder in _covering_nothing.intersection(folders):
        with suppress(OSError):
            if not os.listdir(folder):
                linux.unmount(folder)


def _newest(folder: str, disks: Sequence[str]) -> str | None:
    """The latest disk's copy of a folder, or None if the overlay has the latest."""
    for disk in disks:
        copy = disk + ON_DISK + folder
        if list_folder(f"{disk}/upper{folder}") and not list_folder(copy):
            return None
        if os.path.isdir(copy):
            return copy
    return None


def _make_like(model: str, path: str) -> None:
    status = os.stat(model)
    os.makedirs(path)
    os.chown(path, status.st_uid, status.st_gid)
    os.chmod(path, status.st_mode)


def _copy(source: str, target: str) -> bool:
    """Copies a folder with all its attributes, or leaves nothing."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if linux.call("/usr/bin/cp", "-a", source, target):
        return True
    linux.call("/agent/busybox", "rm", "-rf", target)
    return False
