"""Sums what one sandbox's VMs use, from the host's view of each VMM."""

import time

from sandmesh.v1.reports_pb2 import CumulativeUsage
from sandmesh_common.internal.v1.stays_pb2 import MeterReading
from sandmesh_worker.drivers.interface import Vm

# Memory costs far more to read than CPU time, and a guest needs CPU time to change it.
_CPU_SECONDS_PER_MEMORY_READ = 0.05


class Meter:
    """Adds the difference between readings to `usage`. Save both at once, or it may count twice."""

    def __init__(self, usage: CumulativeUsage, reading: MeterReading) -> None:
        self.usage = usage
        self.reading = reading
        self.vm: Vm | None = None
        self._cpu_at_memory_read = 0.0

    def attach(self, vm: Vm) -> None:
        """Counts `vm` from now on, which leaves out a pooled VM's past. An adopted one goes on."""
        self.sample(exact=True)
        if self.reading.vm_id != vm.id:
            self.reading = MeterReading(
                vm_id=vm.id, vm_cpu_seconds=vm.cpu_seconds(), time=time.time()
            )
        self.vm, self._cpu_at_memory_read = vm, self.reading.vm_cpu_seconds

    def detach(self) -> None:
        """Takes a last reading. Call it before the VM ends."""
        self.sample(exact=True)
        self.vm, self.reading = None, MeterReading()

    def sample(self, *, exact: bool = False) -> None:
        if self.vm is None:
            return
        usage, reading, now = self.usage, self.reading, time.time()
        elapsed = max(0.0, now - reading.time)
        cpu = max(self.vm.cpu_seconds(), reading.vm_cpu_seconds)
        usage.cpu_seconds += cpu - reading.vm_cpu_seconds
        usage.running_seconds += elapsed * reading.running
        earlier_memory = reading.memory_bytes
        reading.vm_cpu_seconds, reading.time = cpu, now
        if exact or cpu - self._cpu_at_memory_read >= _CPU_SECONDS_PER_MEMORY_READ:
            self._cpu_at_memory_read = cpu
            reading.memory_bytes = self.vm.usage().memory_bytes
            usage.peak_memory_bytes = max(usage.peak_memory_bytes, reading.memory_bytes)
        # A VM's first reading also stands for the time before it, or a short life would be free.
        usage.memory_byte_seconds += elapsed * (earlier_memory or reading.memory_bytes)
