"""Samples each running sandbox's usage, from outside its guest."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from sandmesh_worker.blocking import in_thread
from sandmesh_worker.history import usage_samples
from sandmesh_worker.history.usage_samples import SAMPLE_SECONDS, Reading
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.records import State


class Sampler:
    """Adds a reading to each running sandbox's samples, at the end of each interval."""

    def __init__(self, sandboxes: Iterable[Sandbox]) -> None:
        self._sandboxes = sandboxes
        # By VM: when it was last read, and its CPU time then.
        self._last: dict[str, tuple[float, float]] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS - time.time() % SAMPLE_SECONDS)
            if readings := self._read():
                await in_thread(_store, readings)

    def _read(self) -> list[tuple[Sandbox, Reading]]:
        earlier, self._last, readings = self._last, {}, []
        # In the interval that has just ended, even if the timer is a little early or late.
        when = int(time.time() - SAMPLE_SECONDS / 2)
        for sandbox in self._sandboxes:
            machine, vm_info = sandbox.machine, sandbox.record.vm_info
            if machine is None or vm_info is None or sandbox.record.state is not State.RUNNING:
                continue
            vm, shape = machine.vm, vm_info.boot_spec.shape
            now, used = time.monotonic(), vm.usage()
            if vm.id in earlier:
                then, cpu_seconds = earlier[vm.id]
                busy = (used.cpu_seconds - cpu_seconds) / shape.vcpus
                reading = Reading(
                    when, now - then, busy, used.memory_bytes, 0, **shape.model_dump()
                )
                readings.append((sandbox, reading))
            else:
                try:
                    # Not in the thread, where it could land in a folder that is being removed.
                    (sandbox.folder / usage_samples.FILE).touch(mode=0o600)
                except OSError:
                    continue
            self._last[vm.id] = (now, used.cpu_seconds)
        return readings


def _store(readings: list[tuple[Sandbox, Reading]]) -> None:
    for sandbox, reading in readings:
        # A full disk costs samples, and nothing else.
        with suppress(OSError):
            whole = reading._replace(disk_bytes=sparse.allocated_bytes(sandbox.disk))
            usage_samples.add(sandbox.folder / usage_samples.FILE, whole)
