"""Fills and clears a VM's jail, and connects to the sockets in it.

The VMM sees only `root`, and nothing found there is trusted once it has run.
"""

import asyncio
import errno
import os
import shutil
import socket
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.interface import MemoryImage, VmSpec
from sandmesh_worker.drivers.uids import recorded_uid
from sandmesh_worker.threads import in_own_thread

# Names inside the jail. Saved device state refers to them, so they are permanent.
KERNEL = "kernel"
INITRAMFS = "initramfs"
AGENT_DISK = "agent.disk"
TEMPLATE_DISK = "template.disk"
WRITABLE_DISK = "writable.disk"
DEVICE_STATE = "image.state"
MEMORY = "image.memory"
# In the order of /dev/vda, /dev/vdb and /dev/vdc.
DISKS = (AGENT_DISK, TEMPLATE_DISK, WRITABLE_DISK)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Jail:
    """One VM's folder on the host, the chroot inside it, and the user id that its VMM runs as."""

    folder: Path
    root: Path
    uid: int

    @property
    def console_pipe(self) -> Path:
        return self.folder / "console"

    @property
    def log_pipe(self) -> Path:
        return self.folder / "log"

    def populate(self, spec: VmSpec, image: MemoryImage | None) -> None:
        """Makes the chroot, and hard-links the disks and the kernel or the image into it."""
        self.root.mkdir(parents=True)
        self.root.chmod(0o755)
        shared = {AGENT_DISK: spec.agent_disk, TEMPLATE_DISK: spec.template_disk}
        if image is None:
            shared |= {KERNEL: spec.kernel, INITRAMFS: spec.initramfs}
        elif image.memory.stat().st_size == spec.memory_mib * limits.MIB:
            shared |= {DEVICE_STATE: image.device_state, MEMORY: image.memory}
        else:
            raise OSError(f"{image.memory} is not the memory of a {spec.memory_mib} MiB machine")
        for name, source in shared.items():
            _share(source, self.root / name)
        # The hard link outside the root is how `clear` finds the disk, whatever the VMM has done.
        for folder in (self.folder, self.root):
            _link(spec.writable_disk, folder / WRITABLE_DISK)
        _set_owner(self.folder / WRITABLE_DISK, self.uid)

    @contextmanager
    def open_image(self, size: int) -> Iterator[BinaryIO]:
        """Opens the memory image that the VM maps. The VMM can make no file that root owns."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(self.root / MEMORY, flags), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or (status.st_uid, status.st_size) != (0, size):
                raise OSError("its memory image was replaced")
            yield file

    @asynccontextmanager
    async def output(self, name: str) -> AsyncIterator[BinaryIO]:
        """Yields an empty file for the VMM to fill, opened before the VMM can swap it."""
        path = self.root / name
        # Freeing a large file takes long. One is here if a worker died during a save.
        remove = partial(path.unlink, missing_ok=True)
        await in_own_thread(remove)
        try:
            with open(path, "x+b") as file:
                os.fchmod(file.fileno(), 0o600)
                os.fchown(file.fileno(), self.uid, self.uid)
                yield file
        finally:
            await in_own_thread(remove)


def clear(folder: Path) -> None:
    """Gives the writable disk back to root and deletes the chroot. The VM's records stay."""
    disk = folder / WRITABLE_DISK
    with suppress(FileNotFoundError):
        # A later VM may have been given the same disk already.
        if disk.stat().st_uid == recorded_uid(folder):
            _set_owner(disk, 0)
    for child in folder.glob("*/"):
        shutil.rmtree(child)


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _short_path(path.parent) as folder:
            listener.bind(f"{folder}/{path.name}")
        listener.listen()
    except BaseException:
        listener.close()
        raise
    return listener


async def connect(path: Path) -> Streams:
    """Connects to a socket, but never through a link. Raises only `ConnectionError`."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with _short_path(path) as address:
            if not stat.S_ISSOCK(os.stat(address).st_mode):
                raise OSError("it is not a socket")
            # A Unix socket connects or fails at once.
            connection.connect(address)
    except OSError as error:
        connection.close()
        raise ConnectionRefusedError(f"cannot connect to {path.name}: {error}") from error
    return await asyncio.open_unix_connection(sock=connection, limit=limits.MAX_REPLY_BYTES)


@contextmanager
def _short_path(path: Path) -> Iterator[str]:
    """A socket's address holds 107 bytes, and a stack's home may be longer."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _share(source: Path, target: Path) -> None:
    status = source.stat()
    if status.st_uid != 0:
        raise OSError(f"{source} is shared between VMs, so root must own it")
    if status.st_mode & 0o066 != 0o044:
        source.chmod(0o444)
    _link(source, target)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve() if source.is_symlink() else source, target)
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise OSError(f"{source} must be on the same filesystem as {target.parent}") from error
        raise


def _set_owner(path: Path, uid: int) -> None:
    os.chown(path, uid, uid)
    path.chmod(0o600)
