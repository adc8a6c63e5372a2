"""Serves Envoy a certificate for each name that it asks for, and evicts old ones."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterable

from envoy_data_plane.envoy.config.core.v3 import DataSource
from envoy_data_plane.envoy.extensions.transport_sockets.tls.v3 import Secret, TlsCertificate
from envoy_data_plane.envoy.service.discovery.v3 import (
    DeltaDiscoveryResponse,
    Resource,
)
from envoy_data_plane.google.protobuf import Any

from sandmesh.policy import InvalidNameError, parse_name
from sandmesh_common.internal.v1.proxy_wire_pb2 import ProxyLeafRequest
from sandmesh_egress.proxy import limits
from sandmesh_egress.proxy.delegation import Issuer

_SECRET_TYPE = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret"


def _names_in(request: bytes) -> list[str]:
    names = ProxyLeafRequest.FromString(request).resource_names_subscribe
    return [name.decode(errors="replace") for name in names]


class CertificateServer:
    """Implements Envoy's secret discovery service (SDS), with a bound on live certificates.

    Envoy opens one stream for each name, and holds the certificate until it is removed.
    """

    def __init__(self, issuer: Issuer, capacity: int = limits.MAX_LEAVES) -> None:
        self._issuer = issuer
        self._capacity = capacity
        # Oldest first. Setting one's event evicts its certificate.
        self._served: dict[asyncio.Event, None] = {}
        self._versions = itertools.count(time.time_ns())

    def evict_all(self) -> None:
        """Evicts every certificate. Open connections go on; Envoy asks again at a handshake."""
        for evicted in self._served:
            evicted.set()

    async def serve(self, requests: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Answers one stream: sends its certificate, and later the certificate's removal."""
        names = _names_in(await anext(requests))
        resources = list(self._issue(names))
        if resources:
            evicted = asyncio.Event()
            self._served[evicted] = None
            try:
                if len(self._served) > self._capacity:
                    oldest = next(iter(self._served))
                    del self._served[oldest]
                    oldest.set()
                yield self._response(resources=resources)
                try:
                    await asyncio.wait_for(evicted.wait(), limits.LEAF_REFRESH_SECONDS)
                except TimeoutError:
                    evicted.set()
            finally:
                self._served.pop(evicted, None)
        yield self._response(removed=names)
        async for _ in requests:
            pass

    def _issue(self, names: Iterable[str]) -> Iterable[Resource]:
        for sni in names:
            try:
                leaf = self._issuer.issue(parse_name(sni.encode()))
            except InvalidNameError:
                continue
            certificate = TlsCertificate(
                certificate_chain=DataSource(inline_bytes=leaf.certificate_pem),
                private_key=DataSource(inline_bytes=leaf.key_pem),
            )
            secret = Any.pack(Secret(name=sni, tls_certificate=certificate))
            yield Resource(name=sni, version=str(next(self._versions)), resource=secret)

    def _response(self, resources: Iterable[Resource] = (), removed: Iterable[str] = ()) -> bytes:
        return bytes(
            DeltaDiscoveryResponse(
                type_url=_SECRET_TYPE,
                nonce=str(next(self._versions)),
                resources=list(resources),
                removed_resources=list(removed),
            )
        )
