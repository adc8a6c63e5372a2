"""Runs each comparison in a VM of its own, which has no network and is never used again.

The VM is restored from a boot snapshot of an empty template, in which the comparing program is
waiting. It is in no record, so the next worker removes it as an orphan.
"""

import asyncio
import posixpath
import shutil
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from weakref import WeakValueDictionary

import structlog

from sandmesh.v1.changes_pb2 import ListChangesResponse
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.comparisons_pb2 import CompareDisksRequest
from sandmesh_common.internal.v1.comparisons_pb2_grpc import ComparisonServiceServicer
from sandmesh_common.rpc import Context
from sandmesh_guest.assets.disks import make_read_only_disk
from sandmesh_guest.changes.limits import PORT
from sandmesh_guest.v1.comparison_pb2 import Job
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.changes import answer, disks, limits, ranges
from sandmesh_worker.failures import explain
from sandmesh_worker.guest import Processes
from sandmesh_worker.guest.commands import PYTHON
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.sandbox.sources import Source
from sandmesh_worker.sandbox.stopwatch import Stopwatch
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Template, file_digest
from sandmesh_worker.storage.boot_snapshots import BootSnapshot

log = structlog.get_logger()

_SERVICE = (*PYTHON, "-m", "sandmesh_guest.changes")


def own_template(assets: AssetLibrary) -> str:
    """The digest of the newest template that compares, once there is one."""
    ours = [
        key for key, each in assets.templates.items() if each.service == _SERVICE and not each.built
    ]
    return max(ours, key=assets.added_time, default="")


class Comparer(ComparisonServiceServicer):
    """The gRPC service for comparisons, and the owner of their folders and their template."""

    def __init__(self, home: Path, worker: Worker, registry: Registry) -> None:
        self._folder = home / "comparisons"
        self._worker = worker
        self._registry = registry
        self._turns = asyncio.Semaphore(limits.AT_ONCE)
        self._by_sandbox: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._making_template = asyncio.Lock()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700)

    async def CompareDisks(
        self, request: CompareDisksRequest, context: Context
    ) -> ListChangesResponse:
        sandbox = self._registry.get(request.query.sandbox_id)
        try:
            async with asyncio.timeout(limits.SECONDS) as limit:
                return await sandbox.orders.beside(lambda: self._in_turn(sandbox, request))
        except Exception as error:
            if not limit.expired():
                raise explain(error, disks.ACTION, self._worker.capacity.disk.use) from error
        message = f"the comparison took over {limits.SECONDS:g} seconds; ask for fewer paths"
        raise ServiceError(Reason.DEADLINE_EXCEEDED, message)

    async def _in_turn(self, sandbox: Sandbox, request: CompareDisksRequest) -> ListChangesResponse:
        own_turn = self._by_sandbox.setdefault(sandbox.id, asyncio.Lock())
        async with own_turn, self._turns, AsyncExitStack() as undo:
            self._worker.comparing.append(template := sandbox.record.template)
            undo.callback(self._worker.comparing.remove, template)
            folder = self._folder / new_id("vm")
            folder.mkdir(mode=0o700)
            undo.push_async_callback(remove_folder, folder)
            return await self._compare(undo, sandbox, request, folder)

    async def _compare(
        self, undo: AsyncExitStack, sandbox: Sandbox, request: CompareDisksRequest, folder: Path
    ) -> ListChangesResponse:
        launcher, watch = self._worker.launcher, Stopwatch()
        await self._admit()
        booted = await self._boot_snapshot(folder)
        watch.lap("boot")
        device, job = folder / "device", Job()
        await in_thread(sparse.clone, booted.disk, device)
        with device.open("r+b") as file:
            # The VMM may write no more than the file's size, so that is only what it needs.
            file.truncate(limits.SHAPE.disk_mib << 20)
        unflushed = await disks.gather(sandbox, request, device, job)
        self._describe(sandbox, request, job)
        watch.lap("clones")

        boot_spec, processes = booted.manifest.boot_spec, Processes(folder / "output", folder.name)
        slot = await launcher.claim_slot(undo, limits.SHAPE)
        with Source(boot_spec, boot_snapshot=booted).restoring():
            machine = await launcher.launch(undo, boot_spec, slot, device, booted.image, processes)
        await machine.resume()

        async def find_ranges() -> list[int]:
            watch.lap("mounts")
            stop = threading.Event()
            try:
                return await asyncio.to_thread(
                    ranges.differing, device, job.before, job.after, stop
                )
            finally:
                stop.set()
                watch.lap("ranges")

        async with machine.calling() as agent:
            with await agent.dial(PORT) as stream:
                watch.lap("restore")
                found = await answer.converse(stream, job, find_ranges)
        watch.lap("walk")
        log.info("compared disks", sandbox=sandbox.id, ms=watch.milliseconds)
        found.unflushed = unflushed
        found.truncated |= unflushed
        return found

    async def _admit(self) -> None:
        """Raises unless the VM fits beside all the others. Pooled ones make way."""
        worker, occupancy = self._worker, self._worker.launcher.occupancy
        worker.launcher.check_may_start()
        worker.capacity.require_disk(disks.ACTION)
        with occupancy.expecting(limits.SHAPE):
            if occupancy.evict_pooled:
                await occupancy.evict_pooled()
            if not worker.pool.fits():
                raise ServiceError(
                    Reason.NO_CAPACITY,
                    f"a comparison needs a VM of {limits.SHAPE.memory_mib} MiB, and the sandbox's"
                    " worker is full; suspend or delete a sandbox there, or try again",
                    retry_after=5,
                )

    async def _boot_snapshot(self, scratch: Path) -> BootSnapshot:
        worker, assets = self._worker, self._worker.launcher.assets
        async with self._making_template:
            template = own_template(assets)
            if not (template and await assets.is_intact(template)):
                digest = await in_thread(_make_empty_disk, disk := scratch / "empty")
                empty = Template(disk=digest, user="0:0", cwd="/", env={}, service=_SERVICE)
                assets.add_file(disk, digest)
                template = assets.add_template(empty)
        boot_spec = BootSpec(
            platform=worker.platform, template=template, shape=limits.SHAPE, offline=True
        )
        return await worker.images.boot_snapshot(boot_spec, device_bytes=limits.DEVICE_BYTES)

    def _describe(self, sandbox: Sandbox, request: CompareDisksRequest, job: Job) -> None:
        launcher, query = self._worker.launcher, request.query
        boot_spec = BootSpec(
            platform=self._worker.platform,
            template=sandbox.record.template,
            shape=limits.SHAPE,
            offline=request.offline,
        )
        identity = launcher.identity(sandbox.id, boot_spec, sandbox.record.env)
        platform = Job.Platform(
            hostname=identity.dns_name,
            machine_id=identity.machine_id,
            gateway=identity.gateway if identity.address else "",
            ca_certificate=identity.ca_certificate,
            env=identity.env,
            cwd=identity.cwd,
        )
        paths = [posixpath.normpath(posixpath.join("/", identity.cwd, p)) for p in query.paths]
        job.MergeFrom(
            Job(
                platform=platform,
                paths=paths,
                exclude=query.exclude,
                diff=query.diff,
                limit=query.limit,
            )
        )


def _make_empty_disk(path: Path) -> str:
    (tree := path.with_suffix(".tree")).mkdir()
    make_read_only_disk(path, tree, label="sandmesh-empty")
    return file_digest(path)
