"""The floor, or baseline: a stack's boot snapshots, restored by the bare driver with no service.

It is given every advantage: its slots are made beforehand, and it applies no policy, clock or
randomness and writes no record.
"""

import asyncio
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from sandmesh.v1.processes_pb2 import STREAM_STDOUT, OutputEvent, Process
from sandmesh_bench.figures import Laps
from sandmesh_checks.harness.failure import Failure, expect
from sandmesh_common.ids import new_id
from sandmesh_common.settings import Settings
from sandmesh_guest.assets import ensure_assets, make_writable_disk
from sandmesh_worker.drivers.choice import choose_driver
from sandmesh_worker.drivers.interface import Driver, Rates, Vm
from sandmesh_worker.guest import AgentClient, Processes
from sandmesh_worker.network.slots import Slots, open_slots
from sandmesh_worker.service import keep_assets
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Template
from sandmesh_worker.storage.boot_snapshots import BootSnapshot, BootSnapshotLibrary
from sandmesh_worker.vm.machine import vm_spec

ECHO = ("echo", "hello")
# For each line of input, it times one `posix_spawn` and `waitpid` by the guest's clock. That is the
# vfork, exec, dynamic linking and exit, with no search of the path, pipes, cgroup, change of user
# or message. It sleeps first, so that like the other samples it begins in an idle guest.
_SPAWN_LOOP = """
import os, shutil, sys, time
program, env = shutil.which("true"), dict(os.environb)
for _ in sys.stdin:
    time.sleep(0.02)
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(program, ["true"], env), 0)
    took = time.perf_counter() - began
    assert not status
    os.write(1, b"%f" % (took * 1000))
"""


class BareVm:
    """One VM and its agent. Until it is started, it is only a slot and a folder."""

    vm: Vm
    agent: AgentClient

    def __init__(
        self, floor: "Floor", boot_snapshot: BootSnapshot, undo: AsyncExitStack, slot: int
    ) -> None:
        scratch = floor.folder / new_id("run")
        self._processes = Processes(scratch, "floor")
        undo.callback(shutil.rmtree, scratch)
        boot_spec = boot_snapshot.manifest.boot_spec
        self._spec = vm_spec(
            floor.assets, boot_spec, floor.slots.get(slot), scratch / "disk", floor.rates
        )
        self._floor, self._boot_snapshot, self._undo = floor, boot_snapshot, undo

    async def restore(self, argv: Sequence[str] = ECHO) -> Laps:
        """Restores the boot snapshot, and times that up to a command's output."""
        laps = Laps()
        await asyncio.to_thread(sparse.clone, self._boot_snapshot.disk, self._spec.writable_disk)
        laps.lap("copy the disk")
        self._connect_agent(await self._floor.driver.restore(self._spec, self._boot_snapshot.image))
        self.agent.paused()
        laps.lap("restore")
        await self.vm.resume()
        self.agent.resumed()
        laps.lap("resume")
        return await self.first_output(laps, argv)

    async def boot(self) -> Laps:
        """Cold-boots the VM, and times that up to a command's output."""
        laps = Laps()
        make_writable_disk(
            self._spec.writable_disk, self._boot_snapshot.manifest.boot_spec.shape.disk_mib
        )
        self._connect_agent(await self._floor.driver.boot(self._spec))
        laps.lap("start the VMM")
        return await self.first_output(laps)

    async def first_output(self, laps: Laps | None = None, argv: Sequence[str] = ECHO) -> Laps:
        """Runs a command to its outcome, which is when the SDK's `run` returns the output."""
        laps = laps or Laps()
        expect(bool(await self.run(argv)), "the command printed nothing")
        laps.lap("command")
        return laps

    @asynccontextmanager
    async def spawner(self) -> AsyncIterator[Callable[[], Awaitable[float]]]:
        """Yields a function that times one spawn of `true` inside the guest, in milliseconds."""
        process_id = await self._start(("python3", "-Suc", _SPAWN_LOOP), stdin=True)

        async with aclosing(self._processes.read_output(process_id)) as events:

            async def spawn() -> float:
                await self.agent.write_input(process_id, b"\n")
                while (event := await anext(events)).HasField("heartbeat"):
                    pass
                expect(event.chunk.stream == STREAM_STDOUT, f"the spawn loop failed: {event}")
                return float(event.chunk.data)

            yield spawn
        await self.agent.kill(process_id)

    async def run(self, argv: Sequence[str]) -> int:
        """Runs a command to its end, and returns how much it printed."""
        size = 0
        async for event in self.events(argv):
            size += len(event.chunk.data)
            expect(not event.outcome.exit_code, f"{argv[0]} failed in the bare VM")
        return size

    async def events(self, argv: Sequence[str]) -> AsyncGenerator[OutputEvent, None]:
        async with aclosing(self._processes.read_output(await self._start(argv))) as events:
            async for event in events:
                yield event

    async def _start(self, argv: Sequence[str], *, stdin: bool = False) -> str:
        # As the user whose commands a sandbox runs.
        user = self._floor.assets.template(self._boot_snapshot.manifest.boot_spec.template).user
        process = Process(id=new_id("prc"), argv=argv, user=user, stdin=stdin)
        return (await self.agent.start_process(process)).id

    def _connect_agent(self, vm: Vm) -> None:
        self.vm = vm
        self._undo.push_async_callback(vm.destroy)
        self.agent = AgentClient(vm.connect, self._processes)
        talking = asyncio.create_task(self.agent.run())
        self._undo.push_async_callback(asyncio.wait, [talking])
        self._undo.callback(talking.cancel)


