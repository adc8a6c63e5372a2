"""Gives each sample its sandbox, and shares what samples have in common.

Images are built once. Services that take time to start are started once too, in a parent that
is then suspended, and each sample gets a fork of it.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

from sandmesh._async import runtime
from sandmesh._async.client import AsyncClient
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import SandmeshError, StateError
from sandmesh.providers import docker, limits, machines
from sandmesh.providers.compose.project import naming
from sandmesh.providers.contexts import content_name
from sandmesh.providers.leases import Lease
from sandmesh.providers.plans import Plan
from sandmesh.providers.services import Service
from sandmesh.providers.sharing import Shared, stop
from sandmesh.records import Template

# The labels of every sandbox. The first is what a cleanup command selects by.
HARNESS, RUN, TASK, SAMPLE = (f"sandmesh/{name}" for name in ("harness", "run", "task", "sample"))
_MAX_LABEL_LENGTH = 256


@dataclass(frozen=True)
class Running:
    """A sample's sandbox, and its services, of which the main one is first."""

    lease: Lease
    services: Mapping[str, Service]


@dataclass(frozen=True)
class _Parent:
    running: Running
    turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(limits.FORKS_AT_ONCE)
    )


class _ParentLostError(StateError):
    """A parent can no longer be forked, so the next launch starts another."""


