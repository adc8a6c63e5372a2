"""What services are called: in sockets' paths, in certificates and in addresses."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.ids import is_id
from sandmesh_common.settings.transport import TransportSettings, parse_endpoint

DOMAIN = "sandmesh.internal"
WORKER_DOMAIN = f"worker.{DOMAIN}"


class Service(StrEnum):
    """The kinds of caller and callee."""

    GATEWAY = "gateway"
    TOKENS = "tokens"
    CONTROLLER = "controller"
    WORKER = "worker"
    EGRESS = "egress"
    # The supervisor behind `sandmesh up`, or a fleet's administrator. It only ever calls.
    LOCAL = "local"
    # A machine that has only the credential which all nodes share. It may only enrol.
    NODE = "node"


@dataclass(frozen=True)
class Peer:
    """The service, or the one worker, that a certificate identifies."""

    service: Service
    worker_id: str = ""

    @property
    def name(self) -> str:
        if self.service is Service.WORKER:
            return f"{self.worker_id.replace('_', '-')}.{WORKER_DOMAIN}"
        return f"{'admin' if self.service is Service.LOCAL else self.service}.{DOMAIN}"

    @classmethod
    def named_by(cls, names: Iterable[str]) -> "Peer | None":
        """Returns the peer that a certificate's DNS names identify.

        Other names are ignored, but a certificate for two peers stands for neither.
        """
        peers = {peer for name in names if (peer := _peer_of(name.lower()))}
        return peers.pop() if len(peers) == 1 else None


SHARED_PEERS = [
    Peer(service) for service in Service if service not in (Service.WORKER, Service.EGRESS)
]


def _peer_of(name: str) -> Peer | None:
    label, _, domain = name.partition(".")
    if domain == WORKER_DOMAIN and is_id(worker_id := label.replace("-", "_"), "wrk"):
        return Peer(Service.WORKER, worker_id)
    return next((peer for peer in SHARED_PEERS if peer.name == name), None)


def socket_path(settings: TransportSettings, *, callee: Service, caller: Service) -> Path:
    return settings.run_dir / "rpc" / f"{callee}-for-{caller}.sock"


def address(settings: TransportSettings, *, callee: Service, caller: Service) -> str:
    return f"unix:{socket_path(settings, callee=callee, caller=caller)}"


def worker_address(settings: TransportSettings, worker_id: str, caller: Service) -> str:
    """Returns the address at which `caller` reaches this worker.

    In a fleet it carries the worker's id, so that whoever dials it knows whom to expect.
    """
    if settings.tls_folder is None:
        return address(settings, callee=Service.WORKER, caller=caller)
    endpoint = settings.rpc_advertise or settings.rpc_listen
    if endpoint.startswith(("0.0.0.0:", "[::]:")):
        raise StartupError(
            "SANDMESH_RPC_ADVERTISE: set it to the address at which the fleet reaches this worker"
        )
    return f"{worker_id}@{endpoint}"


def split_worker_address(address: str) -> tuple[Peer, str]:
    """The worker and its `host:port`. Raises `ValueError`."""
    worker_id, _, endpoint = address.partition("@")
    if not is_id(worker_id, "wrk"):
        raise ValueError("must be the worker's id, an @, and its host and port")
    return Peer(Service.WORKER, worker_id), parse_endpoint(endpoint)
