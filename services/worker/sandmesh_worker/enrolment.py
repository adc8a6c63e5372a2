"""Enrols this machine as a node of a fleet, and renews its certificates.

The node's key never leaves it, and gives it its id. The controller certifies that key, and one of
the egress service's, for a short time; this renews both.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NoReturn

import grpc
import structlog

from sandmesh._backoff import Backoff
from sandmesh_common import certificates, rpc
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1 import (
    egress_pb2,
    egress_pb2_grpc,
    enrolment_pb2,
    enrolment_pb2_grpc,
)
from sandmesh_common.rpc.identities import load_identity, worker_id_of
from sandmesh_common.rpc.names import Service, worker_address
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.tls_folder import Material, TlsFolder, watch_expiry
from sandmesh_worker.network.egress import connect_to_egress

log = structlog.get_logger()

LOOK_SECONDS = 1.0
CALL_SECONDS = 10.0
# The controller got a rotation's files later than we did. The old root may go minutes from now.
LAGGING_SECONDS = 10.0


class NodeIdentity:
    """The node's own key and certificate, with the roots of the shared credential."""

    def __init__(self, home: Path, credential: TlsFolder) -> None:
        self.credential = credential
        self.key = _load_or_create_key(home / "node.key")
        self.worker_id = worker_id_of(self.key.public_key())
        self._path = home / "node.crt"
        self._material = Material(self.key, (), ())
        # With the last certificate, a worker can serve its sandboxes while no controller answers.
        with contextlib.suppress(OSError, ValueError):
            self._take(self._path.read_bytes())

    @property
    def current(self) -> Material:
        material, roots = self._material, self.credential.current.roots
        if material.roots is not roots:
            self._material = material = Material(self.key, material.chain, roots)
        return material

    def install(self, chain_pem: bytes) -> None:
        self._take(chain_pem)
        # A full disk must not cost the node its place in the fleet.
        with contextlib.suppress(OSError):
            write_atomically(self._path, chain_pem, durable=False)

    def _take(self, chain_pem: bytes) -> None:
        chain = certificates.parse_chain(chain_pem)
        if chain[0].public_key() != self.key.public_key():
            raise ValueError("the certificate is for another key")
        self._material = Material(self.key, chain, self.credential.current.roots)


def _load_or_create_key(path: Path) -> certificates.Key:
    if not path.exists():
        write_atomically(path, certificates.key_pem(certificates.new_key()))
    try:
        return certificates.parse_key(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} {error}; restore it, since it is this worker's id") from None


class Enrolment:
    """Gets the certificates of the node and of its egress service, and renews them."""

    def __init__(
        self,
        identity: NodeIdentity,
        as_node: grpc.aio.Channel,
        as_worker: grpc.aio.Channel,
        egress: grpc.aio.Channel,
        on_roots: Callable[[bytes], None],
    ) -> None:
        self._on_roots = on_roots
        self._identity = identity
        self._enrolment = enrolment_pb2_grpc.EnrolmentServiceStub(as_node)
        self._delegation = enrolment_pb2_grpc.DelegationServiceStub(as_worker)
        self._egress = egress_pb2_grpc.EgressServiceStub(egress)
        self._enrolled_with: Material | None = None
        # By the wall clock, which also runs while the machine sleeps.
        self._enrol_time = self._delegate_time = 0.0
        self._problems: dict[str, str] = {}
        self.delegated = False

    async def join(self) -> None:
        """Returns once the node has both certificates, if only from before a restart."""
        await self._renew()
        backoff = Backoff(LOOK_SECONDS / 4, LOOK_SECONDS)
        while not (self.delegated and self._identity.current.chain):
            await asyncio.sleep(backoff.next_delay())
            await self._renew()

    async def keep_renewing(self) -> NoReturn:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self._renew()

    async def _renew(self) -> None:
        for what, step in (("node", self._enrol), ("egress", self._delegate)):
            try:
                await step()
                self._problems.pop(what, None)
            except grpc.aio.AioRpcError as error:
                cause = error.details() or ServiceError.from_rpc(error).message
                if self._problems.get(what) != cause:
                    log.warning("cannot get a certificate yet", certificate=what, cause=cause)
                self._problems[what] = cause

    async def _enrol(self) -> None:
        credential = self._identity.credential.current
        # A new credential may be a step in a rotation of the CA, which the node must follow.
        if credential is self._enrolled_with and time.time() < self._enrol_time:
            return
        request = certificates.signing_request(self._identity.key)
        answer = await self._enrolment.Enrol(
            enrolment_pb2.EnrolRequest(signing_request=request), timeout=CALL_SECONDS
        )
        self._identity.install(answer.chain_pem)
        self._enrolled_with = credential
        wait = answer.renew_after.ToMilliseconds() / 1000
        if not _same_root(credential, self._identity.current):
            wait = min(wait, LAGGING_SECONDS)
        self._enrol_time = time.time() + wait

    async def _delegate(self) -> None:
        asked = await self._egress.GetDelegation(
            egress_pb2.GetDelegationRequest(), timeout=CALL_SECONDS
        )
        self.delegated = asked.delegated
        fresh = asked.delegated and time.time() < self._delegate_time
        if fresh or not self._identity.current.chain:
            return
        request = enrolment_pb2.DelegateRequest(
            worker_id=self._identity.worker_id, signing_request=asked.signing_request
        )
        answer = await self._delegation.Delegate(request, timeout=CALL_SECONDS)
        await self._egress.SetDelegation(
            egress_pb2.SetDelegationRequest(chain_pem=answer.chain_pem, roots_pem=answer.roots_pem),
            timeout=CALL_SECONDS,
        )
        self._on_roots(answer.roots_pem)
        self.delegated = True
        self._delegate_time = time.time() + answer.renew_after.ToMilliseconds() / 1000


def _same_root(one: Material, other: Material) -> bool:
    return any(
        certificates.leads_to(one.chain, [root]) and certificates.leads_to(other.chain, [root])
        for root in one.roots
    )


def node_identity(settings: TransportSettings) -> NodeIdentity | None:
    """Loads or creates the node's identity. `None` on a single machine."""
    if settings.tls_folder is None:
        return None
    identity = NodeIdentity(
        settings.make_state_dir(Service.WORKER), load_identity(settings, Service.NODE)
    )
    # So that a missing setting is named now, and not after the first boot.
    worker_address(settings, identity.worker_id, Service.CONTROLLER)
    watch_expiry("node", identity)
    return identity


@contextlib.asynccontextmanager
async def enrolled(
    settings: TransportSettings, identity: NodeIdentity, on_roots: Callable[[bytes], None]
) -> AsyncIterator[None]:
    """Waits until the node has joined, and renews its certificates for as long as it is open."""
    node = rpc.Dialer(settings, Service.NODE, identity.credential)
    async with (
        node.service(Service.CONTROLLER) as as_node,
        rpc.Dialer(settings, Service.WORKER, identity).service(Service.CONTROLLER) as as_worker,
        connect_to_egress(settings) as egress,
        asyncio.TaskGroup() as tasks,
    ):
        enrolment = Enrolment(identity, as_node, as_worker, egress, on_roots)
        await enrolment.join()
        renewing = tasks.create_task(enrolment.keep_renewing())
        try:
            yield
        finally:
            renewing.cancel()
