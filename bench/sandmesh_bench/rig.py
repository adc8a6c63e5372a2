"""The fixture that benchmarks share: a running stack, a client of it, and its floor."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from sandmesh import AsyncClient, AsyncSandbox
from sandmesh_bench import machine
from sandmesh_bench.figures import Laps
from sandmesh_bench.floor import ECHO, Floor, open_floor
from sandmesh_bench.plan import Plan
from sandmesh_checks.harness.failure import Failure, NotTested, expect
from sandmesh_checks.harness.stack import Stack
from sandmesh_guest.assets import BUILT_IN, find_template
from sandmesh_worker import limits
from sandmesh_worker.storage.snapshots import UNSEALED
from sandmesh_worker.vm import pool

# One more MiB of sparse disk makes a shape that the pool does not hold, and changes nothing else.
UNPOOLED = {"disk_mib": limits.DEFAULT_DISK_MIB + 1}
# A policy with rules in it, so that enforcing it is real work.
ALLOW = ("pypi.example.com", "*.example.org", "db.example.com:5432")
LABELS = {"suite": "bench"}

_POOL_SECONDS = 120
_SEAL_SECONDS = 1800
# The services count as idle once they use less than this share of a core for this long.
_IDLE_SHARE, _IDLE_SECONDS, _IDLE_TRIES = 0.1, 0.1, 30


@dataclass(frozen=True)
class Start:
    """The worker's own account of one start."""

    pooled: bool
    stages: dict[str, float]


@dataclass
class Rig:
    """Creates sandboxes in the stack, waits for it to go idle, and times its services."""

    plan: Plan
    stack: Stack
    client: AsyncClient
    floor: Floor
    services: dict[str, int]

    async def create(
        self, *, disk_mib: int | None = None, memory_mib: int | None = None
    ) -> AsyncSandbox:
        return await self.client.create(
            disk_mib=disk_mib, memory_mib=memory_mib, allow=ALLOW, labels=LABELS
        )

    async def create_built_in(self, name: str) -> AsyncSandbox:
        """Creates from a template that is built on first use, which a benchmark cannot do."""
        if not find_template(self.stack.settings.cache, BUILT_IN[name]):
            raise NotTested(f"{name} is not built; run `sandmesh template prepare {name}`")
        return await self.client.create(name, allow=ALLOW, labels=LABELS, idle_action="none")

    async def warm_up(self, **shape: int) -> None:
        """Boots the shape if it is new, and fills connections and caches. It is never counted."""
        async with await self.create(**shape) as box:
            await first_output(box, Laps())

    async def sleep_briefly(self) -> None:
        """Sleeps between short samples, so that the tail of one is not counted in the next."""
        await asyncio.sleep(0.02)

    async def wait_until_idle(self) -> None:
        """Waits for a full pool and idle services, so that no earlier work lands in a sample."""
        ready = (self.stack.home / "worker" / pool.FOLDER).glob
        deadline = time.monotonic() + _POOL_SECONDS
        while len(list(ready(f"*/{pool.READY}"))) < self.stack.settings.pool_size:
            expect(time.monotonic() < deadline, "the warm pool does not fill")
            await asyncio.sleep(0.02)
        deadline += _SEAL_SECONDS
        while any((self.stack.home / "worker/snapshots").glob(f"snp_*/{UNSEALED}")):
            expect(time.monotonic() < deadline, "a snapshot does not get its checksums")
            await asyncio.sleep(0.02)
        for _ in range(_IDLE_TRIES):
            with self.metering() as used:
                await asyncio.sleep(_IDLE_SECONDS)
            if sum(used.values()) < _IDLE_SHARE * _IDLE_SECONDS * 1000:
                return

    async def wait_for_snapshots(self, count: int) -> None:
        """Waits until the worker has collected all but so many snapshots."""
        deadline = time.monotonic() + _POOL_SECONDS
        while len(os.listdir(self.stack.home / "worker/snapshots")) > count:
            expect(time.monotonic() < deadline, "unused snapshots are not collected")
            await asyncio.sleep(0.02)

    @contextmanager
    def metering(self) -> Iterator[dict[str, float]]:
        """Fills the dictionary, on leaving, with each service's CPU time in the block."""
        used: dict[str, float] = {}
        before = {name: machine.cpu_ms(pid) for name, pid in self.services.items()}
        yield used
        used |= {name: machine.cpu_ms(pid) - before[name] for name, pid in self.services.items()}

    @contextmanager
    def timing(self) -> Iterator[Laps]:
        """Laps that also get, as stages, the CPU time of this client and of each service."""
        with self.metering() as used:
            began, laps = time.process_time(), Laps()
            yield laps
            laps.stages["CPU of the client"] = (time.process_time() - began) * 1000
        laps.stages |= {f"CPU of {name}": spent for name, spent in used.items()}

    def start_of(self, box: AsyncSandbox) -> Start:
        """Reads the sandbox's latest start from the worker's log."""
        started = "started a sandbox"
        return Start(self._latest(box, started)["pooled"], self.stages_of(box, started))

    def stages_of(self, box: AsyncSandbox, event: str) -> dict[str, float]:
        """The worker's own timing of the latest such event."""
        return {f"in the worker: {name}": ms for name, ms in self._latest(box, event)["ms"].items()}

    def _latest(self, box: AsyncSandbox, event: str) -> Any:
        for line in reversed(self.stack.log("worker").splitlines()):
            if box.id in line and (logged := json.loads(line))["event"] == event:
                return logged
        raise Failure(f"the worker's log has no {event!r} for {box.id}")

    async def clear(self) -> None:
        await self.client.purge(labels=LABELS)


async def first_output(box: AsyncSandbox, laps: Laps) -> None:
    """Runs `echo` to its outcome in one call, as `BareVm.first_output` does."""
    expect(bool((await box.run(ECHO)).stdout), "the command printed nothing")
    laps.lap("command")


@asynccontextmanager
async def open_rig(plan: Plan, stack: Stack) -> AsyncIterator[Rig]:
    async with (
        AsyncClient(url=stack.url, api_key=stack.api_key) as client,
        open_floor(stack.settings) as floor,
    ):
        yield Rig(plan, stack, client, floor, machine.service_processes(stack))