@dataclass(frozen=True)
class Floor:
    """Makes bare VMs, with a driver and slots of its own."""

    driver: Driver
    slots: Slots
    assets: AssetLibrary
    default: BootSpec
    boot_snapshots: Path
    folder: Path
    rates: Rates

    def bare(self, **shape: int) -> AbstractAsyncContextManager[BareVm]:
        """Yields a VM of `base`, not yet started. The stack must have used its shape before."""
        changed = self.default.shape.model_copy(update=shape)
        return self._bare(self.default.model_copy(update={"shape": changed}))

    def bare_of(self, digest: str) -> AbstractAsyncContextManager[BareVm]:
        """The same for another template, in its own size."""
        self.assets.templates[digest] = template = Template.read(self.assets.template_file(digest))
        changes = {"template": digest, "shape": template.shape}
        return self._bare(self.default.model_copy(update=changes))

    @asynccontextmanager
    async def _bare(self, boot_spec: BootSpec) -> AsyncIterator[BareVm]:
        boot_snapshot = BootSnapshotLibrary(self.boot_snapshots).find(
            boot_spec, self.driver.boot_key
        )
        if boot_snapshot is None:
            raise Failure("the stack has no boot snapshot for this driver and shape")
        async with AsyncExitStack() as undo:
            slot = await self.slots.claim()
            undo.push_async_callback(self.slots.release, slot)
            yield BareVm(self, boot_snapshot, undo, slot.index)

    async def restore_many(self, count: int, **shape: int) -> Laps:
        """Restores `count` VMs at once, and times that until the last has answered."""
        async with AsyncExitStack() as undo:
            vms = [await undo.enter_async_context(self.bare(**shape)) for _ in range(count)]
            laps = Laps()
            async with asyncio.TaskGroup() as tasks:
                for vm in vms:
                    tasks.create_task(vm.restore())
            laps.lap("all answer")
            return laps


@asynccontextmanager
async def open_floor(stack: Settings) -> AsyncIterator[Floor]:
    worker = stack.home / "worker"
    # A home of its own, so that the stack's worker never takes these VMs for its orphans.
    # It is on the same filesystem, since jails link their files.
    settings = stack.model_copy(update={"home": worker / "floor", "slot_spares": 0})
    built = ensure_assets(stack.cache, kernel=stack.guest_kernel, progress=lambda _: None)
    assets = AssetLibrary(worker / "assets")
    async with AsyncExitStack() as undo:
        undo.callback(shutil.rmtree, settings.run_dir, ignore_errors=True)
        driver, _ = await choose_driver(settings, settings.home, built)
        undo.push_async_callback(driver.close)
        slots = await undo.enter_async_context(open_slots(settings, set()))
        default = keep_assets(assets, built)
        yield Floor(
            driver, slots, assets, default, worker / "bases", settings.home, Rates.of(stack)
        )
