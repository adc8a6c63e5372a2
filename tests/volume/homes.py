"""Homes on a disk of their own, with a real volume and no VMs."""

import contextlib
import hashlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from sandmesh_common.host.volume import VolumeFiles
from sandmesh_common.settings import Settings
from sandmesh_worker.storage.sparse import data_extents
from sandmesh_worker.volume import Volume, open_volume, tearing_down
from tests.support.host_disk import HostDisk, loop_devices

MIB = 1 << 20


class Home:
    def __init__(self, disk: HostDisk) -> None:
        self.disk = disk
        self.settings = Settings(home=disk.folder, worker_disk_reserve_mib=16)
        self.files = VolumeFiles(disk.folder)
        self.folder = self.files.mount_point
        self._opened: list[Volume] = []

    def open(self, **changes) -> Volume:
        """As a worker does at its start."""
        self._opened.append(open_volume(self.settings.model_copy(update=changes)))
        return self._opened[-1]

    def close(self) -> None:
        """As when the worker ends."""
        while self._opened:
            self._opened.pop().close()

    def down(self) -> None:
        self.close()
        with tearing_down(self.settings):
            pass
        assert not os.path.ismount(self.folder)
        assert not self.loop_devices()

    def cut_power(self) -> None:
        self.disk.shut_down()
        self.close()
        self.disk.unmount()
        self.disk.mount()

    def loop_devices(self) -> list[str]:
        return loop_devices(self.disk.folder)

    def weight(self) -> int:
        return self.files.image.stat().st_blocks * 512

    def check_filesystem(self) -> None:
        done = subprocess.run(["xfs_repair", "-n", "-f", self.files.image], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    @contextlib.contextmanager
    def worker(self, script: str, *wrapper: str) -> Iterator[subprocess.Popen]:
        """Runs `script` in another process, with `settings` and `open_volume`. Kills it after."""
        prelude = (
            "import os, sys\n"
            "from sandmesh_common.settings.worker import WorkerSettings\n"
            "from sandmesh_worker.volume import open_volume\n"
            "settings = WorkerSettings(home=sys.argv[1], worker_disk_reserve_mib=16)\n"
        )
        argv = [*wrapper, sys.executable, "-c", prelude + script, self.disk.folder]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.kill()


def write(path: Path, data: bytes, offset: int = 0) -> None:
    """Writes and flushes."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file)


def read_from_disk(path: Path) -> bytes:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


def describe(folder: Path) -> dict[str, tuple]:
    """All that a migration must keep, by path."""
    found, first_names = {}, {}
    for path in sorted(folder.rglob("*")):
        if (name := str(path.relative_to(folder))) == ".balloon":
            continue
        status, content = path.lstat(), None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with path.open("rb") as file:
                content = [status.st_size] + [
                    (each, hashlib.md5(os.pread(file.fileno(), each.length, each.offset)).digest())
                    for each in data_extents(file.fileno())
                ]
        owner = status.st_uid, status.st_gid
        link = first_names.setdefault(status.st_ino, name)
        found[name] = status.st_mode, owner, status.st_mtime_ns, status.st_rdev, link, content
    return found
