"""The warm pool: VMs that are restored and warmed before anyone asks for them.

A pooled VM waits paused, in a slot that no policy has opened. No record names it, so to a later
worker it is an orphan like any other. It leaves the pool once: into a sandbox, or to be destroyed.
"""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import prometheus_client
import structlog

from sandmesh_common.ids import new_id
from sandmesh_common.settings import Settings
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.failures import explain
from sandmesh_worker.guest import Processes
from sandmesh_worker.network.slots import Slot
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Build, Shape
from sandmesh_worker.storage.boot_snapshots import DISK, Base, BaseLibrary
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.capacity import Room
from sandmesh_worker.vm.machine import Launcher

log = structlog.get_logger()

# Holds a folder for each pooled VM, named by its id. `READY` is in it while the VM can be taken.
FOLDER = "pool"
READY = "ready"
_HOSTNAME = "pooled"

_TAKES = prometheus_client.Counter(
    "sandmesh_pool_takes", "Creates from a template, by whether a warm VM was ready.", ["outcome"]
)
_VMS = prometheus_client.Gauge("sandmesh_pool_vms", "Warm VMs that are ready to be taken.")


@dataclass(frozen=True)
class Warm:
    vm: Vm
    slot: Slot


@dataclass(eq=False)
class _Entry:
    base: Base
    folder: Path
    # Ends the VM and frees its slot. It passes to the sandbox that takes them.
    undo: AsyncExitStack = field(default_factory=AsyncExitStack)
    warm: Warm | None = None
    leaving: bool = False


def clear(home: Path) -> None:
    """Removes the files of an earlier worker's pool, whose VMs have been removed."""
    shutil.rmtree(home / FOLDER, ignore_errors=True)


