"""Authorizes calls on a mutual TLS port, by the name in the caller's certificate.

Each caller gets the methods that its own Unix socket would offer.
"""

import functools
import time
from collections.abc import Mapping
from typing import Any

import grpc
from cryptography import x509

from sandmesh_common import certificates
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc.calls import Context, Register
from sandmesh_common.rpc.handlers import HandlerRecorder
from sandmesh_common.rpc.names import Peer, Service

_MAX_CACHED_CERTIFICATES = 4096


def caller_of(context: Context) -> Peer | None:
    """Returns the peer that TLS has verified, or `None` on a Unix socket."""
    pem = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
    if pem is None:
        return None
    peer, expiry = _read_certificate(pem)
    if peer is None:
        raise ServiceError(Reason.PERMISSION_DENIED, "the caller's certificate names no service")
    # A connection, or a resumed TLS session, can outlive its certificate.
    if time.time() > expiry:
        raise ServiceError(Reason.UNAVAILABLE, "a service's certificate has expired")
    return peer


@functools.lru_cache(_MAX_CACHED_CERTIFICATES)
def _read_certificate(pem: bytes) -> tuple[Peer | None, float]:
    certificate = x509.load_pem_x509_certificate(pem)
    peer = Peer.named_by(certificates.dns_names(certificate))
    return peer, certificate.not_valid_after_utc.timestamp()


class Guard(grpc.GenericRpcHandler):
    """Routes each call to the handler that was registered for its caller, or refuses it."""

    def __init__(self, callers: Mapping[Service, Register]) -> None:
        self._recorders = {
            caller: HandlerRecorder(register) for caller, register in callers.items()
        }
        self._guarded: dict[str, Any] = {}

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        if details.method not in self._guarded:
            found = {caller: recorder.find(details) for caller, recorder in self._recorders.items()}
            handlers = {caller: handler for caller, handler in found.items() if handler}
            if not handlers:
                return None
            self._guarded[details.method] = _guarded(details.method, handlers)
        return self._guarded[details.method]


def _guarded(method: str, handlers: Mapping[Service, Any]) -> Any:
    sample = next(iter(handlers.values()))
    kinds = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
    kind = next(kind for kind in kinds if getattr(sample, kind))

    def authorize(request: Any, context: Context) -> Any:
        caller = caller_of(context)
        if caller is None or caller.service not in handlers:
            who = caller.name if caller else "a caller without a certificate"
            raise ServiceError(Reason.PERMISSION_DENIED, f"{who} may not call {method}")
        # Here and not in each method, so that a new method cannot forget it.
        if caller.worker_id and getattr(request, "worker_id", None) != caller.worker_id:
            message = f"{caller.worker_id} may speak only for itself"
            raise ServiceError(Reason.PERMISSION_DENIED, message, field="worker_id")
        return getattr(handlers[caller.service], kind)(request, context)

    return sample._replace(**{kind: authorize})
