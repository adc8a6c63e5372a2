"""Mounts the disks of a comparison, so that nothing on them can run or be opened as a device."""

import fcntl
import os
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress

from sandmesh_guest.agent import linux
from sandmesh_guest.changes.walk import DamageError
from sandmesh_guest.v1.comparison_pb2 import Job

_INERT = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC | linux.MS_NOATIME
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LOOP_CONFIG = struct.Struct("=II24xQQ12xI240x")
_AUTOCLEAR, _DIRECT_IO = 4, 16


def attach(device: int, place: Job.Place) -> int:
    """Opens a loop device over a part of `device`."""
    with open("/dev/loop-control", "rb", buffering=0) as control:
        loop = os.open(f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}", os.O_RDWR)
    config = _LOOP_CONFIG.pack(device, 0, place.offset, place.size, _AUTOCLEAR | _DIRECT_IO)
    fcntl.ioctl(loop, _LOOP_CONFIGURE, config)
    return loop


def mount_disk(loop: int, target: str, *, replay: bool) -> None:
    """Mounts a filesystem read-only. Replaying its journal still writes to it."""
    # The superblock may ask for a panic.
    options = "errors=continue" if replay else "errors=continue,noload"
    linux.mount(f"/proc/self/fd/{loop}", target, "ext4", _INERT | linux.MS_RDONLY, options)


def upper_of(disk: str) -> str:
    """The folder of a writable disk that lies over the template."""
    with suppress(OSError):
        if stat.S_ISDIR(os.lstat(upper := f"{disk}/upper").st_mode):
            return upper
    raise DamageError("the folder that holds its root is gone")


def mount_root(target: str, lower: Sequence[str], scratch: str = "") -> None:
    """Lays folders over one another, topmost first. Writes go to `scratch`, if there is one."""
    options = f"lowerdir={':'.join(lower)},redirect_dir=on"
    if scratch:
        for name in ("upper", "work"):
            os.makedirs(f"{scratch}/{name}")
        options += f",upperdir={scratch}/upper,workdir={scratch}/work"
    linux.mount("overlay", target, "overlay", _INERT, options)


class KernelLog:
    """Notices the damage that ext4 only logs, such as a block of a folder that it skips."""

    def __init__(self) -> None:
        self._log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._log, 0, os.SEEK_END)

    def check(self) -> None:
        while True:
            try:
                line = os.read(self._log, 8192).decode(errors="replace")
            except BlockingIOError:
                return
            except BrokenPipeError:
                raise DamageError("it has too many faults to log") from None
            if (message := line.partition(";")[2]).startswith("EXT4-fs error"):
                raise DamageError(message.partition("): ")[2].partition("\n")[0])
