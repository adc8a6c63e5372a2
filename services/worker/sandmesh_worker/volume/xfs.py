"""Makes, mounts and grows XFS."""

import errno
import fcntl
import os
import re
import struct
import subprocess
from pathlib import Path

from sandmesh_common.confinement import linux
from sandmesh_worker.volume import limits

_GEOMETRY, _GROW_DATA, _FREE_SPARE_BLOCKS = 0x80705864, 0x4010586E, 0x8080583A
_GET_ATTRIBUTES, _SET_ATTRIBUTES = 0x801C581F, 0x401C5820
# Of `xfs_fsop_geom_v1`, the share of inodes and the count of blocks.
_GEOMETRY_FIELDS = struct.Struct("=28xIQ72x")
# Of `fsxattr`, the flags, three fields that stay as they are, and the hint for copies on write.
_ATTRIBUTES = struct.Struct("=I12sI8x")
_NO_DEFRAGMENTING, _HAS_COW_HINT = 0x2000, 0x1_0000
# Features that later releases of mkfs.xfs turn on, and that Linux 5.15 cannot mount. Each is
# listed with the first release that knows its option.
_NEWER_FEATURES = (
    ((5, 19), ("-i", "nrext64=0")),
    ((6, 10), ("-i", "exchange=0", "-n", "parent=0")),
    ((6, 13), ("-m", "metadir=0")),
)


def group_bytes(host_bytes: int) -> int:
    """The size of an allocation group, for a volume that may grow to fill `host_bytes`."""
    least, most = limits.GROUP_BYTES
    return min(
        max(host_bytes // limits.GROUPS_TO_FILL_HOST // limits.GIB * limits.GIB, least), most
    )


def mkfs_options(version: tuple[int, ...], group: int) -> list[str]:
    return [
        *("-q", "-K", "-L", "sandmesh"),
        *("-b", f"size={limits.BLOCK_BYTES}", "-s", f"size={limits.BLOCK_BYTES}"),
        # With a reverse map, XFS refuses to clone a file that lies in a full allocation group.
        *("-m", "reflink=1,rmapbt=0"),
        *("-d", f"agsize={group}", "-l", f"size={group // limits.LOG_DIVISOR}"),
        *(word for since, words in _NEWER_FEATURES if version >= since for word in words),
    ]


def make(mkfs: Path, image: Path, group: int) -> None:
    """Makes a sparse image of the least size that has allocation groups of `group` bytes."""
    image.touch(mode=0o600, exist_ok=False)
    # mkfs.xfs insists on a second group, and puts the log there.
    os.truncate(image, group + 2 * group // limits.LOG_DIVISOR)
    version = tuple(map(int, re.findall(r"\d+", _run(mkfs, "-V"))[:2]))
    _run(mkfs, *mkfs_options(version, group), image)


def _run(*argv: Path | str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(errno.EIO, "mkfs.xfs failed: " + done.stderr.strip().partition("\n")[0])
    return done.stdout


def mount_detached(device: Path) -> int:
    """Mounts a device at no path yet. If it is mounted anywhere, this is the same filesystem."""
    # A restored copy of a home has the UUID of its original.
    return linux.new_mount("xfs", device, ("nouuid",), linux.NO_SETUID)


def size_bytes(root: int) -> int:
    return _geometry(root)[1] * limits.BLOCK_BYTES


def grow(root: int, size: int) -> None:
    request = struct.pack("=QI4x", size // limits.BLOCK_BYTES, _geometry(root)[0])
    fcntl.ioctl(root, _GROW_DATA, request)


def _geometry(root: int) -> tuple[int, int]:
    return _GEOMETRY_FIELDS.unpack(fcntl.ioctl(root, _GEOMETRY, bytes(_GEOMETRY_FIELDS.size)))


def finish_freeing(root: int) -> None:
    """Frees the blocks of deleted files and of unused preallocations now, and not later."""
    fcntl.ioctl(root, _FREE_SPARE_BLOCKS, struct.pack("=I124x", 1))


def copy_single_blocks(folder: int) -> None:
    """Makes a write to a clone take one block, and not 32, in all that is made below `folder`."""
    _set_attributes(folder, _HAS_COW_HINT, limits.BLOCK_BYTES)


def pin(file: int) -> None:
    """Keeps `xfs_fsr` from moving a file's blocks."""
    _set_attributes(file, _NO_DEFRAGMENTING, 0)


def _set_attributes(file: int, flag: int, cow_hint: int) -> None:
    flags, kept, _ = _ATTRIBUTES.unpack(fcntl.ioctl(file, _GET_ATTRIBUTES, bytes(_ATTRIBUTES.size)))
    if not flags & flag:
        fcntl.ioctl(file, _SET_ATTRIBUTES, _ATTRIBUTES.pack(flags | flag, kept, cow_hint))
