"""Stores a sandbox's usage over time, in a file of a fixed size. Everything blocks.

The file has a ring of slots for each resolution, and a time decides its slot. So there is no
position to recover after a crash, and nothing to trim.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from sandmesh.v1.sandboxes_pb2 import Resources, UsageSample

FILE = "usage"
SAMPLE_SECONDS = 5

_SLOT = struct.Struct("<Iffqqiii")


class Reading(NamedTuple):
    """What a VM used in the `seconds` that it was watched for, and its size."""

    time: int
    seconds: float
    # Its CPU time, divided by its vCPUs.
    busy_seconds: float
    memory_bytes: int
    disk_bytes: int
    vcpus: int
    memory_mib: int
    disk_mib: int


class _Ring(NamedTuple):
    step: int
    slots: int
    first_slot: int

    def offset_of(self, time: int) -> int:
        return (self.first_slot + time // self.step % self.slots) * _SLOT.size

    def readings(self, data: bytes) -> Iterator[Reading]:
        """Leaves out the slots that are empty or damaged."""
        start = self.first_slot * _SLOT.size
        end = min(start + self.slots * _SLOT.size, len(data) - _SLOT.size + 1)
        for offset in range(start, end, _SLOT.size):
            reading = Reading(*_SLOT.unpack_from(data, offset))
            if reading.seconds > 0 and self.offset_of(reading.time) == offset:
                yield reading


# An hour and a day, in 85 KiB.
_FINE = _Ring(SAMPLE_SECONDS, 720, 0)
_COARSE = _Ring(60, 1440, _FINE.slots)


def add(path: Path, reading: Reading) -> None:
    """Merges a reading into its slot of each ring. The file must exist."""
    with path.open("r+b", buffering=0) as file:
        for ring in (_FINE, _COARSE):
            new = reading._replace(time=reading.time - reading.time % ring.step)
            offset = ring.offset_of(new.time)
            stored = os.pread(file.fileno(), _SLOT.size, offset).ljust(_SLOT.size, b"\0")
            if (old := Reading(*_SLOT.unpack(stored))).time == new.time:
                new = new._replace(
                    seconds=old.seconds + new.seconds,
                    busy_seconds=old.busy_seconds + new.busy_seconds,
                    memory_bytes=max(old.memory_bytes, new.memory_bytes),
                    disk_bytes=max(old.disk_bytes, new.disk_bytes),
                )
            os.pwrite(file.fileno(), _SLOT.pack(*new), offset)


def read(path: Path, start: float, end: float) -> list[UsageSample]:
    """The samples that overlap these times, oldest first. No two overlap each other."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    fine, coarse = sorted(_FINE.readings(data)), sorted(_COARSE.readings(data))
    if not fine:
        return []
    # From the last reading and not from now, so that a suspended sandbox keeps what it has.
    last = fine[-1].time - fine[-1].time % _COARSE.step
    fine_from = last + _COARSE.step - _FINE.step * _FINE.slots
    coarse_from = last + _COARSE.step - _COARSE.step * _COARSE.slots
    kept = [(each, _COARSE.step) for each in coarse if coarse_from <= each.time < fine_from]
    kept += [(each, _FINE.step) for each in fine if each.time >= fine_from]
    return [_sample(each, step) for each, step in kept if start - step < each.time <= end]


def _sample(reading: Reading, step: int) -> UsageSample:
    return UsageSample(
        start_time=Timestamp(seconds=reading.time),
        interval=Duration(seconds=step),
        # The VMM's own threads count too, so it can pass the whole.
        cpu_percent=round(100 * min(1.0, max(0.0, reading.busy_seconds / reading.seconds)), 2),
        memory_bytes=reading.memory_bytes,
        disk_bytes=reading.disk_bytes,
        resources=Resources(
            vcpus=reading.vcpus, memory_mib=reading.memory_mib, disk_mib=reading.disk_mib
        ),
    )
