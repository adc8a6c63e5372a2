"""Copies a build's writable disk without anything of the files that were deleted from it.

The guest says which ranges are unused, and the worker punches them out of the copy. That needs no
discard, so it works on every VMM. A guest that lies spoils only its own template.
"""

from pathlib import Path

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import unused
from sandmesh_guest.descriptors import AGENT_PATH, WRITABLE_DISK, WRITABLE_PATH
from sandmesh_worker import reflinks
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands, Sink, tool
from sandmesh_worker.storage import sparse
from sandmesh_worker.templates import limits

_LIST_UNUSED = (
    f"exec {AGENT_PATH}/busybox chroot {AGENT_PATH} /usr/bin/python3 -I -S -B -m {unused.__name__}"
    f" < /proc/1/fd/{WRITABLE_DISK}"
)


async def copy_scrubbed(commands: Commands, disk: Path, target: Path) -> None:
    """Copies the guest's disk. Frozen, it has no journal to replay, so it can be a layer."""
    listing = bytearray()

    def collect(data: bytes) -> None:
        listing.extend(data)
        if len(listing) > limits.MAX_UNUSED_RANGES * unused.RANGE.size:
            raise _failed("its free space is in too many pieces")

    await _run(commands, "fsfreeze", tool("fsfreeze", "--freeze", WRITABLE_PATH))
    await _run(commands, "listing its unused blocks", tool("sh", "-c", _LIST_UNUSED), collect)
    await in_thread(sparse.clone, disk, target)
    await _run(commands, "fsfreeze", tool("fsfreeze", "--unfreeze", WRITABLE_PATH))
    await in_thread(erase, target, bytes(listing))


def erase(disk: Path, listing: bytes) -> None:
    """Punches out the ranges that a guest listed. They must rise, and lie within the disk."""
    if not listing or len(listing) % unused.RANGE.size:
        raise _failed("the guest's list of unused blocks is cut short")
    size, end = disk.stat().st_size, 0
    with disk.open("r+b", buffering=0) as file:
        for offset, length in unused.RANGE.iter_unpack(listing):
            if not end <= offset < offset + length <= size:
                raise _failed("the guest's list of unused blocks is malformed")
            reflinks.punch_hole(file.fileno(), offset, length)
            end = offset + length


async def _run(commands: Commands, name: str, process: Process, stdout: Sink | None = None) -> None:
    result = await commands.run(process, stdout=stdout)
    if not result.succeeded:
        raise _failed(f"{name} {result}")


def _failed(cause: str) -> ServiceError:
    return ServiceError(Reason.BUILD_FAILED, f"cannot save the disk: {cause}")
