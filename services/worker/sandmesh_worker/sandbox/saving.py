"""Saves a sandbox: for a suspend, a snapshot, or a template that is built from its disk."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from sandmesh_common.errors import Reason
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.failures import explain
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.records import SnapshotInfo, State
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.machine import Machine


async def suspend(sandbox: Sandbox, snapshot_id: str, key: bytes) -> None:
    """Saves the sandbox as a snapshot, and then removes its VM and disk. Safe to repeat."""
    if sandbox.record.state is not State.SUSPENDED:
        with _failing_repeats(sandbox, snapshot_id):
            await _commit_suspension(sandbox, snapshot_id, key)
    await sandbox.destroy_vm(sandbox.wrong_state())
    await in_thread(sandbox.disk.unlink, missing_ok=True)


async def snapshot(sandbox: Sandbox, snapshot_id: str, key: bytes) -> SnapshotInfo:
    """Saves the sandbox as a snapshot, and leaves it as it was. Safe to repeat."""
    archive = sandbox.worker.archive
    if stored := await archive.find(snapshot_id, key):
        return stored
    machine, vm_info = sandbox.require_vm()
    sandbox.worker.capacity.require_disk("take a snapshot")
    await archive.prepare(snapshot_id, vm_info, machine.vm)
    async with _staging(sandbox, machine) as (staging, network):
        async with sandbox.vcpus_stopped(machine):
            capture = await archive.capture(
                staging, machine, vm_info, sandbox.processes, sandbox.disk, network, runs_on=True
            )
        return await archive.commit(snapshot_id, key, sandbox.id, vm_info, machine.vm, capture)


async def copy_disk(sandbox: Sandbox, target: Path) -> None:
    """Copies the writable disk as it is at one instant, and leaves the sandbox as it was."""
    if sandbox.record.state is State.SUSPENDED and sandbox.record.suspended_in:
        snapshot_id = sandbox.record.suspended_in.id
        snapshots = sandbox.worker.archive.reader(snapshot_id, sandbox.record.snapshot_key)
        manifest = await in_thread(snapshots.manifest, snapshot_id)
        await in_thread(snapshots.unpack_disk, manifest, target)
    elif sandbox.machine and sandbox.record.state is State.RUNNING:
        await sandbox.machine.flush()
        async with sandbox.vcpus_stopped(sandbox.machine):
            await in_thread(sparse.clone, sandbox.disk, target)
    elif sandbox.record.has_disk:
        await in_thread(sparse.clone, sandbox.disk, target)
    else:
        raise sandbox.wrong_state()


@asynccontextmanager
async def _staging(sandbox: Sandbox, machine: Machine) -> AsyncIterator[tuple[Path, bytes]]:
    """Flushes a running guest, and yields a folder for the capture and the egress state."""
    if sandbox.record.state is State.RUNNING:
        await machine.flush()
    network = await sandbox.worker.launcher.network.export_state(sandbox.id)
    async with sandbox.worker.archive.staging(sandbox.folder) as staging:
        yield staging, network


@contextmanager
def _failing_repeats(sandbox: Sandbox, snapshot_id: str) -> Iterator[None]:
    """Makes a repeat of a suspend that failed fail too.

    One controller may have recorded the failure, and be removing the snapshot that a repeat
    from another would leave the sandbox in.
    """
    if failure := sandbox.failed_suspend.get(snapshot_id):
        raise failure
    try:
        yield
    except Exception as error:
        if (failure := explain(error, "suspend the sandbox")).reason is not Reason.UNAVAILABLE:
            sandbox.failed_suspend = {snapshot_id: failure}
        raise


async def _commit_suspension(sandbox: Sandbox, snapshot_id: str, key: bytes) -> None:
    (machine, vm_info), archive = sandbox.require_vm(), sandbox.worker.archive
    # One that a dead worker committed is stale, since the guest has run on.
    await archive.delete(snapshot_id)
    await archive.prepare(snapshot_id, vm_info, machine.vm)
    async with _staging(sandbox, machine) as (staging, network), sandbox.vcpus_stopped(machine):
        capture = await archive.capture(
            staging, machine, vm_info, sandbox.processes, sandbox.disk, network, runs_on=False
        )
        stored = await archive.commit(snapshot_id, key, sandbox.id, vm_info, machine.vm, capture)
        record = sandbox.status.with_changes(
            state=State.SUSPENDED,
            sequence=sandbox.orders.sequence,
            vm_info=None,
            has_disk=False,
            suspended_in=stored,
            snapshot_key=key,
        )
        # These logs, not the snapshot's, serve readers and a wake on this worker.
        logs = [*sandbox.output.iterdir(), sandbox.output]
        await to_completion(sandbox.status.commit(record, durable=True, after=logs))
