"""Kills processes, cuts the power and fills the disk, and tells callers when it has."""

import collections
import contextlib
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path

from sandmesh import CapacityError, Client, Sandbox
from sandmesh_checks.harness.failure import Failure
from sandmesh_checks.harness.stack import SERVICES, Stack
from sandmesh_checks.harness.vm_location import vmm_pid
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.filling import MIB, Filler, Host
from tests.support.host_disk import cut_power

LABELS = {"suite": "chaos"}
ENVOYS = {"the gateway's Envoy": "gateway", "the egress Envoy": "egress"}
# After these, nothing may be lost at all.
PROCESSES = [*SERVICES, *ENVOYS]
VMM, POWER = CRASHES = ["a VMM", "the power"]
OUTSIDE, GUEST = FILLS = ["from outside", "by a guest"]
# What is left for a guest to fill.
GUESTS_SHARE_BYTES = 900 * MIB


class Faults:
    def __init__(self, stack: Stack, client: Client, host: Host | None) -> None:
        # They differ from when the disk begins to fill until the stack has seen the room return.
        self.fills_begun = self.fills_ended = 0
        self.victims = PROCESSES + CRASHES if host else PROCESSES
        self.fills = FILLS if host else []
        self._stack = stack
        self._client = client
        self._host = host
        self._crashing = threading.Lock()
        self._cuts = 0
        self._killed_vmms: collections.Counter[str] = collections.Counter()
        self._filler: Filler | None = None
        self._cuts_before_filler = 0

    @property
    def is_full(self) -> bool:
        return self.fills_begun != self.fills_ended

    def calm(self) -> contextlib.AbstractContextManager[object]:
        """Waits for a crash to be over, and holds off the next."""
        return self._crashing

    def crashes(self, sandbox_id: str) -> int:
        """How many have begun that would end this sandbox's VM."""
        return self._cuts + self._killed_vmms[sandbox_id]

    def kill(self, victim: str, boxes: Iterable[Sandbox]) -> bool:
        """Returns whether there was such a victim."""
        if victim == VMM:
            return any(self._kill_vmm(box) for box in boxes)
        if victim == POWER:
            with self._crashing:
                self._cuts += 1
                cut_power(self._stack, self._host.disk)
                self._stack.up()
        elif victim in ENVOYS:
            envoy = wait_until(lambda: _envoy_of(self._stack, ENVOYS[victim]), victim)
            os.kill(envoy, signal.SIGKILL)
        else:
            self._stack.kill(victim)
        return True

    def fill(self, how: str) -> None:
        host, self.fills_begun = self._host, self.fills_begun + 1
        if how == OUTSIDE:
            host.fill()
            return
        filler = Filler(self._client.create(labels=LABELS))

        def little_is_spare() -> bool:
            excess = host.spare_bytes() - GUESTS_SHARE_BYTES
            # The host keeps some, so that it is the guest that takes the last of the room.
            host.disk.fill(leaving=max(64 * MIB, host.disk.free_bytes() - excess))
            return excess < 100 * MIB

        wait_until(little_is_spare, "the disk to run low", interval=0.3)
        filler.start()
        self._filler, self._cuts_before_filler = filler, self._cuts
        # Room may still come free, and the guest must not reach the end of its own disk first.
        filler.wait_until_held(meanwhile=little_is_spare)

    def make_room(self) -> None:
        self._host.empty()
        filler, self._filler = self._filler, None
        try:
            if filler and self._cuts == self._cuts_before_filler:
                filler.finish_and_check()
        finally:
            if filler:
                filler.box.delete()
            wait_until(self._has_room, "the room to return", interval=0.3)
            self.fills_ended += 1

    def _has_room(self) -> bool:
        try:
            self._client.create(labels=LABELS).delete()
        except CapacityError:
            return False
        return not any(box.info.pause_cause for box in self._client.list())

    def _kill_vmm(self, box: Sandbox) -> bool:
        with self._crashing:
            try:
                pid = vmm_pid(self._stack, box)
            except (Failure, FileNotFoundError):
                return False
            self._killed_vmms[box.id] += 1
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return True


def _envoy_of(stack: Stack, service: str) -> int | None:
    for children in Path(f"/proc/{stack.pid(service)}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                if b"--config-path" in Path(f"/proc/{child}/cmdline").read_bytes():
                    return int(child)
        except OSError:
            continue
    return None
