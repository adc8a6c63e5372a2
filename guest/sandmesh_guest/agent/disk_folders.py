"""Mounts folders straight from the writable disk, for what cannot live on the root's overlay.

That is swap files, and the upper folders of other overlays, such as a container's. Each folder
begins as a copy of the template's, since no overlay can share it.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from sandmesh_guest.agent import linux

# Where they are on the writable disk, and so on each layer of a template.
ON_DISK = "/folders"
FOR_USERS = "/mnt/disk"
_FOLDERS = (FOR_USERS, "/var/lib/docker", "/var/lib/containerd", "/var/lib/containers")


def mount_all(root: str, writable: str, layers: Sequence[str]) -> None:
    """`layers` are the template's, topmost first. Call it before entering `root`."""
    for folder in _FOLDERS:
        target, own = root + folder, writable + ON_DISK + folder
        # A link is the image's own arrangement, and would lead out of `root` here.
        if os.path.realpath(target) != target:
            continue
        inherited = next(filter(os.path.isdir, (each + ON_DISK + folder for each in layers)), None)
        if inherited and not os.path.isdir(own) and not _copy(inherited, own):
            raise SystemExit(f"sandmesh: the disk is too small for the template's {folder}")
        # On a disk that is full, the folder stays a part of the overlay, with its files.
        with suppress(OSError):
            if not os.path.lexists(target):
                os.makedirs(target)
                os.chmod(target, 0o1777 if folder == FOR_USERS else 0o755)
            if os.path.isdir(own) or (os.path.isdir(target) and _copy(target, own)):
                linux.mount(own, target, flags=linux.MS_BIND)


def _copy(source: str, target: str) -> bool:
    """Copies a folder with all its attributes, whole or not at all."""
    if not os.listdir(source):
        status = os.stat(source)
        os.makedirs(target)
        os.chown(target, status.st_uid, status.st_gid)
        os.chmod(target, status.st_mode)
        return True
    partial = f"{target}.partial"
    remove = ("/agent/busybox", "rm", "-rf", partial)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if linux.call(*remove) and linux.call("/usr/bin/cp", "-a", source, partial):
        os.sync()
        os.rename(partial, target)
        return True
    linux.call(*remove)
    return False
