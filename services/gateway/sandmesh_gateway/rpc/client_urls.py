"""Gives each client the data plane's URL as that client can reach it.

The services write the listener's own address, which for `0.0.0.0` is loopback. The gateway replaces
it in each answer as that leaves. Nothing is kept, so a forged `Host` misleads only its sender.
"""

import contextlib
import ipaddress
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from google.longrunning.operations_pb2 import Operation

from sandmesh._config import Endpoint
from sandmesh.errors import ConfigurationError
from sandmesh.v1.processes_pb2 import CreateProcessResponse
from sandmesh.v1.sandboxes_pb2 import ForkSandboxResponse, Sandbox
from sandmesh.v1.sessions_pb2 import Session
from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh_common.settings.gateway import GatewaySettings, split_listen
from sandmesh_gateway.methods import Method
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER

# Envoy sets these, replacing any that the client sent.
HOST_HEADER = "x-sandmesh-host"
LOCAL_ADDRESS_HEADER = "x-sandmesh-local-address"
# Each proxy adds an entry, and Envoy adds the last.
_FORWARDED_HEADER = "x-forwarded-for"

_HOST = re.compile(r"(?:[\w.-]{1,253}|\[[0-9a-f:.]{2,45}\])(?::[0-9]{1,5})?", re.ASCII | re.I)
_WITH_DATA_URLS = (AccessToken, CreateProcessResponse, Operation, Session)


@dataclass(frozen=True)
class Arrival:
    """How a call came to the management listener."""

    # What the client dialled, if it said so in a valid form.
    dialled: Endpoint | None
    local_address: str
    client_address: str
    is_proxied: bool

    @classmethod
    def of(cls, headers: Mapping[str, Any]) -> "Arrival":
        host, dialled = str(headers.get(HOST_HEADER, "")), None
        if _HOST.fullmatch(host):
            with contextlib.suppress(ConfigurationError):
                dialled = Endpoint.parse(host, "Host")
        first, is_proxied, _ = str(headers.get(_FORWARDED_HEADER, "")).partition(",")
        client = first.strip() if is_proxied else str(headers.get(ADDRESS_HEADER, ""))
        return cls(dialled, str(headers.get(LOCAL_ADDRESS_HEADER, "")), client, bool(is_proxied))

    @property
    def shares_loopback(self) -> bool:
        """Whether the client's loopback leads here: it is on this machine, or has a tunnel."""
        if self.client_address == self.local_address or _is_local(self.client_address):
            return True
        return not self.is_proxied and self.dialled is not None and self.dialled.is_local


def data_url(settings: GatewaySettings, arrival: Arrival) -> str:
    """The data plane's URL for this client. It is empty if none is known to reach it."""
    if settings.public_data_url:
        return settings.public_data_url
    own = Endpoint.parse(settings.data_plane_url, "data_listen")
    address, dialled = split_listen(settings.data_listen)[0], arrival.dialled
    listening, reached = ipaddress.ip_address(address), arrival.local_address
    is_alongside = address == reached or (
        listening.is_unspecified and (":" in address) == (":" in reached)
    )
    # Another port is a proxy's. That may end TLS, and a token must not go round it in plain text.
    port = split_listen(settings.listen)[1]
    # A `Host` without a port reads as 80.
    is_direct = dialled and dialled.port in (port, 80 if port == 443 else port)
    if dialled and is_direct and is_alongside and not arrival.is_proxied:
        # By name, since that is what a certificate is for and what a NAT passes on.
        host = own.host if dialled.host in ("0.0.0.0", "::") else dialled.host
        return Endpoint(own.scheme, host, own.port).url
    return "" if own.is_local and not arrival.shares_loopback else own.url


@dataclass(frozen=True)
class ClientUrls:
    """Keeps data URLs that lead to the client's own machine out of a remote client's answers."""

    settings: GatewaySettings

    def rewrite(self, method: Method, headers: Mapping[str, Any], answer: bytes) -> bytes:
        """Returns the answer with its URLs as this client needs them."""
        # The E2B adapter's own calls have no such header, and it passes on no URL.
        if method.response_type not in _WITH_DATA_URLS or HOST_HEADER not in headers:
            return answer
        arrival = Arrival.of(headers)
        own, wanted = self.settings.data_plane_url, data_url(self.settings, arrival)
        if wanted == own and arrival.shares_loopback:
            return answer
        message = method.response_type.FromString(answer)
        for holder, field in _data_urls(message):
            parts = urlsplit(getattr(holder, field))
            # A fleet's services may have been given a public URL that this gateway has not.
            if f"{parts.scheme}://{parts.netloc}" == own or _is_local(parts.hostname or ""):
                setattr(holder, field, wanted and wanted + parts.path)
        return message.SerializeToString()


def _data_urls(message: object) -> Iterator[tuple[object, str]]:
    """Yields each message and field that holds a data plane's URL, for the caller to change."""
    match message:
        case AccessToken():
            yield message, "data_url"
        case Session():
            yield message, "url"
        case Sandbox() | CreateProcessResponse():
            yield message.session, "url"
        case ForkSandboxResponse():
            yield from ((result.sandbox.session, "url") for result in message.results)
        case Operation():
            for result in (Sandbox(), ForkSandboxResponse()):
                if message.response.Unpack(result):
                    yield from _data_urls(result)
                    message.response.Pack(result)


def _is_local(host: str) -> bool:
    return Endpoint("", host, 0).is_local
