"""Starts and adopts confined VMMs of either kind, each VM on its own copy of its VMM."""

import asyncio
import os
import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from sandmesh_common.compatibility import Compatibility
from sandmesh_common.settings.drivers import DriverSettings
from sandmesh_worker.drivers import host, limits
from sandmesh_worker.drivers.console import open_pipe
from sandmesh_worker.drivers.interface import DriverError, MemoryImage, MissingVmmError, Vm, VmSpec
from sandmesh_worker.drivers.jail import Jail
from sandmesh_worker.drivers.jails import Jails
from sandmesh_worker.drivers.library import KeptVmm, VmmFiles, VmmLibrary
from sandmesh_worker.drivers.migration import FIRST_MACHINES, inherit_vmms
from sandmesh_worker.drivers.process import Identity, Process, spawn
from sandmesh_worker.drivers.record import Record, read_record
from sandmesh_worker.drivers.uids import recorded_uid
from sandmesh_worker.drivers.vm import JailedVm
from sandmesh_worker.drivers.vmm import Vmm
from sandmesh_worker.threads import enter_network_namespace, in_own_thread, to_completion

_MAC = re.compile(r"[0-9A-Fa-f]{2}(:[0-9A-Fa-f]{2}){5}")


class JailingDriver(Jails):
    """Implements `Driver` for any `Vmm`, with a jail, a user id and cgroups for each VM."""

    def __init__(self, vmm: Vmm, settings: DriverSettings, folder: Path) -> None:
        """Adds the VMM to the library in `folder`. The first time, it blocks while it copies."""
        super().__init__(settings, folder)
        self._vmm = vmm
        self.vmms = VmmLibrary(folder.resolve() / "vmms")
        inherit_vmms(folder, self.vmms)
        self._current = self.vmms.add(vmm.files, vmm.machine)
        self.name: str = vmm.files.driver
        self.version = vmm.files.version
        self.hardware_isolation = vmm.hardware_isolation
        self.compatibility = str(self._current.compatibility(vmm.processor))
        self.boot_key = f"{self.compatibility}/{host.fingerprint()}"
        self._first_machine = FIRST_MACHINES[self.name]
        # The current VMM can also restore a snapshot of 0.1.0 that the same version saved.
        revision = self._first_machine.revision
        self._fallback_vmm = replace(self._current.compatibility(""), machine=revision).vmm

    def kept_vmms(self) -> list[str]:
        return sorted({self._fallback_vmm, *(name for name, _ in self._inherited())})

    def retire_vmms(self, needed: Collection[str], *, keep_inherited: bool) -> list[Path]:
        parsed = list(filter(None, map(Compatibility.parse, needed)))
        names = {each.vmm for each in parsed if not each.digest}
        digests = {self._current.manifest.digest, *(each.digest for each in parsed)}
        for kept in self.vmms.listed():
            if kept.inherited and (keep_inherited or kept.compatibility("").vmm in names):
                digests.add(kept.manifest.digest)
        return self.vmms.retire_all_but(digests)

    async def boot(self, spec: VmSpec) -> Vm:
        return await self._start(spec, None)

    async def restore(self, spec: VmSpec, image: MemoryImage) -> Vm:
        return await self._start(spec, image)

    async def adopt(self, vm_id: str) -> Vm | None:
        folder = self._folder(vm_id)
        async with self._lock(vm_id):
            record, uid = read_record(folder), recorded_uid(folder)
            if record is None or uid is None or record.driver != self.name:
                return None
            process = Process.find(record.process)
            if process is None:
                return None
            if not process.is_running():
                await process.end()
                return None
            if earlier := self._vms.get(vm_id):
                await earlier.detach()
            jail = Jail(folder, folder / self._vmm.root, uid)
            vm = self._vms[vm_id] = JailedVm(self._vmm, jail, process, self._cgroups, self.remove)
            try:
                vm.take_over(await self._vmm_of(vm, record), record)
            except DriverError:
                # A VMM that cannot say its version cannot be saved either.
                return None
            return vm

    async def _vmm_of(self, vm: JailedVm, record: Record) -> KeptVmm:
        if kept := await asyncio.to_thread(self.vmms.find, record.vmm):
            return kept
        # Its copy is damaged, or 0.1.0 started it. Either way the live process has the files.
        listed = (kept.manifest for kept in self.vmms.listed())
        machine = next((m.machine for m in listed if m.digest == record.vmm), self._first_machine)
        return await asyncio.to_thread(self.vmms.add, await vm.identify(), machine)

    def _vmm_for(self, image: MemoryImage | None) -> KeptVmm:
        """The VMM that saved an image, or the current one. Blocks."""
        text = image.compatibility if image else ""
        if text in ("", self.compatibility):
            digest = self._current.manifest.digest
            return self.vmms.find(digest) or self.vmms.add(self._vmm.files, self._vmm.machine)
        saved = Compatibility.parse(text)
        if saved is None or saved.driver != self.name:
            raise MissingVmmError(f"{self.name} cannot restore what {text} saved")
        digests = [saved.digest, *(each for name, each in self._inherited() if name == saved.vmm)]
        if kept := next(filter(None, map(self.vmms.find, digests)), None):
            return kept
        if saved.vmm == self._fallback_vmm:
            files = VmmFiles(self._vmm.files.driver, self.version, self._current.paths)
            return self.vmms.add(files, self._first_machine)
        raise MissingVmmError(f"this worker's copy of {saved.vmm} is missing or damaged")

    def _inherited(self) -> list[tuple[str, str]]:
        """The name and the digest of each VMM that 0.1.0 left here."""
        kept = (each.compatibility("") for each in self.vmms.listed() if each.inherited)
        return [(each.vmm, each.digest) for each in kept]

    async def _start(self, spec: VmSpec, image: MemoryImage | None) -> Vm:
        folder = self._folder(spec.id)
        if not (spec.offline or _MAC.fullmatch(spec.mac)):
            raise DriverError(f"{spec.mac!r} is not a MAC address")
        async with self._lock(spec.id):
            if folder.exists():
                raise DriverError(f"VM {spec.id} already exists; remove it first")
            try:
                vm, kept, identity = await to_completion(self._launch(folder, spec, image))
                await vm.start(kept, spec, identity, restoring=image is not None)
            except BaseException as error:
                await to_completion(self._remove(folder))
                if isinstance(error, OSError):
                    verb = "restore" if image else "boot"
                    raise DriverError(f"cannot {verb} VM {spec.id}: {error}") from error
                raise
            return vm

    async def _launch(
        self, folder: Path, spec: VmSpec, image: MemoryImage | None
    ) -> tuple[JailedVm, KeptVmm, Identity]:
        # The pipes stay open until the VM reads them: they may hold why the VMM did not start.
        with ExitStack() as pipes:
            jail, kept, identity = await in_own_thread(
                lambda: self._spawn(folder, spec, image, pipes)
            )
            vm = JailedVm(self._vmm, jail, Process(identity.pid), self._cgroups, self.remove)
        self._vms[spec.id] = vm
        return vm, kept, identity

    def _spawn(
        self, folder: Path, spec: VmSpec, image: MemoryImage | None, pipes: ExitStack
    ) -> tuple[Jail, KeptVmm, Identity]:
        kept = self._vmm_for(image)
        folder.mkdir(mode=0o700)
        jail = Jail(folder, folder / self._vmm.root, self._uids.claim(folder))
        jail.populate(spec, image)
        cgroups = self._cgroups.create(spec.id, spec.vcpus, spec.memory_mib)
        outputs = []
        for path in (jail.console_pipe, jail.log_pipe):
            os.mkfifo(path, 0o600)
            outputs.append(open_pipe(path))
            pipes.callback(os.close, outputs[-1])
        enter_network_namespace(spec.network_namespace)
        # A VMM writes only its disk and its device state, and the jailer one copy of the VMM.
        sizes = (path.stat().st_size for path in (spec.writable_disk, *kept.paths.values()))
        max_file_bytes = max(*sizes, limits.MAX_DEVICE_STATE_BYTES)
        with ExitStack() as opened:
            launch = self._vmm.prepare_launch(kept, jail, spec, image is not None, opened)
            return jail, kept, spawn(launch, cgroups, max_file_bytes, *outputs)