class Launcher:
    """A run's client and sandboxes. What it still has when its event loop ends is deleted."""

    _open: ClassVar[dict[tuple[asyncio.AbstractEventLoop, str], Self]] = {}

    @classmethod
    def current(cls, harness: str) -> Self:
        """Returns the running event loop's launcher, and makes it on first use."""
        key = (asyncio.get_running_loop(), harness)
        if key not in cls._open:
            cls._open[key] = cls(harness)
        return cls._open[key]

    def __init__(self, harness: str) -> None:
        self._harness = harness
        self._client = AsyncClient()
        self._labels = {HARNESS: harness, RUN: secrets.token_hex(8)}
        self._leases: set[Lease] = set()
        self._samples: set[Lease] = set()
        self._building = asyncio.Semaphore(limits.BUILDS_AT_ONCE)
        self._names: Shared[str] = Shared()
        self._templates: Shared[Template] = Shared()
        self._snapshots: Shared[str] = Shared()
        self._starts: Shared[_Parent | None] = Shared()
        self._parents: dict[str, _Parent] = {}
        self._children: dict[str, set[Lease]] = {}
        self._tending = asyncio.create_task(self._tend())

    async def prepare(self, plan: Plan) -> None:
        """Builds or pulls the plan's images, unless that has been done."""
        await (self._snapshot(plan) if plan.docker else self._template(plan))

    async def launch(self, plan: Plan, task: str, sample: str) -> Running:
        """Returns a new sandbox whose services are ready. If this is interrupted, none is left."""
        try:
            return await self._launch(plan, task, sample)
        except _ParentLostError:
            return await self._launch(plan, task, sample)

    async def _launch(self, plan: Plan, task: str, sample: str) -> Running:
        lease = self._lease(plan, {TASK: task, SAMPLE: sample})
        async with lease.released_on_error():
            parent = None
            if plan.options.fork is not False and await self._waits_to_start(plan):
                self._children.setdefault(plan.key, set()).add(lease)
                parent = await self._starts.get(plan.key, partial(self._start_parent, plan, task))
            if parent:
                box = await self._fork(plan, parent, lease)
                originals = parent.running.services.items()
                running = Running(lease, {name: replace(each, box=box) for name, each in originals})
            else:
                running = await self._start(plan, lease)
        self._samples = self._samples & self._leases | {lease}
        return running

    async def close(self, *, keep: bool = False) -> list[str]:
        """Deletes what is left. With `keep`, leaves the samples, and returns their ids."""
        kept = self._samples & self._leases if keep else set()
        try:
            await asyncio.gather(*(lease.release(keep=True) for lease in kept))
        finally:
            await stop(self._tending)
            # It may have been cancelled before it began.
            await runtime.run_shielded(self._end)
        return sorted(lease.box.id for lease in kept)

    def _lease(self, plan: Plan, labels: Mapping[str, str]) -> Lease:
        printable = {
            key: "".join(filter(str.isprintable, text))[:_MAX_LABEL_LENGTH]
            for key, text in labels.items()
        }
        seconds = plan.options.expiry_seconds or limits.DEFAULT_EXPIRY_SECONDS
        return Lease(self._client, seconds, self._labels | printable, self._leases)

    async def _name(self, plan: Plan) -> str:
        """Reads a task's build contexts once. Tasks with equal ones then share a build."""
        read = partial(runtime.run_blocking, content_name, plan)
        return await self._names.get(plan.images_key, read)

    async def _template(self, plan: Plan) -> Template:
        name = await self._name(plan)

        async def build() -> Template:
            async with self._building:
                return await machines.prepare_template(self._client, plan, name)

        return await self._templates.get((name, plan.rebuild), build)

    async def _snapshot(self, plan: Plan) -> str:
        name = await self._name(plan)

        async def build() -> str:
            lease = self._lease(plan, {})
            try:
                return await docker.prepare_images(self._client, plan, name, lease)
            finally:
                await lease.release()

        return await self._snapshots.get((name, plan.rebuild), build)

    async def _waits_to_start(self, plan: Plan) -> bool:
        """Whether a fork saves anything. Otherwise a create is already only a restore."""
        if plan.docker:
            return True
        template = await self._template(plan)
        with naming(plan.project.name):
            return bool(machines.health_probe(plan.project.services[plan.main], template))

    async def _start(self, plan: Plan, lease: Lease) -> Running:
        if not plan.docker:
            template = await self._template(plan)
            box = await lease.create(plan.policy, plan.size, template=template.digest)
            return Running(lease, {plan.main: await machines.start(box, plan, template)})
        snapshot = await self._snapshot(plan)
        try:
            box = await lease.create(plan.policy, snapshot=snapshot)
        except SandmeshError as error:
            # It has expired, or was taken on a VMM that is gone.
            if error.reason not in ("NOT_FOUND", "SNAPSHOT_INCOMPATIBLE"):
                raise
            with contextlib.suppress(SandmeshError):
                await self._client.snapshots.delete(snapshot)
            self._snapshots.forget((await self._name(plan), plan.rebuild), snapshot)
            box = await lease.create(plan.policy, snapshot=await self._snapshot(plan))
        services = await docker.start(box, plan)
        return Running(lease, {plan.main: services[plan.main]} | services)

    async def _fork(self, plan: Plan, parent: _Parent, lease: Lease) -> AsyncSandbox:
        """Forks a parent. One that has expired, been deleted or lost its worker is forgotten."""
        try:
            async with parent.turns:
                return await lease.fork(parent.running.lease.box)
        except SandmeshError as error:
            if error.reason not in ("NOT_FOUND", "WRONG_STATE", "SNAPSHOT_INCOMPATIBLE"):
                raise
            if self._parents.get(plan.key) is parent:
                del self._parents[plan.key]
            self._starts.forget(plan.key, parent)
            await parent.running.lease.release()
            raise _ParentLostError(f"the task's started services were lost: {error}") from error

    async def _start_parent(self, plan: Plan, task: str) -> _Parent | None:
        """Starts the services to be forked, or returns `None` if copies of them would not work."""
        lease = self._lease(plan, {TASK: task})
        async with lease.released_on_error():
            running = await self._start(plan, lease)
            await lease.box.pause()
            if any(entry.allowed for entry in await lease.box.egress_log()):
                # A copy would lose its connections, and share whatever a server has given it.
                await lease.release()
                return None
            await lease.box.suspend()
        parent = self._parents[plan.key] = _Parent(running)
        return parent

    async def _tend(self) -> None:
        """Deletes parents that are no longer used. An event loop that ends cancels this."""
        try:
            while True:
                await asyncio.sleep(limits.UNUSED_PARENT_SECONDS)
                for key in [*self._children]:
                    # One whose last child has ended gets until the next round.
                    if self._children[key]:
                        self._children[key] &= self._leases
                    elif parent := self._parents.pop(key, None):
                        self._starts.forget(key, parent)
                        await parent.running.lease.release()
        finally:
            await runtime.run_shielded(self._end)

    async def _end(self) -> None:
        key = (asyncio.get_running_loop(), self._harness)
        if self._open.get(key) is self:
            del self._open[key]
        # Before the client closes: an interrupted build still has to be cancelled on the server.
        await asyncio.gather(self._starts.close(), self._snapshots.close(), self._templates.close())
        await asyncio.gather(*(lease.release() for lease in [*self._leases]))
        await self._client.close()
