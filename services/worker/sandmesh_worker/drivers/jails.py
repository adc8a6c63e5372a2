"""Finds and removes what VMs have on the host. It needs no VMM, so a stack can always stop.

A VM's folder is the first thing made and the last removed, and its record is written only once it
has started. So wherever a worker dies, `existing` lists the VM, `adopt` takes it only if it is
whole, and `remove` finds the rest.
"""

import asyncio
import re
import shutil
from contextlib import closing, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from sandmesh_common.settings.drivers import DriverSettings
from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.cgroups import Cgroups
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.drivers.jail import clear
from sandmesh_worker.drivers.process import Process, still_exists
from sandmesh_worker.drivers.record import read_record
from sandmesh_worker.drivers.uids import Uids
from sandmesh_worker.drivers.vm import JailedVm
from sandmesh_worker.threads import to_completion

JAILS = "jails"
# An id names a folder and a cgroup.
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")


def running_drivers(folder: Path, ignoring: str) -> set[str]:
    """The drivers that started the VMs whose processes still exist."""
    records = (read_record(jail) for jail in (folder / JAILS).glob("*/") if jail.name != ignoring)
    return {record.driver for record in records if record and still_exists(record.process)}


class Jails:
    """The part of a driver that lists and removes VMs, with one lock for each VM id."""

    def __init__(self, settings: DriverSettings, folder: Path) -> None:
        self._jails = folder.resolve() / JAILS
        self._jails.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._cgroups = Cgroups(settings.stack_id)
        ids = range(settings.vm_first_uid, settings.vm_first_uid + settings.vm_uid_count)
        self._uids = Uids(settings.run_dir.parent / "uids", ids)
        self._vms: dict[str, JailedVm] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def existing(self) -> list[str]:
        return sorted({folder.name for folder in self._jails.glob("*/")} | self._cgroups.existing())

    async def remove(self, vm_id: str) -> None:
        async with self._lock(vm_id):
            await to_completion(self._remove(self._folder(vm_id)))

    async def close(self) -> None:
        self._cgroups.remove_parents()

    async def _remove(self, folder: Path) -> None:
        try:
            async with asyncio.timeout(limits.EXIT_SECONDS):
                await self._end_processes(folder)
            await asyncio.to_thread(self._remove_files, folder)
        except TimeoutError as error:
            raise DriverError(f"cannot remove VM {folder.name}: its VMM does not die") from error
        except OSError as error:
            raise DriverError(f"cannot remove VM {folder.name}: {error}") from error
        if vm := self._vms.pop(folder.name, None):
            vm.removed = True

    async def _end_processes(self, folder: Path) -> None:
        vm_id = folder.name
        if vm := self._vms.get(vm_id):
            await vm.end()
        if (record := read_record(folder)) and (process := Process.find(record.process)):
            await process.end()
        # A VMM that has yet to join its cgroups fails to start once they are gone.
        while not await asyncio.to_thread(self._cgroups.remove, vm_id):
            # All at once, since KVM's own thread ends only with its VMM.
            await asyncio.gather(*(self._end(vm_id, pid) for pid in self._cgroups.members(vm_id)))
            await asyncio.sleep(limits.POLL_SECONDS)

    async def _end(self, vm_id: str, pid: int) -> None:
        with suppress(ProcessLookupError), closing(Process(pid)) as process:
            # Again, since the pid could have changed hands before it was opened.
            if pid in self._cgroups.members(vm_id):
                await process.end()

    def _remove_files(self, folder: Path) -> None:
        if folder.exists():
            # The id is free only once it owns nothing.
            clear(folder)
            self._uids.release(folder)
            shutil.rmtree(folder)

    def _folder(self, vm_id: str) -> Path:
        if not _ID.fullmatch(vm_id):
            raise DriverError(f"{vm_id!r} cannot name a VM")
        return self._jails / vm_id

    def _lock(self, vm_id: str) -> asyncio.Lock:
        return self._locks.setdefault(vm_id, asyncio.Lock())
