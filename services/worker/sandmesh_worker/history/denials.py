"""Adds to each process's outcome what the network policy denied while it ran.

The kernel counts each packet that leaves a slot before anything can refuse it. So if that count
has not moved, nothing was denied, and the egress service is not asked. A count that the egress
service kept would lag, since the firewall refuses packets without waiting for it.
"""

import asyncio
from collections.abc import Callable, Coroutine

import grpc

from sandmesh.policy import explain_denial
from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_worker import limits
from sandmesh_worker.guest import Processes
from sandmesh_worker.guest.record import Record
from sandmesh_worker.network.egress import Network
from sandmesh_worker.vm.machine import Machine

Spawn = Callable[[Coroutine[None, None, None]], "asyncio.Task[None]"]


class Denials:
    """Watches one sandbox's processes."""

    def __init__(self, sandbox_id: str, network: Network, spawn: Spawn) -> None:
        self.machine: Machine | None = None
        self._sandbox_id = sandbox_id
        self._network = network
        self._spawn = spawn
        # By running process: the VM, and the count of its packets at the start.
        self._marks: dict[str, tuple[str, int] | None] = {}

    def begin(self, record: Record) -> None:
        self._marks[record.id] = self._mark()

    def forget(self, record: Record) -> None:
        self._marks.pop(record.id, None)

    def end(self, processes: Processes, record: Record) -> None:
        """Holds the outcome back from readers until it has its denials, if there may be any."""
        before = self._marks.pop(record.id, None)
        if before is None or before != self._mark():
            processes.hold_outcome(record)
            self._spawn(self._complete(processes, record))

    def _mark(self) -> tuple[str, int] | None:
        if self.machine is None or (packets := self.machine.slot.sent_packets()) is None:
            return None
        return self.machine.vm.id, packets

    async def _complete(self, processes: Processes, record: Record) -> None:
        found = Outcome(denials_incomplete=True)
        try:
            since, most = record.process.start_time, limits.MAX_DENIALS
            entries = await self._network.read_denials(self._sandbox_id, since, most + 1)
            found = Outcome(denials=entries[-most:], denials_incomplete=len(entries) > most)
            for entry in found.denials:
                # It would tell a token for this process how much else the sandbox has done.
                entry.ClearField("sequence")
                explain_denial(entry)
        except (grpc.aio.AioRpcError, TimeoutError):
            pass
        finally:
            processes.release_outcome(record, found)
