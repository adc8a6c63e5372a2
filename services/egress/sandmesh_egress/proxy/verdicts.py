"""The answers that Envoy is given, and the metadata keys that its configuration reads."""

from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus

from google.rpc import code_pb2

from sandmesh.policy import Decision, Why, describe
from sandmesh_common.internal.v1.proxy_wire_pb2 import ProxyVerdict

# The connection's token, its slot's address, the cluster that carries it and `address:port`.
CONNECTION_KEY = "connection"
SLOT_KEY = "slot"
CLUSTER_KEY = "cluster"
UPSTREAM_KEY = "upstream"
# The connection's token again, on a request whose end must be reported.
STREAM_KEY = "stream"
# The connection's token again, on a connection that ended before its TLS handshake did.
HANDSHAKE_KEY = "handshake"
# Lines of text that no response header may contain.
SECRETS_KEY = "secrets"

RELAY_CLUSTER = "relay"
HTTP_CLUSTER = "read_http"
HTTPS_CLUSTER = "read_https"

REASON_HEADER = "x-sandmesh-denied"
_OVERWRITE_IF_EXISTS_OR_ADD = 2
_STATUSES = {
    Why.RATE_LIMITED: HTTPStatus.TOO_MANY_REQUESTS,
    Why.UNRESOLVED: HTTPStatus.BAD_GATEWAY,
}


def allow(
    metadata: Mapping[str, str],
    set_headers: Mapping[str, str] | None = None,
    remove_headers: Sequence[str] = (),
) -> ProxyVerdict:
    """A verdict that lets a connection or request go on."""
    verdict = ProxyVerdict()
    verdict.status.SetInParent()
    for key, value in metadata.items():
        verdict.dynamic_metadata.fields[key].string_value = value
    response = verdict.ok_response
    response.SetInParent()
    if remove_headers:
        response.headers_to_remove.extend(remove_headers)
    if set_headers:
        response.headers.extend(_options(set_headers))
    return verdict


def close() -> ProxyVerdict:
    """A verdict that closes a connection."""
    return ProxyVerdict(status=ProxyVerdict.Status(code=code_pb2.PERMISSION_DENIED))


def deny(decision: Decision, destination: str = "this request") -> ProxyVerdict:
    """A verdict that answers a request with an HTTP error, which gives the reason."""
    verdict = close()
    response = verdict.denied_response
    response.status.code = _STATUSES.get(decision.reason, HTTPStatus.FORBIDDEN)
    response.body = f"Sandmesh denied {destination}: {describe(decision)} ({decision.reason}).\n"
    headers = {"content-type": "text/plain", REASON_HEADER: decision.reason.value}
    if decision.reason is Why.RATE_LIMITED:
        headers["retry-after"] = "1"
    response.headers.extend(_options(headers))
    return verdict


def _options(headers: Mapping[str, str]) -> Iterable[ProxyVerdict.HeaderOption]:
    for name, value in headers.items():
        option = ProxyVerdict.HeaderOption(append_action=_OVERWRITE_IF_EXISTS_OR_ADD)
        option.header.key, option.header.value = name.encode(), value.encode()
        yield option
