"""XFS in an image file, which takes room from the host before XFS can use it.

So a full host cannot fail one of XFS's writes, which would shut the whole filesystem down.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import structlog

from sandmesh_common.confinement import linux
from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.volume import limits, loop, xfs
from sandmesh_worker.volume.balloon import Balloon, allocate, unless_full
from sandmesh_worker.volume.interface import Volume, VolumeError, available_bytes

log = structlog.get_logger()


class ImageVolume(Volume):
    """A mounted image. It is at no path until `attach`, and until then ends with this process."""

    def __init__(self, folder: Path, image: Path) -> None:
        super().__init__(folder, "image")
        self._lock = threading.Lock()
        # Whether the image has every block that XFS may write.
        self.backed = False
        self._most_surplus = 0
        with ExitStack() as undo:
            self._device = loop.attach(image)
            undo.callback(self._device.close)
            self._image = os.open(image, os.O_RDWR)
            undo.callback(os.close, self._image)
            self._mount = xfs.mount_detached(self._device.path)
            undo.callback(os.close, self._mount)
            with self._naming_a_shutdown():
                self._root = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._mount)
                undo.callback(os.close, self._root)
                self._balloon = Balloon(self._root, self._image)
                undo.callback(self._balloon.close)
                xfs.copy_single_blocks(self._root)
            self._undo = undo.pop_all()

    @property
    def root(self) -> Path:
        """The volume's top folder, also before `attach`."""
        return Path(f"/proc/self/fd/{self._root}")

    def attach(self) -> None:
        """Mounts the volume at its folder, unless it is there."""
        if self.folder.stat().st_dev != self._device.number:
            linux.attach_tree(self._mount, self.folder)

    def free_bytes(self) -> int:
        return available_bytes(self._root) if self.backed else 0

    def host_free_bytes(self) -> int:
        return available_bytes(self._image)

    def provide(self, slack_bytes: int, keep_host_bytes: int) -> None:
        with self._changing(), unless_full():
            while self.backed and (lacking := slack_bytes - self.free_bytes()) > 0:
                spare = (self.host_free_bytes() - keep_host_bytes) // limits.MIB * limits.MIB
                size = min(lacking + -lacking % limits.PROVIDE_STEP_BYTES, spare)
                if size <= 0:
                    break
                if not self._balloon.deflate(size):
                    self._grow(size)

    def give_back(self, slack_bytes: int) -> None:
        while True:
            with self._changing():
                if not self._inflate(slack_bytes, limits.GIVE_BACK_STEP_BYTES):
                    return

    def shrink(self) -> None:
        """Leaves the image at about the weight of what it holds."""
        with self._changing():
            xfs.finish_freeing(self._root)
        self.give_back(limits.STOPPED_SLACK_BYTES)
        self.provide(limits.STOPPED_SLACK_BYTES, limits.STOPPED_SLACK_BYTES)
        with self._naming_a_shutdown():
            self.flush()

    def back(self, *, new: bool = False) -> None:
        """Allocates what the image lacks. `backed` then tells whether the host had the room."""
        with self._lock, self._naming_a_shutdown():
            if new:
                self._inflate(limits.STOPPED_SLACK_BYTES, xfs.size_bytes(self._root))
            self._repair()

    def flush(self) -> None:
        linux.sync_filesystem(self._root)
        os.fsync(self._image)

    def close(self) -> None:
        with self._lock:
            self._undo.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Takes the lock, and first repairs an image that was made sparse, as by `fstrim`."""
        with self._lock, self._naming_a_shutdown():
            # Unlike `statvfs`, this fails once XFS has shut down.
            os.fstat(self._root)
            surplus = self._surplus()
            if self.backed and surplus >= self._most_surplus - limits.SURPLUS_TOLERANCE_BYTES:
                self._most_surplus = max(self._most_surplus, surplus)
            else:
                self._repair()
            yield

    def _repair(self) -> None:
        size = xfs.size_bytes(self._root)
        # A crash may have interrupted a growth.
        if os.fstat(self._image).st_size > size:
            self._resize(size)
        backed = self._try_repair(size)
        if not backed:
            self._inflate(limits.CONTIGUOUS_BYTES, size)
            backed = self._try_repair(size)
        if self.backed and not backed:
            log.error("the volume's image was made sparse, and the host has no room to undo that")
        self.backed, self._most_surplus = backed, max(self._surplus(), 0)

    def _try_repair(self, size: int) -> bool:
        with unless_full():
            self._balloon.repair(size)
            return True
        return False

    def _inflate(self, slack: int, most: int) -> bool:
        """Gives back up to `most` of what is free beyond `slack`. Returns whether to go on."""
        slack = max(slack, limits.CONTIGUOUS_BYTES)
        size = min(available_bytes(self._root) - slack, most) // limits.MIB * limits.MIB
        if size <= 0:
            return False
        with unless_full():
            kept = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=self._root)
            try:
                allocate(kept, Extent(0, min(limits.CONTIGUOUS_BYTES, slack // 2)))
                self._balloon.inflate(size)
            finally:
                # The blocks of a file that is only closed are freed some time later.
                os.ftruncate(kept, 0)
                os.close(kept)
            return True
        return False

    def _grow(self, size: int) -> None:
        old = xfs.size_bytes(self._root)
        try:
            allocate(self._image, Extent(old, size))
        except OSError:
            self._resize(old)
            raise
        # XFS does not mount from a device that is smaller than it.
        os.fsync(self._image)
        self._device.follow_size()
        xfs.grow(self._root, old + size)

    def _resize(self, size: int) -> None:
        os.ftruncate(self._image, size)
        self._device.follow_size()

    def _surplus(self) -> int:
        """What the image and the balloon weigh beyond the volume's size: their indexes."""
        image = os.fstat(self._image)
        return image.st_blocks * 512 + self._balloon.size_bytes() - image.st_size

    @contextmanager
    def _naming_a_shutdown(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise VolumeError(
                f"the volume at {self.folder} has shut down after an I/O error, which `dmesg`"
                " names; correct that, and run `sandmesh down --force` and `sandmesh up`, or"
                " reboot a fleet's node"
            ) from error
