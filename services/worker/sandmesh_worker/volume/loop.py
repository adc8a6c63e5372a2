"""Attaches an image to a loop device, and never to two.

A device detaches itself when its last user goes. It holds a lock on the image until then, so the
kernel keeps that record, whichever processes or mount namespaces have ended since.
"""

import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sandmesh_worker.volume import limits

_GET_STATUS, _SET_CAPACITY, _CONFIGURE, _GET_FREE = 0x4C05, 0x4C07, 0x4C0A, 0x4C82
_AUTOCLEAR, _DIRECT_IO = 4, 16
# Of `loop_info64`, the file's device and inode. Of `loop_config`, the file, block size and flags.
_STATUS = struct.Struct("=QQ216x")
_CONFIG = struct.Struct("=II52xI240x")
_CONTROL, _CONTROL_NUMBER = Path("/dev/loop-control"), os.makedev(10, 237)
_DEVICES = Path("/sys/block")


class LoopDevice:
    """An open loop device, which stays attached at least until `close`."""

    def __init__(self, name: str, access: int = os.O_RDONLY) -> None:
        major, minor = map(int, (_DEVICES / name / "dev").read_text().split(":"))
        self.path = Path("/dev", name)
        self.number = os.makedev(major, minor)
        self.descriptor = _open_node(self.path, stat.S_IFBLK, self.number, access)

    def reads(self, image: os.stat_result) -> bool:
        status = fcntl.ioctl(self.descriptor, _GET_STATUS, bytes(_STATUS.size))
        return _STATUS.unpack(status) == (image.st_dev, image.st_ino)

    def follow_size(self) -> None:
        """Makes the device as large as its image now is."""
        fcntl.ioctl(self.descriptor, _SET_CAPACITY)

    def close(self) -> None:
        os.close(self.descriptor)


def attach(image: Path) -> LoopDevice:
    """Opens the image's loop device, and attaches one if it has none."""
    deadline = time.monotonic() + limits.RELEASE_SECONDS
    while True:
        if device := find(image):
            return device
        with _locked(image) as descriptor:
            if descriptor is not None:
                return _attach_new(descriptor)
        # Its last device is detaching.
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "it is attached to a loop device that cannot be opened")
        time.sleep(limits.POLL_SECONDS)


def find(image: Path) -> LoopDevice | None:
    """Opens the image's loop device, if it has one."""
    status = image.stat()
    for backing in _DEVICES.glob("loop*/loop/backing_file"):
        device = None
        # It may detach at any moment.
        with suppress(OSError):
            # The rest of the path is as the mount namespace that attached it saw it.
            if os.fsdecode(backing.read_bytes()).endswith(f"/{image.name}\n"):
                device = LoopDevice(backing.parts[-3])
                if device.reads(status):
                    return device
        if device:
            device.close()
    return None


def wait_until_detached(image: Path) -> bool:
    """Returns whether the image lost its loop device in time."""
    deadline = time.monotonic() + limits.RELEASE_SECONDS
    while time.monotonic() < deadline:
        with _locked(image) as descriptor:
            if descriptor is not None:
                return True
        time.sleep(limits.POLL_SECONDS)
    return False


@contextmanager
def _locked(image: Path) -> Iterator[int | None]:
    """Opens and locks the image. Yields `None` if a loop device has the lock."""
    with image.open("r+b", buffering=0) as file:
        descriptor: int | None = file.fileno()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            descriptor = None
        yield descriptor


def _attach_new(image: int) -> LoopDevice:
    # The kernel drops the flag for direct I/O where the host's filesystem has none.
    config = _CONFIG.pack(image, limits.BLOCK_BYTES, _AUTOCLEAR | _DIRECT_IO)
    with open(_open_node(_CONTROL, stat.S_IFCHR, _CONTROL_NUMBER), "rb", buffering=0) as control:
        for _ in range(limits.ATTACH_ATTEMPTS):
            name = f"loop{fcntl.ioctl(control, _GET_FREE)}"
            try:
                with closing(LoopDevice(name, os.O_RDWR)) as device:
                    fcntl.ioctl(device.descriptor, _CONFIGURE, config)
                    # A hardened kernel mounts no device that is open for writing.
                    return LoopDevice(name)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.ENXIO):
                    raise
            time.sleep(limits.POLL_SECONDS)
    raise OSError(errno.EBUSY, "no loop device is free")


def _open_node(path: Path, kind: int, number: int, access: int = os.O_RDONLY) -> int:
    # A container's /dev has only the devices that existed when it started.
    if not path.exists():
        with suppress(FileExistsError):
            os.mknod(path, kind | 0o600, number)
    return os.open(path, access)
