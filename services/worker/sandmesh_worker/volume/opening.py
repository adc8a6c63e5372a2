"""Chooses, mounts and unmounts the filesystem of the worker's folder.

A home that has a volume uses it or refuses to start. It never starts on the bare mount point.
"""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import structlog

from sandmesh_common.confinement import linux
from sandmesh_common.files import open_folder, write_atomically
from sandmesh_common.host.volume import VolumeFiles, has_reflinks, read_line
from sandmesh_common.rpc import Service
from sandmesh_common.settings.worker import WorkerSettings
from sandmesh_worker.volume import creation, loop, mounts, xfs
from sandmesh_worker.volume.balloon import unless_full
from sandmesh_worker.volume.creation import RECORD_NAME, NotNowError, is_marked
from sandmesh_worker.volume.image import ImageVolume
from sandmesh_worker.volume.interface import Volume, VolumeError

log = structlog.get_logger()


def open_volume(settings: WorkerSettings, stop: threading.Event | None = None) -> Volume:
    """Makes the worker's folder ready. Call it before anything reads that folder.

    It blocks, at a home's migration for as long as the copy takes or until `stop` is set.
    """
    files = VolumeFiles(settings.home)
    with _one_at_a_time(settings):
        volume = _mount_existing(files) or _choose(settings, files, stop or threading.Event())
        if volume.reason:
            log.warning("there are no reflinks, so disks are copied", cause=volume.reason)
        _record_reason(files, volume.reason)
    return volume


@contextmanager
def tearing_down(settings: WorkerSettings) -> Iterator[None]:
    """Mounts the home's volume, if it has one, for a block that ends every VM. Then unmounts it.

    The block also runs if the volume is unusable, since VMs are found by their cgroups too.
    """
    files = VolumeFiles(settings.home)
    with _one_at_a_time(settings):
        try:
            volume = _mount_existing(files)
        except VolumeError as error:
            log.error("stopping without the volume", cause=str(error))
            volume = None
            _unmount(files)
        with ExitStack() as undo:
            # Also after a failure: a VM that is left keeps the filesystem for the next try.
            undo.callback(_unmount, files)
            if volume:
                undo.callback(volume.close)
                undo.callback(_shrink, volume)
            yield
        if files.image.exists() and not loop.wait_until_detached(files.image):
            raise VolumeError(
                f"another program still uses {files.mount_point}; the loop device of {files.image}"
                " goes when that program ends"
            )


@contextmanager
def _one_at_a_time(settings: WorkerSettings) -> Iterator[None]:
    folder = VolumeFiles(settings.home).folder
    # A volume that has shut down fails even this, and is reported later.
    with suppress(OSError):
        settings.make_state_dir(Service.WORKER)
    with ExitStack() as undo:
        # On a disk with no room for the folder, there is no volume to share either.
        with unless_full():
            folder.mkdir(mode=0o700, exist_ok=True)
            fcntl.flock(undo.enter_context(open_folder(folder)), fcntl.LOCK_EX)
        yield


def _mount_existing(files: VolumeFiles) -> ImageVolume | None:
    """Finishes or undoes an interrupted migration, and mounts the home's volume if it has one."""
    folder = files.mount_point
    try:
        if not files.image.exists():
            if not is_marked(folder):
                creation.discard(files)
                return None
            if not files.new_image.exists():
                raise VolumeError(
                    f"the worker's data is in {files.image}, which is missing; restore it, or"
                    f" remove {folder} to start with no sandboxes"
                )
            creation.finish(files)
        return _mount(files)
    except OSError as error:
        raise VolumeError(
            f"cannot mount {files.image}, which has the worker's data: {error.strerror}; it needs"
            " loop devices and XFS in the kernel, and `dmesg` says if it needs `xfs_repair`"
        ) from error


def _mount(files: VolumeFiles) -> ImageVolume:
    folder, device = files.mount_point, _device_of(files)
    if device is None or not mounts.is_mounted(folder, device):
        _restore_marker(files)
    with ExitStack() as on_failure:
        volume = on_failure.enter_context(closing(ImageVolume(folder, files.image)))
        volume.back()
        # VMs may be running from one that was attached, and only a worker can pause them.
        if not volume.backed and device is None:
            raise VolumeError(
                f"{files.image} has become sparse, as a restored copy does, and the disk has no"
                " room to allocate the rest; free some space"
            )
        volume.attach()
        on_failure.pop_all()
    return volume


def _restore_marker(files: VolumeFiles) -> None:
    """A backup of a mounted home lacks the marker."""
    folder = files.mount_point
    if is_marked(folder):
        return
    if (folder / RECORD_NAME).exists():
        raise VolumeError(
            f"both {folder} and {files.image} have a worker's data; move one of them away"
        )
    creation.mark(files)


def _choose(settings: WorkerSettings, files: VolumeFiles, stop: threading.Event) -> Volume:
    folder = files.mount_point
    try:
        native = has_reflinks(folder)
    except OSError as error:
        return Volume(folder, "plain", f"no file can be made in {folder}: {error.strerror}")
    if native:
        # Only XFS has this hint.
        with suppress(OSError), open_folder(folder) as descriptor:
            xfs.copy_single_blocks(descriptor)
        return Volume(folder, "native")
    if settings.worker_volume == "off":
        return Volume(folder, "plain", "SANDMESH_WORKER_VOLUME is off")
    try:
        volume = creation.create(files, settings.worker_disk_reserve_mib << 20, stop)
    except NotNowError as error:
        return Volume(folder, "plain", str(error))
    volume.attach()
    return volume


def _record_reason(files: VolumeFiles, reason: str) -> None:
    # Only `doctor` reads it, so a full disk may lose it.
    with suppress(OSError):
        if not reason:
            files.reason.unlink(missing_ok=True)
        elif reason != read_line(files.reason):
            write_atomically(files.reason, reason.encode(), durable=False)


def _shrink(volume: ImageVolume) -> None:
    # One that has only now shut down must still be unmounted, and recovers at its next mount.
    with suppress(VolumeError):
        volume.shrink()


def _unmount(files: VolumeFiles) -> None:
    """Takes the volume off its folder. The filesystem ends as soon as nothing else holds it."""
    device = _device_of(files)
    while device is not None and mounts.is_mounted(files.mount_point, device):
        linux.detach_tree(files.mount_point)


def _device_of(files: VolumeFiles) -> int | None:
    if not files.image.exists() or not (device := loop.find(files.image)):
        return None
    with closing(device):
        return device.number
