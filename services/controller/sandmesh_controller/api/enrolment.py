"""Signs what a node needs: its own certificate, and an intermediate of the egress CA.

Neither call touches the database, so nodes go on renewing while it is down.
"""

import datetime

import structlog
from cryptography import x509

from sandmesh_common import certificates, fields
from sandmesh_common.certificates import Signer, chain_pem
from sandmesh_common.internal.v1 import enrolment_pb2 as pb
from sandmesh_common.internal.v1 import enrolment_pb2_grpc
from sandmesh_common.rpc import Context, Service
from sandmesh_common.rpc.identities import load_identity, worker_id_of
from sandmesh_common.rpc.names import Peer
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.tls_folder import CHAIN, Material, TlsFolder
from sandmesh_controller.resources import views

log = structlog.get_logger()

# Early, so that nearly all of a certificate's life is left for an outage.
MAX_RENEW_SECONDS = 3600.0
MAX_SIGNING_REQUEST_BYTES = 4096


class EnrolmentApi(
    enrolment_pb2_grpc.EnrolmentServiceServicer, enrolment_pb2_grpc.DelegationServiceServicer
):
    """Serves `EnrolmentService` and `DelegationService`."""

    def __init__(self, settings: TransportSettings) -> None:
        self._own = load_identity(settings, Service.CONTROLLER)
        self._nodes = TlsFolder(
            settings.node_ca_folder, "SANDMESH_NODE_CA_FOLDER", self._check_node_ca
        )
        self._egress = TlsFolder(
            settings.egress_ca_folder, "SANDMESH_EGRESS_CA_FOLDER", self._check_egress_ca
        )
        seconds = settings.node_certificate_seconds
        self._lifetime = datetime.timedelta(seconds=seconds)
        self._renew_after = views.duration(min(seconds / 3, MAX_RENEW_SECONDS))

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolResponse:
        key, authority = _key_of(request.signing_request), self._nodes.current
        worker = Peer(Service.WORKER, worker_id_of(key))
        chain = Signer(authority.key, authority.chain).leaf(
            key, [x509.DNSName(worker.name)], self._lifetime, certificates.SERVER_AND_CLIENT
        )
        log.info("certified a worker", worker=worker.worker_id, address=context.peer())
        return pb.EnrolResponse(chain_pem=chain_pem(chain), renew_after=self._renew_after)

    async def Delegate(self, request: pb.DelegateRequest, context: Context) -> pb.DelegateResponse:
        key, authority = _key_of(request.signing_request), self._egress.current
        chain = Signer(authority.key, authority.chain).intermediate(
            key, f"Sandmesh egress {request.worker_id}", self._lifetime, usages=certificates.SERVER
        )
        return pb.DelegateResponse(
            chain_pem=chain_pem(chain),
            roots_pem=chain_pem(authority.roots),
            renew_after=self._renew_after,
        )

    def _check_node_ca(self, authority: Material) -> None:
        _check_signs(authority, depth=0)
        if not certificates.leads_to(authority.chain, self._own.current.roots):
            raise ValueError(f"{CHAIN} must be issued by a CA that the services trust")

    def _check_egress_ca(self, authority: Material) -> None:
        _check_signs(authority, depth=1)
        if certificates.leads_to(authority.chain, self._own.current.roots):
            raise ValueError(
                f"{CHAIN} is under the services' CA, so any node could pose as any service;"
                " give egress a root of its own"
            )


def _check_signs(authority: Material, depth: int) -> None:
    constraints = certificates.extension(authority.chain[0], x509.BasicConstraints)
    if constraints is None or not constraints.ca:
        raise ValueError(f"{CHAIN} is not a CA's certificate")
    if constraints.path_length is not None and constraints.path_length < depth:
        raise ValueError(f"{CHAIN} has a path length that allows no intermediate under it")


def _key_of(signing_request: bytes) -> certificates.PublicKey:
    if len(signing_request) > MAX_SIGNING_REQUEST_BYTES:
        raise fields.invalid("signing_request", f"is over {MAX_SIGNING_REQUEST_BYTES} bytes")
    try:
        return certificates.requested_key(signing_request)
    except ValueError as error:
        raise fields.invalid("signing_request", str(error)) from None
