"""Watches the worker's disk, holds and releases VMs, and resizes the volume.

It has two threads of its own: a busy event loop must not delay a hold, and nor must a resize.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import prometheus_client

from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.limits import MAX_BYTES_PER_SECOND
from sandmesh_worker.vm.disk_space import DiskSpace
from sandmesh_worker.vm.machine import Launcher, Machine
from sandmesh_worker.vm.pressure import Pressure, Room, seconds_to_next_look, slack_error

# Guests can keep every core busy.
_NICENESS = -15

_HOLDS = prometheus_client.Counter(
    "sandmesh_worker_holds", "Times a VM was paused for lack of disk."
)


class DiskWatch:
    """Applies `Pressure`'s decisions to the launcher's VMs."""

    def __init__(self, disk: DiskSpace, launcher: Launcher) -> None:
        self._disk = disk
        self._machines = launcher.machines
        # No sandbox may ask for more than the default. Its commands' output is written here too.
        self._rate = (launcher.rates.disk_mib_per_second << 20) + MAX_BYTES_PER_SECOND
        self._pressure = Pressure(Machine.written_bytes)
        self._held: set[Machine] = set()
        self._look_now, self._resize_now = threading.Event(), threading.Event()
        self._surplus_time = time.monotonic()
        self._measured_time = -math.inf
        self._stopping = False
        self._machines.on_change = self._note_machines
        self._note_machines()

    async def run(self) -> None:
        """Runs until it is cancelled, and then leaves the VMs all the slack that it can."""
        threads = [
            asyncio.ensure_future(in_thread(self._repeat, self.look, self._look_now)),
            asyncio.ensure_future(in_thread(self._repeat, self._resize, self._resize_now)),
        ]
        try:
            await asyncio.wait(threads, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stopping = True
            self._look_now.set()
            self._resize_now.set()
            await asyncio.wait(threads)
            for thread in threads:
                thread.result()
            if self._machines.all:
                await in_thread(self._disk.provide, unwatched=True)

    def look(self) -> float:
        """Reads the disk, and holds or releases VMs. Returns the seconds until the next look."""
        room, machines = self._disk.room(), self._machines.all
        if room.writable < room.floor:
            # Before the review, which reads a file for each.
            for machine in machines:
                machine.run_state.hold()
        else:
            for machine in machines - self._held:
                if machine.held:
                    self._pressure.inherit(machine)
        held = self._pressure.review(room, machines)
        for machine in held:
            machine.run_state.hold()
        for machine in machines - held:
            if machine.held:
                machine.run_state.release()
        _HOLDS.inc(len(held - self._held))
        self._held = held
        if slack_error(room) < 0 < room.obtainable:
            self._resize_now.set()
        # One that its owner has paused counts, since it may be resumed at any moment.
        writers = sum(not (machine.held and machine.run_state.stopped) for machine in machines)
        return seconds_to_next_look(room, writers * self._rate)

    def _resize(self) -> float:
        self._disk.balance_ballast()
        self._measure_memory()
        room, now = self._disk.room(), time.monotonic()
        if not self._has_surplus(room):
            self._surplus_time = now
            if slack_error(room) < 0:
                self._disk.provide()
            else:
                # It notices a volume that has failed, or has been made sparse.
                self._disk.volume.provide(0, 0)
        elif now - self._surplus_time >= limits.SURPLUS_SECONDS:
            self._disk.give_back()
            if self._disk.volume.free_bytes() < room.writable:
                return 0
        return limits.DISK_LOOK_SECONDS[1]

    def _measure_memory(self) -> None:
        if time.monotonic() - self._measured_time >= limits.MEMORY_LOOK_SECONDS:
            self._measured_time = time.monotonic()
            self._disk.memory_in_use = sum(e.vm.usage().memory_bytes for e in self._machines.all)

    def _has_surplus(self, room: Room) -> bool:
        return self._disk.volume.kind == "image" and slack_error(room) > 0

    def _repeat(self, step: Callable[[], float], wake: threading.Event) -> None:
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        while not self._stopping:
            wake.wait(step())
            wake.clear()

    def _note_machines(self) -> None:
        self._disk.demand = self._machines.demand
        self._look_now.set()
