"""Implements `EgressService`, which the node's worker calls."""

import asyncio
import time

from google.protobuf.empty_pb2 import Empty

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import egress_pb2, egress_pb2_grpc
from sandmesh_common.rpc import Context
from sandmesh_egress import limits
from sandmesh_egress.enforcer import Enforcer
from sandmesh_egress.proxy.delegation import Issuer
from sandmesh_egress.sandboxes.registry import Registry
from sandmesh_egress.sandboxes.state import ExportedState


class EgressServicer(egress_pb2_grpc.EgressServiceServicer):
    """Translates each call, and delegates to the enforcer, the registry or the issuer."""

    def __init__(self, enforcer: Enforcer, registry: Registry, issuer: Issuer) -> None:
        self._enforcer = enforcer
        self._registry = registry
        self._issuer = issuer

    async def Enforce(self, request: egress_pb2.EnforceRequest, context: Context) -> Empty:
        self._enforcer.enforce(request)
        return Empty()

    async def Release(self, request: egress_pb2.ReleaseRequest, context: Context) -> Empty:
        self._enforcer.release(request.slot_index)
        return Empty()

    async def ListSlots(
        self, request: egress_pb2.ListSlotsRequest, context: Context
    ) -> egress_pb2.ListSlotsResponse:
        return egress_pb2.ListSlotsResponse(
            slots=(
                egress_pb2.EnforcedSlot(
                    slot=sandbox.request.slot,
                    sandbox_id=sandbox.id,
                    revision=sandbox.request.config.revision,
                )
                for sandbox in self._registry.all()
            )
        )

    async def ExportState(
        self, request: egress_pb2.ExportStateRequest, context: Context
    ) -> egress_pb2.ExportStateResponse:
        self._enforcer.read_packet_log()
        log = self._registry.log(request.sandbox_id)
        sandbox = self._registry.find(request.sandbox_id)
        pins = list(sandbox.pins.records()) if sandbox else []
        now = time.time()
        names = self._registry.names(request.sandbox_id).uses(now)
        state = ExportedState(request.sandbox_id, pins, log.export(), names)
        return egress_pb2.ExportStateResponse(state=state.encode(now))

    async def ReadEgressLog(
        self, request: egress_pb2.ReadEgressLogRequest, context: Context
    ) -> egress_pb2.ReadEgressLogResponse:
        if since := request.denied_since.ToNanoseconds():
            await self._wait_for_verdicts(request.sandbox_id, since)
        # So that every refusal which the guest has seen is in the log.
        self._enforcer.read_packet_log()
        log = self._registry.log(request.sandbox_id)
        if since:
            entries = log.denied_since(since)
        else:
            entries = log.read(request.after_sequence, request.limit, request.denied_only)
        return egress_pb2.ReadEgressLogResponse(entries=entries, dropped=log.dropped)

    async def ListSecretValues(
        self, request: egress_pb2.ListSecretValuesRequest, context: Context
    ) -> egress_pb2.ListSecretValuesResponse:
        sandbox = self._registry.find(request.sandbox_id)
        if sandbox is None:
            raise ServiceError(Reason.NOT_FOUND, "no slot has that sandbox's policy")
        credentials = sandbox.request.config.credentials
        return egress_pb2.ListSecretValuesResponse(values=(each.value for each in credentials))

    async def Forget(self, request: egress_pb2.ForgetRequest, context: Context) -> Empty:
        while request.sandbox_id and (sandbox := self._registry.find(request.sandbox_id)):
            self._enforcer.release(sandbox.link.index)
        self._registry.forget(request.sandbox_id)
        return Empty()

    async def GetTrustRoot(
        self, request: egress_pb2.GetTrustRootRequest, context: Context
    ) -> egress_pb2.GetTrustRootResponse:
        return egress_pb2.GetTrustRootResponse(certificate_pem=self._issuer.trust_root)

    async def GetDelegation(
        self, request: egress_pb2.GetDelegationRequest, context: Context
    ) -> egress_pb2.GetDelegationResponse:
        return egress_pb2.GetDelegationResponse(
            delegated=self._issuer.delegated, signing_request=self._issuer.signing_request
        )

    async def SetDelegation(
        self, request: egress_pb2.SetDelegationRequest, context: Context
    ) -> Empty:
        self._issuer.accept(request.chain_pem, request.roots_pem)
        return Empty()

    async def _wait_for_verdicts(self, sandbox_id: str, since: int) -> None:
        """Waits for denials that the proxy learns of only when a connection ends."""
        deadline = time.monotonic() + limits.LATE_VERDICT_SECONDS
        while time.monotonic() < deadline and self._enforcer.awaits_verdict(sandbox_id, since):
            await asyncio.sleep(limits.LATE_VERDICT_POLL_SECONDS)
