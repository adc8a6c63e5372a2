"""A stack whose home is a loop-mounted ext4 of its own, which a test can fill or cut off."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.stack import HOMES, Stack, start_stack
from sandmesh_checks.harness.waiting import wait_until

# ext4 and XFS share both numbers.
_SHUTDOWN_IOCTL = 0x8004587D
_NO_LOG_FLUSH = 2


class HostDisk:
    """An ext4 image, mounted at `folder`."""

    def __init__(self, image: Path, folder: Path) -> None:
        self.image = image
        self.folder = folder

    def mount(self) -> None:
        _run("mount", "-o", "loop", self.image, self.folder)

    def unmount(self) -> None:
        """Also unmounts what is inside. It waits, since a killed process closes its files late."""
        for point in [*reversed(self._inner_mounts()), self.folder]:
            if point == self.folder:
                for device in loop_devices(self.folder):
                    subprocess.run(["losetup", "--detach", device], capture_output=True)
            wait_until(lambda point=point: _unmounted(point), f"{point} to be unmounted")
        wait_until(lambda: not loop_devices(self.image), "its loop device to be detached")

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    @contextlib.contextmanager
    def full(self, *, leaving: int = 0) -> Iterator[None]:
        """Takes all the free space but `leaving` bytes, as another program on the host would."""
        self.fill(leaving=leaving)
        try:
            yield
        finally:
            self.empty()

    def fill(self, *, leaving: int = 0) -> None:
        """Call it again to take what has been freed since."""
        self._require_mounted()
        with (self.folder / "filler").open("ab") as file:
            step = 1 << 30
            while step >= 4096:
                try:
                    if not leaving or self.free_bytes() - step >= leaving:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step)
                        continue
                except OSError:
                    pass
                step //= 2

    def empty(self) -> None:
        (self.folder / "filler").unlink(missing_ok=True)

    def shut_down(self) -> None:
        """Drops all that has not been flushed, here and in a volume inside. Mount it anew after."""
        self._require_mounted()
        for point in [*self._inner_mounts(on_own_files=True), self.folder]:
            descriptor = os.open(point, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.ioctl(descriptor, _SHUTDOWN_IOCTL, struct.pack("I", _NO_LOG_FLUSH))
            finally:
                os.close(descriptor)

    def _require_mounted(self) -> None:
        # Otherwise the folder is on the machine's own filesystem.
        assert _mounts().get(self.folder) in loop_devices(self.image), "the disk is not mounted"

    def _inner_mounts(self, *, on_own_files: bool = False) -> list[Path]:
        own = loop_devices(self.folder)
        return [
            point
            for point, source in _mounts().items()
            if self.folder in point.parents and (source in own or not on_own_files)
        ]


@contextlib.contextmanager
def host_disk(folder: Path, size: str = "5G", root_percent: int = 0) -> Iterator[HostDisk]:
    """Mounts a new, sparse disk at `folder`, and removes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="sandmesh-disk-", dir=HOMES) as scratch:
        disk = HostDisk(Path(scratch) / "image", folder)
        _run("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-m", root_percent, disk.image, size)
        disk.mount()
        try:
            yield disk
        finally:
            disk.unmount()


@contextlib.contextmanager
def stack_on_own_disk(
    env: Mapping[str, str] | None = None,
    *,
    size: str = "5G",
    root_percent: int = 0,
    up: bool = True,
) -> Iterator[tuple[Stack, HostDisk]]:
    """`start_stack` with its home on a `HostDisk`. Fails if a mount or a loop device is left."""
    with start_stack(env, up=False) as stack, host_disk(stack.home, size, root_percent) as disk:
        try:
            if up:
                stack.up()
            yield stack, disk
        except Exception as error:
            error.add_note(stack.log_tails())
            raise
        finally:
            disk.empty()
            stack.down("--force")
        left = [*leaks.everything(stack.settings), *loop_devices(stack.home)]
        assert not left, f"the stack left behind: {left}"


def cut_power(stack: Stack, disk: HostDisk) -> None:
    """Leaves the stack as a boot after a power cut finds it. `stack.up()` starts it again."""
    settings = stack.settings
    # First, so that no service lives to tell a client of the disk's errors.
    stopped: set[int] = set()
    while more := leaks.processes(settings).keys() - stopped:
        _signal(more, signal.SIGSTOP)
        stopped |= more
    disk.shut_down()
    wait_until(
        lambda: not _signal(set(leaks.processes(settings)), signal.SIGKILL), "every process to end"
    )
    disk.unmount()
    for name in leaks.interfaces(settings):
        _run("ip", "link", "delete", name)
    for table in leaks.nft_tables(settings):
        _run("nft", "delete", "table", *table.split())
    for point in reversed(leaks.mounts(settings)):
        _run("umount", "--lazy", point)
    for cgroup in leaks.cgroups(settings):
        wait_until(lambda cgroup=cgroup: _removed(cgroup), f"{cgroup} to empty")
    shutil.rmtree(settings.run_dir)
    disk.mount()


def loop_devices(path: Path) -> list[str]:
    """The loop devices whose file is `path`, or is below it."""
    listed = _run("losetup", "--json", "--list", "--output", "NAME,BACK-FILE") or "{}"
    return [
        device["name"]
        for device in json.loads(listed).get("loopdevices", [])
        if Path((device["back-file"] or "").removesuffix(" (deleted)")).is_relative_to(path)
    ]


def _mounts() -> dict[Path, str]:
    lines = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return {Path(point): source for source, point, *_ in lines}


def _unmounted(point: Path) -> bool:
    subprocess.run(["umount", point], capture_output=True)
    return point not in _mounts()


def _removed(cgroup: Path) -> bool:
    with contextlib.suppress(OSError):
        cgroup.rmdir()
    return not cgroup.exists()


def _signal(pids: set[int], number: int) -> set[int]:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return pids


def _run(*argv: object) -> str:
    return subprocess.run(list(map(str, argv)), check=True, capture_output=True, text=True).stdout
