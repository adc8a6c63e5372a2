"""What one build works with: its folder, VM and log, and the steps that every source shares."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from sandmesh.v1.templates_pb2 import BuildStep, Provenance
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_common.settings import Settings
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.sandbox.node import Node
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Shape, Template
from sandmesh_worker.templates import layers, limits, tars
from sandmesh_worker.templates.build_vm import Bench
from sandmesh_worker.templates.cache import Cache, Entry, key_of
from sandmesh_worker.templates.confined_tools import remove_tree
from sandmesh_worker.templates.log import BuildLog


@dataclass(frozen=True)
class State:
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
class Holdings:
    """What must not be collected while a build is open."""

    templates: set[str] = field(default_factory=set)
    entries: set[str] = field(default_factory=set)


class Workshop:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        cache: Cache,
        request: RunBuildRequest,
        folder: Path,
        log: BuildLog,
        holdings: Holdings,
    ) -> None:
        resources = request.spec.resources
        self.settings = settings
        self.node = node
        self.assets = node.launcher.assets
        self.request = request
        self.log = log
        self.provenance = Provenance(build_id=request.build_id)
        self.shape = Shape(
            vcpus=resources.vcpus, memory_mib=resources.memory_mib, disk_mib=resources.disk_mib
        )
        egress = EgressConfig(revision=1, policy=request.spec.network_policy)
        self.bench = Bench(node, request.build_id, folder / "vm", self.shape, egress)
        # Threads cannot be cancelled, so they look at this.
        self.ended = threading.Event()
        self._cache = cache
        self._folder = folder
        self._holdings = holdings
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
        self.log.say(f"==> {instruction}")
        cut = instruction[: limits.MAX_RECORDED_STEP_LENGTH]
        return self.provenance.steps.add(instruction=cut, line=line)

    async def fetch(self, digest: str) -> State:
        """For a template that another worker may have built."""
        self._holdings.templates.add(digest)
        await self.node.archive.fetch_template(digest)
        return self.state_of(digest)

    def state_of(self, digest: str) -> State:
        self._holdings.templates.add(digest)
        return State(digest, self.assets.template(digest))

    def key(self, *inputs: object) -> str:
        return key_of(self.request.project_id, *inputs)

    def cached(self, key: str) -> Entry | None:
        entry = None if self.request.spec.no_cache else self._cache.find(key)
        if entry:
            self._holdings.entries.add(entry.id)
        return entry

    async def remember(
        self, key: str, size_bytes: int, *, disk: Path | None = None, template: str = ""
    ) -> Entry:
        entry = Entry(id=new_id("stp"), key=key, size_bytes=size_bytes, template=template)
        self._holdings.entries.add(entry.id)
        await self._cache.store(entry, disk)
        return entry

    @asynccontextmanager
    async def guest_at(self, state: State) -> AsyncIterator[Commands]:
        changes = self._cache.disk(state.entry) if state.entry else None
        async with self.bench.at(state.root, changes) as commands:
            yield commands

    async def step(
        self, state: State, inputs: object, run: Callable[[], Awaitable[None]]
    ) -> tuple[State, bool]:
        """The state after a step that changes files, and whether it had to be run."""
        key = self.key(state.files_id, self.shape.disk_mib, inputs)
        if entry := self.cached(key):
            self.log.say("cached")
            return replace(state, entry=entry), False
        await run()
        saved = self.new_path()
        async with self.guest_at(state) as commands:
            await self.bench.save(commands, saved)
        entry = await self.remember(key, sparse.allocated_bytes(saved), disk=saved)
        self.bench.now_equals(state.root, self._cache.disk(entry))
        return replace(state, entry=entry), True

    async def keep(self, defaults: Template, disk: Path | None = None) -> State:
        """Takes a template into the library, with a new disk or the one that it names."""
        if disk:
            digest = f"sha256:{await in_thread(sparse.content_digest, disk)}"
            await in_thread(sync_path, disk)
            # No await from here on, since the collector removes a file that no template has.
            defaults = defaults.changed(disk=self.assets.add_file(disk, digest))
        own = defaults.changed(built=True, project_id=self.request.project_id)
        return self.state_of(self.assets.add_template(own))

    async def seal(self, state: State) -> State:
        """Makes a template of a state."""
        if state.entry is None:
            return await self.keep(state.defaults)
        entry, top = state.entry, self._cache.disk(state.entry)
        if entry.stacked and self.assets.has_file(entry.stacked):
            sealed = await self.keep(self._over(state.defaults, top).changed(disk=entry.stacked))
            if await self.assets.is_intact(sealed.root):
                return sealed
        sealed = await self.stack(state, top)
        await self._cache.store(entry.model_copy(update={"stacked": sealed.defaults.disk}))
        return sealed

    async def stack(self, state: State, top: Path) -> State:
        defaults, disk = self._over(state.defaults, top), self.new_path()
        await self.assets.verify(state.root)
        self.node.room.require_disk("write the template")
        below = self.assets.file(state.defaults.disk)
        await in_thread(layers.stack, below, state.defaults.layers_mib, top, disk)
        return await self.keep(defaults, disk)

    def _over(self, defaults: Template, top: Path) -> Template:
        sizes = layers.sizes_with(self.assets.file(defaults.disk), defaults.layers_mib, top)
        if len(sizes) > limits.MAX_DISK_LAYERS:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"at most {limits.MAX_DISK_LAYERS} templates can be built one on another; "
                "start again from an image",
            )
        return defaults.changed(layers_mib=sizes)

    def _check(self, written: int) -> None:
        if self.ended.is_set():
            raise ServiceError(Reason.OPERATION_ABORTED, "the build has ended")
        self._unchecked_bytes += written or limits.DISK_CHECK_BYTES >> 8
        if self._unchecked_bytes >= limits.DISK_CHECK_BYTES:
            self._unchecked_bytes = 0
            self.node.room.require_disk("build the template")
