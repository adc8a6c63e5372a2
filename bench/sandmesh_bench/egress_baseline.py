"""The same Envoy with no policy: one listener, one certificate, one upstream, and no checks."""

from datetime import timedelta

from envoy_data_plane.envoy.config.bootstrap import v3 as bootstrap
from envoy_data_plane.envoy.config.cluster import v3 as cluster
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.endpoint import v3 as endpoint
from envoy_data_plane.envoy.config.listener import v3 as listener
from envoy_data_plane.envoy.config.route import v3 as route
from envoy_data_plane.envoy.extensions.filters.http.router import v3 as router
from envoy_data_plane.envoy.extensions.filters.network.http_connection_manager import v3 as hcm
from envoy_data_plane.envoy.extensions.transport_sockets.tls import v3 as tls
from envoy_data_plane.google.protobuf import Any

from sandmesh_egress.proxy.clusters import http2_options, transport


def _address(address: str, port: int) -> core.Address:
    return core.Address(socket_address=core.SocketAddress(address=address, port_value=port))


def baseline_config(listen: tuple[str, int], upstream: str, server_pem: bytes) -> bytes:
    everything = route.Route(
        match=route.RouteMatch(prefix="/"),
        route=route.RouteAction(cluster="upstream", timeout=timedelta(0)),
    )
    host = route.VirtualHost(name="any", domains=["*"], routes=[everything])
    manager = hcm.HttpConnectionManager(
        stat_prefix="baseline",
        route_config=route.RouteConfiguration(virtual_hosts=[host]),
        http_filters=[hcm.HttpFilter(name="router", typed_config=Any.pack(router.Router()))],
        http2_protocol_options=http2_options(),
    )
    pem = core.DataSource(inline_bytes=server_pem)
    serving = tls.CommonTlsContext(
        alpn_protocols=["h2", "http/1.1"],
        tls_certificates=[tls.TlsCertificate(certificate_chain=pem, private_key=pem)],
    )
    chain = listener.FilterChain(
        filters=[listener.Filter(name="http", typed_config=Any.pack(manager))],
        transport_socket=transport(tls.DownstreamTlsContext(common_tls_context=serving)),
    )
    server = endpoint.LbEndpoint(endpoint=endpoint.Endpoint(address=_address(upstream, 443)))
    newest = tls.TlsParameters(tls_maximum_protocol_version=tls.TlsParametersTlsProtocol.TLSv1_3)
    only = cluster.Cluster(
        name="upstream",
        load_assignment=endpoint.ClusterLoadAssignment(
            cluster_name="upstream", endpoints=[endpoint.LocalityLbEndpoints(lb_endpoints=[server])]
        ),
        transport_socket=transport(
            tls.UpstreamTlsContext(common_tls_context=tls.CommonTlsContext(tls_params=newest))
        ),
    )
    downstream = listener.Listener(name="front", address=_address(*listen), filter_chains=[chain])
    resources = bootstrap.BootstrapStaticResources(listeners=[downstream], clusters=[only])
    return bytes(bootstrap.Bootstrap(static_resources=resources))
