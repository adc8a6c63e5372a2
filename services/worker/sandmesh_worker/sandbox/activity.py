"""Detects whether each sandbox is in use. The controller decides what to do with an idle one."""

import time
from collections.abc import Iterable

from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.storage.records import State

# Over less than this, the kernel's ticks make any use look like much.
_SHORTEST_SAMPLE_SECONDS = 1.0


class Activity:
    """Updates each running sandbox's last active time from its traffic, readers and CPU use."""

    def __init__(self, idle_cpu_percent: float) -> None:
        self._idle_share = idle_cpu_percent / 100
        # By VM: when it was last sampled, and its CPU time then.
        self._samples: dict[str, tuple[float, float]] = {}

    def measure(self, sandboxes: Iterable[Sandbox]) -> None:
        now, earlier, self._samples = time.monotonic(), self._samples, {}
        for sandbox in sandboxes:
            status = sandbox.status
            if sandbox.machine is None or sandbox.record.state is not State.RUNNING:
                continue
            vm = sandbox.machine.vm
            sandbox.note_traffic()
            last = earlier.get(vm.id)
            if last and now - last[0] < _SHORTEST_SAMPLE_SECONDS:
                self._samples[vm.id] = last
                continue
            self._samples[vm.id] = (now, used := vm.cpu_seconds())
            if last and used - last[1] > self._idle_share * (now - last[0]):
                status.touch()
