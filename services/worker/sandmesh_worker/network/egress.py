"""The worker's client of the egress service."""

import asyncio
import re
import time
from collections import defaultdict

import grpc
import structlog
from google.protobuf.timestamp_pb2 import Timestamp

from sandmesh._backoff import Backoff
from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh_common import rpc
from sandmesh_common.internal.v1 import egress_pb2, egress_pb2_grpc
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_worker import limits
from sandmesh_worker.network.slots import Slot, Slots

log = structlog.get_logger()

DENY_ALL = egress_pb2.EgressConfig(revision=1)
_LOST_STATE = re.compile(rb"lost at ([0-9]{1,11})")


def lost_state() -> bytes:
    """A marker for egress state that was lost. Empty state would pass for a new sandbox's."""
    return b"lost at %d" % time.time()


def connect_to_egress(settings: TransportSettings) -> grpc.aio.Channel:
    return rpc.connect(rpc.address(settings, callee=rpc.Service.EGRESS, caller=rpc.Service.WORKER))


class Network:
    """Puts policies on slots through the egress service, and releases the two together."""

    def __init__(self, channel: grpc.aio.Channel, slots: Slots) -> None:
        self.slots = slots
        self.trust_root = b""
        self._egress = egress_pb2_grpc.EgressServiceStub(channel)
        # From a read of denials that timed out until the next audit that is answered.
        self._hangs = False
        # An index is reused, so a late release must not overtake its next policy.
        self._locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def trust(self, roots_pem: bytes) -> None:
        """Sets the CA roots that guests get from their next start or wake on."""
        self.trust_root = roots_pem

    async def connect(self) -> None:
        """Fetches the CA root, and waits for the egress service however long that takes."""
        backoff = Backoff(*limits.REPORT_RETRY_SECONDS)
        while not self.trust_root:
            try:
                answer = await self._egress.GetTrustRoot(
                    egress_pb2.GetTrustRootRequest(), wait_for_ready=True
                )
                self.trust_root = answer.certificate_pem
            except grpc.aio.AioRpcError:
                await asyncio.sleep(backoff.next_delay())

    async def enforce(
        self, slot: Slot, sandbox_id: str, config: egress_pb2.EgressConfig, state: bytes = b""
    ) -> None:
        request = egress_pb2.EnforceRequest(
            slot=slot.to_proto(), sandbox_id=sandbox_id, config=config
        )
        if lost := _LOST_STATE.fullmatch(state):
            request.state_lost_time.seconds = int(lost[1])
        else:
            request.state = state
        async with self._locks[slot.index]:
            await self._egress.Enforce(
                request, timeout=limits.EGRESS_CALL_SECONDS, wait_for_ready=True
            )

    async def close(self, slot: Slot) -> None:
        """Drops a slot's grants and flows. Those that cannot be dropped now go in `audit`."""
        try:
            async with self._locks[slot.index]:
                await self._drop_grants(slot.index)
        except grpc.aio.AioRpcError as error:
            log.warning("cannot release a slot's policy yet", slot=slot.index, code=error.code())

    async def release(self, slot: Slot) -> None:
        """Removes a slot whose VM has ended."""
        await self.close(slot)
        await self.slots.release(slot)

    async def audit(self) -> dict[int, egress_pb2.EnforcedSlot]:
        """What the egress service enforces, by slot, after it has dropped what has no VM."""
        listed = await self._egress.ListSlots(
            egress_pb2.ListSlotsRequest(), timeout=limits.EGRESS_CALL_SECONDS
        )
        self._hangs = False
        enforced = {entry.slot.index: entry for entry in listed.slots}
        for index in enforced.keys() - self.slots.claimed:
            async with self._locks[index]:
                if index not in self.slots.claimed:
                    await self._drop_grants(index)
        return enforced

    async def export_state(self, sandbox_id: str) -> bytes:
        """Returns a sandbox's egress state for a snapshot, or else `lost_state()`.

        It never fails: pins are not worth a sandbox that cannot be saved.
        """
        try:
            answer = await self._egress.ExportState(
                egress_pb2.ExportStateRequest(sandbox_id=sandbox_id),
                timeout=limits.EGRESS_CALL_SECONDS,
                wait_for_ready=True,
            )
        except grpc.aio.AioRpcError as error:
            log.warning("saving a sandbox without its pins", sandbox=sandbox_id, code=error.code())
            return lost_state()
        return answer.state

    async def read_log(
        self,
        request: egress_pb2.ReadEgressLogRequest,
        seconds: float = limits.EGRESS_CALL_SECONDS,
        *,
        wait_for_ready: bool = False,
    ) -> egress_pb2.ReadEgressLogResponse:
        return await self._egress.ReadEgressLog(
            request, timeout=seconds, wait_for_ready=wait_for_ready
        )

    async def read_denials(
        self, sandbox_id: str, since: Timestamp, most: int
    ) -> list[EgressLogEntry]:
        """Reads the latest denials from a time on. Raises at once while the service hangs."""
        if self._hangs:
            raise TimeoutError
        request = egress_pb2.ReadEgressLogRequest(
            sandbox_id=sandbox_id, denied_only=True, denied_since=since
        )
        try:
            log = await self.read_log(request, limits.EGRESS_GLANCE_SECONDS)
        except grpc.aio.AioRpcError as error:
            self._hangs = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            raise
        # An egress service of 0.5.0 ignores the time.
        nanos = since.ToNanoseconds()
        return [each for each in log.entries if each.time.ToNanoseconds() >= nanos][-most:]

    async def secret_values(self, sandbox_id: str) -> list[str]:
        request = egress_pb2.ListSecretValuesRequest(sandbox_id=sandbox_id)
        answer = await self._egress.ListSecretValues(request, timeout=limits.EGRESS_GLANCE_SECONDS)
        return list(answer.values)

    async def forget(self, sandbox_id: str) -> None:
        await self._egress.Forget(
            egress_pb2.ForgetRequest(sandbox_id=sandbox_id),
            timeout=limits.EGRESS_CALL_SECONDS,
            wait_for_ready=True,
        )

    async def _drop_grants(self, index: int) -> None:
        await self._egress.Release(
            egress_pb2.ReleaseRequest(slot_index=index), timeout=limits.EGRESS_CALL_SECONDS
        )
