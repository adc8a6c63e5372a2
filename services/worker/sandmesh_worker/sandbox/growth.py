"""Grows a sandbox's disk at a restart, without putting its files at risk.

The host only extends the file. The guest grows the filesystem as it boots, which is not safe to
interrupt, so it boots on a copy. That replaces the disk, in one rename, once the agent answers.
"""

import os
from contextlib import AsyncExitStack
from pathlib import Path

from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.sandbox.lifecycle import STAGING, Sandbox
from sandmesh_worker.storage import sparse
from sandmesh_worker.vm.machine import Machine

_ACTION = "grow the sandbox's disk"


async def check(sandbox: Sandbox, disk_mib: int) -> None:
    """Raises if the kept disk cannot be given this size. Call it while the old VM still runs."""
    if not (sandbox.record.has_disk and sandbox.disk.exists()):
        return
    if (now := _size_mib(sandbox)) > disk_mib:
        problem = f"must be at least {now}, since the disk has that size and cannot shrink"
        raise fields.invalid("resources.disk_mib", problem)
    if now < disk_mib:
        sandbox.worker.capacity.require_disk(_ACTION)
        async with sandbox.worker.capacity.reserving(sandbox.room_to_copy_disk(), _ACTION):
            pass


async def stage(undo: AsyncExitStack, sandbox: Sandbox, disk_mib: int) -> Path | None:
    """Returns a copy of the disk with this size, for the VM to boot on, unless it has that size."""
    if _size_mib(sandbox) >= disk_mib:
        return None
    folder = sandbox.folder / STAGING
    folder.mkdir(mode=0o700, exist_ok=True)
    undo.push_async_callback(remove_folder, folder)
    copy = folder / sandbox.disk.name
    if sandbox.record.has_disk:
        async with sandbox.worker.capacity.reserving(sandbox.room_to_copy_disk(), _ACTION):
            await in_thread(sparse.clone, sandbox.disk, copy)
    else:
        # It is a copy already, of a snapshot's.
        sandbox.disk.rename(copy)
    os.truncate(copy, disk_mib << 20)
    return copy


async def adopt(sandbox: Sandbox, machine: Machine, copy: Path) -> None:
    """Waits until the guest has grown and mounted the copy, and makes that the sandbox's disk."""
    try:
        await machine.resume()
        async with machine.calling() as agent:
            await agent.flush()
    except ServiceError as error:
        # The channel breaks first, and the console has the better reason.
        cause = machine.failure.result() if await machine.died_silent() else error.message
        message = f"the disk was not grown, and is as it was: {cause}"
        raise ServiceError(Reason.GUEST_FAILED, message) from error

    def replace_disk() -> None:
        sync_path(copy)
        copy.rename(sandbox.disk)
        copy.parent.rmdir()
        sync_path(sandbox.folder)

    await in_thread(replace_disk)


def _size_mib(sandbox: Sandbox) -> int:
    return sandbox.disk.stat().st_size >> 20
