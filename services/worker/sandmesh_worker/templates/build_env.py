"""What one build works with: its folder, VM and log, and the steps that every source shares."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from sandmesh.v1.templates_pb2 import BuildStep, Provenance
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.host.volume import has_reflinks
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands, Result
from sandmesh_worker.guest.masking import patterns_of
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import layers, sparse
from sandmesh_worker.storage.assets import Shape, Template
from sandmesh_worker.templates import limits, tars
from sandmesh_worker.templates.build_vm import BuildVm
from sandmesh_worker.templates.cache import Cache, Entry, key_of
from sandmesh_worker.templates.confined_tools import remove_tree
from sandmesh_worker.templates.log import BuildLog


@dataclass(frozen=True)
class BuildState:
    """A filesystem and its defaults, part of the way through a build."""

    # The template that it began as, in the worker's library.
    root: str
    # That template, with the defaults as they are now.
    defaults: Template
    # The last step that changed files.
    entry: Entry | None = None

    @property
    def files_id(self) -> str:
        return self.entry.id if self.entry else self.defaults.disk


@dataclass
class InUse:
    """The templates and cache entries that garbage collection must keep for an open build."""

    templates: set[str] = field(default_factory=set)
    entries: set[str] = field(default_factory=set)


class BuildEnv:
    """One attempt at a build: its request, scratch folder, VM, cache and log."""

    def __init__(
        self,
        settings: WorkerServiceSettings,
        worker: Worker,
        cache: Cache,
        request: RunBuildRequest,
        folder: Path,
        log: BuildLog,
        in_use: InUse,
    ) -> None:
        resources = request.spec.resources
        self.settings = settings
        self.worker = worker
        self.assets = worker.launcher.assets
        self.request = request
        self.log = log
        self.provenance = Provenance(build_id=request.build_id)
        self.shape = Shape(
            vcpus=resources.vcpus, memory_mib=resources.memory_mib, disk_mib=resources.disk_mib
        )
        egress = EgressConfig(revision=1, policy=request.spec.network_policy)
        self.secrets = {secret.id: secret.value for secret in request.spec.secrets}
        masked = patterns_of(self.secrets.values())
        self.vm = BuildVm(worker, request.build_id, folder / "vm", self.shape, egress, masked)
        # Threads cannot be cancelled, so they look at this.
        self.ended = threading.Event()
        self.uses_cache = not request.spec.no_cache
        self._cache = cache
        self._folder = folder
        self._in_use = in_use
        self._names = count()
        self._unchecked_bytes = 0

    def new_path(self) -> Path:
        return self._folder / str(next(self._names))

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        folder = self.new_path()
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            await remove_tree(folder)

    def budget(self, max_files: int = limits.MAX_CONTEXT_FILES) -> tars.Budget:
        return tars.Budget(self.settings.template_max_mib << 20, max_files, self._check)

    def record(self, instruction: str, line: int = 0) -> BuildStep:
        """Adds a step to the log and to the provenance."""
        self.log.say(f"==> {instruction}")
        is_early = len(self.provenance.steps) < limits.MAX_FULLY_RECORDED_STEPS
        cut = instruction[
            : limits.MAX_RECORDED_STEP_LENGTH if is_early else limits.BRIEF_STEP_LENGTH
        ]
        return self.provenance.steps.add(instruction=cut, line=line)

    async def fetch(self, digest: str) -> BuildState:
        """Fetches a template that another worker may have built, and returns it as a state."""
        self._in_use.templates.add(digest)
        await self.worker.fetch_template(digest)
        return self.state_of(digest)

    def state_of(self, digest: str) -> BuildState:
        self._in_use.templates.add(digest)
        return BuildState(digest, self.assets.template(digest))

    def key(self, *inputs: object) -> str:
        return key_of(self.request.project_id, *inputs)

    def cached(self, key: str) -> Entry | None:
        entry = self._cache.find(key) if self.uses_cache else None
        if entry:
            self._in_use.entries.add(entry.id)
        return entry

    async def remember(
        self, key: str, size_bytes: int, *, disk: Path | None = None, template: str = ""
    ) -> Entry:
        """Adds an entry to the build cache."""
        entry = Entry(id=new_id("stp"), key=key, size_bytes=size_bytes, template=template)
        self._in_use.entries.add(entry.id)
        await self._cache.put(entry, disk)
        return entry

    def file_of(self, entry: Entry) -> Path:
        return self._cache.disk(entry)

    def forget(self, entry: Entry) -> None:
        """Lets garbage collection take an entry that a newer one has replaced."""
        self._in_use.entries.discard(entry.id)
        self._cache.expire(entry)

    async def require_success(self, result: Result, what: str) -> None:
        """Raises `ValueError` for a command that failed, with any rules that it lacked."""
        if not result.succeeded:
            raise ValueError(await self.vm.explain_failure(f"{what} {result}"))

    @asynccontextmanager
    async def guest_at(self, state: BuildState) -> AsyncIterator[Commands]:
        """Yields a guest that has the files of `state`."""
        changes = self._cache.disk(state.entry) if state.entry else None
        async with self.vm.at(state.root, changes) as commands:
            yield commands

    async def step(
        self, state: BuildState, inputs: object, run: Callable[[], Awaitable[None]]
    ) -> tuple[BuildState, bool]:
        """The state after a step that changes files, and whether it had to be run."""
        # A step that an earlier release cached may hold deleted files, so its key differs.
        key = self.key("scrubbed", state.files_id, self.shape.disk_mib, inputs)
        if entry := self.cached(key):
            self.log.say("cached")
            return replace(state, entry=entry), False
        await run()
        saved = self.new_path()
        async with self.guest_at(state) as commands:
            await self.vm.save(commands, saved)
        entry = await self.remember(key, sparse.allocated_bytes(saved), disk=saved)
        self.vm.now_equals(state.root, self._cache.disk(entry))
        return replace(state, entry=entry), True

    async def keep(self, defaults: Template, *disks: Path) -> BuildState:
        """Takes a template into the library, with a new disk or the one that it names.

        A second path is the new disk's top layer.
        """
        digests = [f"sha256:{await in_thread(sparse.content_digest, disk)}" for disk in disks]
        await in_thread(sparse.flush, disks)
        # No await from here on, since the collector removes a file that no template has.
        for disk, digest in zip(disks, digests, strict=True):
            self.assets.add_file(disk, digest)
        if disks:
            defaults = defaults.changed(disk=digests[0], layers=(*defaults.layers, *digests[1:]))
        own = defaults.changed(built=True, project_id=self.request.project_id)
        return self.state_of(self.assets.add_template(own))

    async def finalize(self, state: BuildState) -> BuildState:
        """Makes a template of a state, and reuses a cached disk if there is one."""
        if state.entry is None:
            return await self.keep(state.defaults)
        entry, top = state.entry, self._cache.disk(state.entry)
        layered = self._over(state.defaults, top)
        if entry.stacked and (known := self._with_disk(entry.stacked)):
            final = await self.keep(layered.changed(disk=known.disk, layers=known.layers))
            if await self.assets.is_intact(final.root):
                return final
        final = await self.stack(state, top)
        await self._cache.put(entry.model_copy(update={"stacked": final.defaults.disk}))
        return final

    async def stack(self, state: BuildState, top: Path) -> BuildState:
        """Makes a template whose disk has `top` as a layer over the state's."""
        defaults, disk = self._over(state.defaults, top), self.new_path()
        await self.assets.verify(state.root)
        below, layer = self.assets.file(state.defaults.disk), self.new_path()
        copied = sparse.allocated_bytes(below) + 2 * sparse.allocated_bytes(top)
        room = 0 if has_reflinks(self._folder) else copied
        async with self.worker.capacity.reserving(room, "write the template"):
            await in_thread(layers.stack, below, state.defaults.layers_mib, top, disk)
            if not defaults.layers:
                return await self.keep(defaults, disk)
            await in_thread(sparse.clone, top, layer)
            return await self.keep(defaults, disk, layer)

    def _with_disk(self, digest: str) -> Template | None:
        found = (each for each in self.assets.templates.values() if each.disk == digest)
        return next(found, None) if self.assets.has_file(digest) else None

    def _over(self, defaults: Template, top: Path) -> Template:
        sizes = layers.sizes_with(self.assets.file(defaults.disk), defaults.layers_mib, top)
        if len(sizes) > limits.MAX_DISK_LAYERS:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"at most {limits.MAX_DISK_LAYERS} templates can be built one on another; "
                "start again from an image",
            )
        below = defaults.layers if defaults.layers_mib else (defaults.disk,)
        return defaults.changed(layers_mib=sizes, layers=below)

    def _check(self, written: int) -> None:
        if self.ended.is_set():
            raise ServiceError(Reason.OPERATION_ABORTED, "the build has ended")
        self._unchecked_bytes += written or limits.DISK_CHECK_BYTES >> 8
        if self._unchecked_bytes >= limits.DISK_CHECK_BYTES:
            self._unchecked_bytes = 0
            self.worker.capacity.require_disk("build the template")
