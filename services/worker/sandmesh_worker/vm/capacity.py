"""Accounts for the memory, vCPUs, VMs and disk that this host can hold."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence, Set
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from sandmesh.v1 import workers_pb2
from sandmesh_common.internal.v1.controller_pb2 import Overcommit
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.failures import disk_full
from sandmesh_worker.storage.assets import Shape
from sandmesh_worker.volume import Volume

MIB = 1 << 20


def _headroom(budget: int, used: int, available: int) -> int:
    return min(budget - used, available - limits.HOST_RESERVE_MIB)


def memory_offer(budget: int, overcommit: float, held: int, used: int, available: int) -> int:
    """How much guest memory may be handed out in all, with `held` out and `used` of it touched.

    Past the budget, a VM is admitted only while all of its memory would still fit beside what
    is measured, in the budget and in what the host has available.
    """
    return max(budget, min(int(budget * overcommit), held + _headroom(budget, used, available)))


def available_memory_mib() -> int:
    found = re.search(r"^MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(found[1]) >> 10 if found else 0


class Occupancy:
    """The shape of every VM that exists or is about to, whoever it is for."""

    def __init__(self) -> None:
        # Evicts pooled VMs until the others fit.
        self.evict_pooled: Callable[[], Awaitable[None]] | None = None
        self._by_slot: dict[int, Shape] = {}
        self._expected: list[Shape] = []

    @contextmanager
    def expecting(self, shape: Shape) -> Iterator[None]:
        """Counts a VM that has no slot yet."""
        self._expected.append(shape)
        try:
            yield
        finally:
            self._expected.remove(shape)

    def add(self, slot: int, shape: Shape) -> None:
        """Counts a VM for as long as its slot is claimed."""
        self._by_slot[slot] = shape

    def shapes(self, claimed: Set[int]) -> list[Shape]:
        return [
            *(shape for slot, shape in self._by_slot.items() if slot in claimed),
            *self._expected,
        ]


class Capacity:
    """The worker's limits, and its free disk. `total` is what the controller may place here."""

    def __init__(self, settings: WorkerServiceSettings, volume: Volume) -> None:
        self._volume = volume
        self._ballast = volume.folder / "ballast"
        self._reserve_mib = settings.worker_disk_reserve_mib
        host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
        self._overcommit = settings.worker_memory_overcommit
        self._budget_mib = settings.worker_memory_mib or max(
            host_mib * 85 // 100 - limits.HOST_RESERVE_MIB, limits.DEFAULT_MEMORY_MIB
        )
        self._reserved_bytes = 0
        self._most_uids = settings.vm_uid_count
        self.total = workers_pb2.Capacity(
            sandboxes=settings.worker_sandboxes,
            vcpus=settings.worker_vcpus or len(os.sched_getaffinity(0)) * limits.VCPUS_PER_CORE,
            memory_mib=self._budget_mib,
            disk_mib=volume.total_bytes() // MIB,
        )

    def holds(self, shapes: Sequence[Shape]) -> bool:
        return (
            len(shapes) <= min(self.total.sandboxes, self._most_uids)
            and sum(shape.vcpus for shape in shapes) <= self.total.vcpus
            and sum(shape.memory_mib for shape in shapes) <= self.total.memory_mib
        )

    def review_memory(self, held_mib: int, measure_bytes: Callable[[], int]) -> Overcommit | None:
        """Sets the capacity's memory from what sandboxes hold, and what they really use."""
        if self._overcommit <= 1:
            return None
        budget, used, available = self._budget_mib, measure_bytes() // MIB, available_memory_mib()
        self.total.memory_mib = memory_offer(budget, self._overcommit, held_mib, used, available)
        return Overcommit(budget_mib=budget, headroom_mib=_headroom(budget, used, available))

    def spare_disk_mib(self) -> int:
        """Free disk beyond the reserve. Negative once the reserve is being used."""
        return (self._free_bytes() - self._reserved_bytes) // MIB - self._reserve_mib

    def require_disk(self, action: str) -> None:
        if self.spare_disk_mib() <= 0:
            raise disk_full(action)

    @asynccontextmanager
    async def reserving(self, size_bytes: int, action: str) -> AsyncIterator[None]:
        """Sets room aside for what the block will write, or raises `DISK_FULL`."""
        if self.spare_disk_mib() * MIB < size_bytes:
            raise disk_full(action)
        self._reserved_bytes += size_bytes
        try:
            yield
        finally:
            self._reserved_bytes -= size_bytes

    def balance_ballast(self) -> None:
        """Keeps a ballast file while the disk has space, and deletes it when the disk fills.

        Guests' disks are sparse, so they can fill the host's whatever admission has reserved.
        """
        free = self._free_bytes()
        if free < limits.BALLAST_BYTES // 4:
            self._ballast.unlink(missing_ok=True)
        elif free > 2 * limits.BALLAST_BYTES and not self._ballast.exists():
            with suppress(OSError), self._ballast.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, limits.BALLAST_BYTES)

    async def provide_slack(self) -> None:
        slack = limits.SLACK_BYTES + self._reserved_bytes
        await in_thread(self._volume.provide, slack, self._reserve_mib * MIB // 2)
        await in_thread(self._volume.give_back, 2 * slack)

    async def keep_providing_slack(self) -> None:
        while True:
            await asyncio.sleep(limits.SLACK_SECONDS)
            await self.provide_slack()

    def _free_bytes(self) -> int:
        return self._volume.free_bytes() + self._volume.host_free_bytes()
