"""Controls one running VMM of either kind: pause, resume, save and destroy."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeVar

from sandmesh_guest.assets.initramfs import NO_TIMER
from sandmesh_worker import reflinks
from sandmesh_worker.drivers import limits, pages
from sandmesh_worker.drivers.cgroups import Cgroups
from sandmesh_worker.drivers.console import Tail, explain_end, has_halted, one_line, open_pipe
from sandmesh_worker.drivers.interface import DriverError, Extent, VmSpec, VmUsage
from sandmesh_worker.drivers.jail import MEMORY, Jail, Streams
from sandmesh_worker.drivers.library import KeptVmm, VmmFiles
from sandmesh_worker.drivers.process import Identity, Process
from sandmesh_worker.drivers.record import Record, write_record
from sandmesh_worker.drivers.vmm import Vmm, VmmError
from sandmesh_worker.threads import in_own_thread

T = TypeVar("T")

SAVED_STATE = "saved.state"
# A dying VMM closes its sockets a moment before it has ended, and its end is the better reason.
EXIT_REASON_SECONDS = 1.0


class JailedVm:
    """Implements `Vm`, once `start` or `take_over` has been called."""

    kept: KeptVmm
    _record: Record

    def __init__(
        self,
        vmm: Vmm,
        jail: Jail,
        process: Process,
        cgroups: Cgroups,
        remove: Callable[[str], Awaitable[None]],
    ) -> None:
        self.id = jail.folder.name
        self.pid = process.pid
        self._vmm = vmm
        self._jail = jail
        self._process = process
        self._cgroups = cgroups
        self._remove = remove
        self._lock = asyncio.Lock()
        self._agent: asyncio.StreamWriter | None = None
        self._reason: str | None = None
        self.removed = False
        self._resets_left = 0
        self._resetting: asyncio.Task[None] | None = None
        self._console = Tail(open_pipe(jail.console_pipe), self._watch_console)
        self._log = Tail(open_pipe(jail.log_pipe))

    @property
    def version(self) -> str:
        return self.kept.manifest.version

    @property
    def compatibility(self) -> str:
        return str(self.kept.compatibility(self._vmm.processor))

    async def start(self, kept: KeptVmm, spec: VmSpec, identity: Identity, restoring: bool) -> None:
        """Boots or restores the VM in its spawned VMM, finds its RAM, and writes its record."""
        async with self._calling("restore" if restoring else "boot"):
            if restoring:
                await self._unless_ended(self._vmm.load(self._jail, spec))
                regions = pages.mapped_regions(self.pid, MEMORY)
            else:
                self._resets_left = limits.MAX_BOOT_RESETS
                regions = await self._unless_ended(self._vmm.boot(self._jail, spec, self.pid))
            if not pages.cover(regions, spec.memory_mib * limits.MIB):
                raise VmmError("the guest's memory is not where it was expected")
            await in_own_thread(self._charge_kernel_thread)
            self.take_over(kept, Record(kept.manifest.driver, identity, restoring, regions, ""))

    def take_over(self, kept: KeptVmm, record: Record) -> None:
        """Sets the VM's VMM and record, and writes the record if it lacked that VMM's digest."""
        self.kept, self._record = kept, replace(record, vmm=kept.manifest.digest)
        if self._record != record:
            write_record(self._jail.folder, self._record)

    async def identify(self) -> VmmFiles:
        async with self._calling("identify"):
            return await self._vmm.identify(self._jail, self.pid)

    async def connect(self) -> Streams:
        self._disconnect()
        if not self._process.is_running():
            raise ConnectionRefusedError(f"VM {self.id} is not running")
        try:
            async with asyncio.timeout(limits.AGENT_CONNECT_SECONDS):
                reader, writer = await self._vmm.connect(self._jail)
        except TimeoutError:
            raise ConnectionRefusedError("the guest does not answer") from None
        self._disconnect()
        self._agent = writer
        return reader, writer

    async def pause(self) -> None:
        self._resets_left = 0
        async with self._calling("pause"):
            await self._vmm.pause(self._jail)

    async def resume(self) -> None:
        async with self._calling("resume"):
            await self._vmm.resume(self._jail)

    async def is_paused(self) -> bool:
        async with self._calling("query"):
            return await self._vmm.is_paused(self._jail)

    async def save(self, device_state: Path, memory: Path) -> list[Extent]:
        async with self._calling("save", limits.SAVE_SECONDS):
            if not await self._vmm.is_paused(self._jail):
                raise VmmError("it is not paused")
            with ExitStack() as undo:
                with _create(device_state, undo) as state_file, _create(memory, undo) as ram_file:
                    state, extents = await self._capture(ram_file.fileno())
                    state_file.write(state)
                # Only now is it certain that the pid was the VMM's throughout.
                if not self._process.is_running():
                    raise OSError("the VMM ended")
                undo.pop_all()
            return extents

    def working_set(self) -> list[Extent]:
        with suppress(OSError):
            return pages.used_extents(self.pid, self._record.regions)
        return []

    def unsaved_bytes(self) -> int:
        try:
            return sum(e.length for e in pages.written_extents(self.pid, self._record.regions))
        except OSError as error:
            raise DriverError(f"cannot save VM {self.id}: its VMM has ended") from error

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def written_bytes(self) -> int:
        return self._process.written_bytes()

    def cpu_seconds(self) -> float:
        return self._process.cpu_seconds()

    def usage(self) -> VmUsage:
        return self._process.usage()

    def console(self) -> str:
        return self._console.text()

    async def wait(self) -> str:
        await self._process.ended.wait()
        return self._explain_end()

    async def detach(self) -> None:
        if self._resetting:
            await asyncio.wait([self._resetting])
        self._disconnect()
        self._console.close()
        self._log.close()
        self._process.close()

    async def destroy(self) -> None:
        # Remove only once, since the id may be another VM's by the second time.
        if not self.removed:
            await self._remove(self.id)
            self.removed = True

    async def end(self) -> None:
        """Kills the VMM and closes our handles to it. The driver removes the rest."""
        if self._process.is_running():
            self._reason = self._reason or "the VM was destroyed"
        if await self._process.end():
            self._explain_end()
        await self.detach()

    @asynccontextmanager
    async def _calling(
        self, verb: str, seconds: float = limits.CALL_SECONDS
    ) -> AsyncIterator[None]:
        """Holds this VM's lock, with a timeout, and turns any failure into a `DriverError`."""
        failed = f"cannot {verb} VM {self.id}"
        async with self._lock:
            try:
                if not self._process.is_running():
                    raise ConnectionRefusedError("it is detached")
                async with asyncio.timeout(seconds):
                    yield
            except TimeoutError as error:
                raise DriverError(f"{failed}: no answer in {seconds:.0f} s") from error
            except (OSError, VmmError) as error:
                if isinstance(error, ConnectionError):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._process.ended.wait(), EXIT_REASON_SECONDS)
                ended = self._process.ended.is_set() and not isinstance(error, VmmError)
                cause = self._explain_end() if ended else one_line(str(error))
                raise DriverError(f"{failed}: {cause}") from error

    async def _unless_ended(self, work: Coroutine[None, None, T]) -> T:
        """Awaits `work`, but fails as soon as the VMM dies, since it might wait for ever."""
        task = asyncio.create_task(work)
        ended = asyncio.create_task(self._process.ended.wait())
        try:
            await asyncio.wait([task, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            ended.cancel()
            await asyncio.gather(task, ended, return_exceptions=True)
        if task.cancelled():
            raise ConnectionResetError("the VMM ended")
        return task.result()

    async def _capture(self, ram_file: int) -> tuple[bytes, list[Extent]]:
        """Device state and memory, as they were at one instant."""
        # Devices first: saving them may write to the guest's memory.
        state = await self._device_state()
        return state, await in_own_thread(lambda: self._copy_memory(ram_file))

    def _copy_memory(self, ram_file: int) -> list[Extent]:
        regions = self._record.regions
        size = sum(region.length for region in regions)
        if self._record.restored:
            with self._jail.open_image(size) as image:
                reflinks.clone_file(image.fileno(), ram_file)
        else:
            os.ftruncate(ram_file, size)
        return pages.copy_written(self.pid, regions, ram_file)

    async def _device_state(self) -> bytes:
        async with self._jail.output(SAVED_STATE) as file:
            await self._vmm.save_devices(self._jail, SAVED_STATE)
            # What a good save made the VMM log would be mistaken for the cause of a later end.
            self._log.clear()
            state = await in_own_thread(lambda: file.read(limits.MAX_DEVICE_STATE_BYTES + 1))
        if not 0 < len(state) <= limits.MAX_DEVICE_STATE_BYTES:
            raise VmmError("its device state is empty or too large")
        return state

    def _charge_kernel_thread(self) -> None:
        if pid := self._vmm.kernel_thread(self.pid):
            self._cgroups.charge_cpu(self.id, pid)

    def _explain_end(self) -> str:
        self._reason = self._reason or explain_end(
            self._process.returncode,
            self._cgroups.ran_out_of_memory(self.id),
            self._console.text(),
            self._log.text(),
        )
        return self._reason

    def _watch_console(self, console: bytes) -> None:
        if has_halted(console):
            self._process.kill()
        elif self._resets_left and not self._resetting and NO_TIMER.encode() in console:
            self._resets_left -= 1
            self._resetting = asyncio.create_task(self._reset())

    async def _reset(self) -> None:
        # If this fails, so does the boot, since its agent never answers.
        with suppress(DriverError):
            async with self._calling("reset"):
                await self._vmm.reset(self._jail)
        self._console.clear()
        self._resetting = None

    def _disconnect(self) -> None:
        if self._agent:
            self._agent.transport.abort()
            self._agent = None


def _create(path: Path, undo: ExitStack) -> BinaryIO:
    """A new file: an existing one may be mapped by a VM."""
    file = open(path, "xb")  # noqa: SIM115
    undo.callback(path.unlink, missing_ok=True)
    os.fchmod(file.fileno(), 0o444)
    return file
