"""Accounts for the memory, vCPUs, VMs and disk that this host can hold."""

import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence, Set
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path

from sandmesh.v1 import workers_pb2
from sandmesh_common.internal.v1.controller_pb2 import Overcommit
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker import limits
from sandmesh_worker.failures import disk_full
from sandmesh_worker.storage.assets import Shape
from sandmesh_worker.vm.disk_space import DiskSpace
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

    def shape_in(self, slot: int) -> Shape:
        return self._by_slot[slot]

    def shapes(self, claimed: Set[int]) -> list[Shape]:
        return [
            *(shape for slot, shape in self._by_slot.items() if slot in claimed),
            *self._expected,
        ]


class Capacity:
    """The worker's limits, and its free disk. `total` is what the controller may place here."""

    def __init__(self, settings: WorkerServiceSettings, volume: Volume) -> None:
        self.disk = DiskSpace(volume, settings.worker_disk_reserve_mib * MIB)
        host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
        self._overcommit = settings.worker_memory_overcommit
        self._budget_mib = settings.worker_memory_mib or max(
            host_mib * 85 // 100 - limits.HOST_RESERVE_MIB, limits.DEFAULT_MEMORY_MIB
        )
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
        """Free disk beyond the reserve, which new work may use. Negative once that is in use."""
        return self.disk.room().spare // MIB

    def require_disk(self, action: str) -> None:
        """Refuses new work once no disk is spare."""
        if self.disk.room().spare <= 0:
            raise disk_full(action, self.disk.use)

    def reserving(self, size_bytes: int, action: str) -> AbstractAsyncContextManager[None]:
        """Sets room aside for what the block will write, or raises `DISK_FULL`."""
        return self.disk.reserving(size_bytes, action)