class Pool:
    def __init__(
        self,
        settings: Settings,
        home: Path,
        launcher: Launcher,
        bases: BaseLibrary,
        room: Room,
        default: Build,
    ) -> None:
        self._settings = settings
        self._folder = home / FOLDER
        self._launcher = launcher
        self._bases = bases
        self._room = room
        self._default = default
        self._entries: dict[_Entry, asyncio.Task[None]] = {}
        # When each other template and shape was last asked for, the latest last.
        self._asked: dict[Build, float] = {}
        self._starts = 0
        # Half of the cores may be busy with starts before a refill has to wait.
        self._lanes = max(1, len(os.sched_getaffinity(0)) // 2)
        self._rest_until = self._warm_up_seconds = 0.0
        self._retry_seconds = limits.POOL_RETRY_SECONDS[0]
        self._changed = asyncio.Event()
        clear(home)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        launcher.occupancy.make_room = self._give_way
        _VMS.set_function(lambda: self.ready)

    @property
    def ready(self) -> int:
        return sum(entry.warm is not None for entry in self._staying())

    def take(self, base: Base, disk: Path, undo: AsyncExitStack) -> Warm | None:
        """Hands over a paused VM of this boot snapshot, and moves its writable disk to `disk`."""
        self._note_demand(base.manifest.build)
        entry = next((each for each in self._staying() if each.warm and each.base is base), None)
        if entry is None:
            _TAKES.labels("miss").inc()
            return None
        (entry.folder / DISK).rename(disk)
        undo.push_async_exit(entry.undo.pop_all())
        self._dismiss(entry)
        with suppress(OSError):
            (entry.folder / READY).unlink()
            entry.folder.rmdir()
        _TAKES.labels("hit").inc()
        # An earlier rest is not prolonged, or a stream of creates would never see a refill.
        if (now := time.monotonic()) >= self._rest_until:
            rest = self._warm_up_seconds * limits.POOL_REST_SHARE
            self._rest_until = now + min(rest, limits.POOL_REST_SECONDS)
        return entry.warm

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """Around a sandbox's start, which has first call on the cores."""
        self._starts += 1
        try:
            yield
        finally:
            self._starts -= 1
            self._changed.set()

    async def run(self) -> NoReturn:
        """Keeps the pool filled. Cancelling it destroys every VM that was not taken."""
        try:
            while True:
                self._changed.clear()
                wanted = self._wanted()
                self._shed(wanted)
                rest = self._rest_until - time.monotonic()
                if rest <= 0 and self._refill(wanted):
                    # The new VM takes its share of the room before the next is considered.
                    await asyncio.sleep(0)
                    continue
                review = limits.POOL_REVIEW_SECONDS
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(rest, review) if rest > 0 else review):
                        await self._changed.wait()
        finally:
            for entry in self._staying():
                self._dismiss(entry)
            if self._entries:
                await to_completion(asyncio.wait(self._entries.values()))

    def _staying(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.leaving]

    def _note_demand(self, build: Build) -> None:
        if build != self._default:
            self._asked.pop(build, None)
            self._asked[build] = time.monotonic()
            while len(self._asked) > self._settings.pool_other_kinds:
                del self._asked[next(iter(self._asked))]

    def _wanted(self) -> dict[str, int]:
        """How many VMs of each boot snapshot, the most wanted first. The pool boots nothing."""
        if self._room.spare_disk_mib() <= 0:
            return {}
        settings = self._settings
        oldest = time.monotonic() - settings.pool_other_seconds
        sizes = {self._default: settings.pool_size} | {
            build: settings.pool_other_size
            for build, asked in reversed(self._asked.items())
            if asked > oldest
        }
        boot_key = self._launcher.driver.boot_key
        return {
            base.manifest.id: size
            for build, size in sizes.items()
            if size and (base := self._bases.peek(build, boot_key)) and base.intact
        }

    def _fits(self, *more: Shape) -> bool:
        slots = self._launcher.network.slots
        shapes = [*self._launcher.occupancy.shapes(slots.claimed), *more]
        return len(shapes) <= slots.capacity and self._room.holds(shapes)

    def _shed(self, wanted: dict[str, int]) -> None:
        kept: Counter[str] = Counter()
        for entry in self._staying():
            kept[base_id := entry.base.manifest.id] += 1
            if kept[base_id] > wanted.get(base_id, 0):
                self._dismiss(entry)
        if not self._fits():
            self._dismiss_one()

    def _refill(self, wanted: dict[str, int]) -> bool:
        staying = self._staying()
        if self._starts + sum(entry.warm is None for entry in staying) >= self._lanes:
            return False
        held = Counter(entry.base.manifest.id for entry in staying)
        # One of each kind before a second of any.
        for base_id in sorted(wanted, key=lambda base_id: held[base_id]):
            base = self._bases.bases[base_id]
            if held[base_id] < wanted[base_id] and self._fits(base.manifest.build.shape):
                entry = _Entry(base, self._folder / new_id("vm"))
                self._entries[entry] = asyncio.create_task(self._keep(entry))
                self._entries[entry].add_done_callback(lambda _: self._forget(entry))  # noqa: B023
                return True
        return False

    async def _give_way(self) -> None:
        """Returns when every VM that is wanted fits, or the pool has nothing more to give."""
        while self._entries and not self._fits():
            self._dismiss_one()
            leaving = [task for entry, task in self._entries.items() if entry.leaving]
            await asyncio.wait(leaving, return_when=asyncio.FIRST_COMPLETED)

    def _dismiss_one(self) -> None:
        """The newest, which has had the least work; unless one that is leaving may be enough."""
        if (staying := self._staying()) and len(staying) == len(self._entries):
            self._dismiss(staying[-1])

    def _dismiss(self, entry: _Entry) -> None:
        entry.leaving = True
        self._entries[entry].cancel()

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry]
        self._changed.set()

    async def _keep(self, entry: _Entry) -> None:
        """Owns one VM until it is taken, dismissed or dead."""
        try:
            async with AsyncExitStack() as undo:
                entry.folder.mkdir(mode=0o700)
                undo.push_async_callback(remove_folder, entry.folder)
                await undo.enter_async_context(entry.undo)
                undo.callback(setattr, entry, "leaving", True)
                began = time.monotonic()
                warm = await self._warm_up(entry)
                self._warm_up_seconds = time.monotonic() - began
                (entry.folder / READY).touch()
                entry.warm = warm
                self._retry_seconds = limits.POOL_RETRY_SECONDS[0]
                self._changed.set()
                cause = await warm.vm.wait()
        except Exception as error:
            cause = explain(error, "warm a VM").message
        log.warning("the pool lost a VM", vm=entry.folder.name, cause=cause)
        if (build := entry.base.manifest.build) != self._default:
            # Until its next create, so that one bad template cannot hold up the others.
            self._asked.pop(build, None)
            return
        self._rest_until = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, limits.POOL_RETRY_SECONDS[1])

    async def _warm_up(self, entry: _Entry) -> Warm:
        launcher, base, folder = self._launcher, entry.base, entry.folder
        build = base.manifest.build
        slot = await launcher.claim_slot(entry.undo, build.shape, spare=True)
        await in_thread(sparse.clone, base.disk, folder / DISK)
        processes = Processes(folder / "output", _HOSTNAME)
        machine = await launcher.launch(
            entry.undo, build, slot, folder / DISK, base.image, processes, vm_id=folder.name
        )
        await machine.resume()
        async with machine.calling() as guest:
            await guest.prepare(launcher.identity(_HOSTNAME, build, {}))
            await guest.rehearse()
        await machine.pause()
        await machine.hang_up()
        await remove_folder(folder / "output")
        return Warm(machine.vm, slot)
