"""Builds Envoy's clusters: this service, its own listeners, and the addresses in our verdicts."""

from datetime import timedelta
from pathlib import Path

from betterproto2 import Message
from envoy_data_plane.envoy.config.cluster import v3 as cluster
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.endpoint import v3 as endpoint
from envoy_data_plane.envoy.extensions.http.header_formatters.preserve_case import v3 as case
from envoy_data_plane.envoy.extensions.transport_sockets.internal_upstream import v3 as internal
from envoy_data_plane.envoy.extensions.transport_sockets.raw_buffer import v3 as raw_buffer
from envoy_data_plane.envoy.extensions.transport_sockets.tls import v3 as tls
from envoy_data_plane.envoy.extensions.upstreams.http import v3 as http
from envoy_data_plane.envoy.type.matcher import v3 as matcher
from envoy_data_plane.envoy.type.metadata import v3 as metadata
from envoy_data_plane.google.protobuf import Any

from sandmesh_common.envoy import TLS_UPGRADE_OFFER
from sandmesh_egress.proxy import limits, verdicts

SERVICE_CLUSTER = "egress"
PLAIN_CLUSTER = "plain"
TLS_CLUSTER = "tls"
# A WebSocket needs HTTP/1.1, even where the server offers HTTP/2.
TLS_UPGRADE_CLUSTER = "tls_upgrade"

CONNECTION_CHECK = "envoy.filters.network.ext_authz"
REQUEST_CHECK = "envoy.filters.http.ext_authz"

# Envoy's default of 1,024 would be shared by every sandbox. Each has its own limits instead.
_UNLIMITED = 1 << 30


def extension(name: str, config: Message) -> core.TypedExtensionConfig:
    return core.TypedExtensionConfig(name=name, typed_config=Any.pack(config))


def transport(config: Message) -> core.TransportSocket:
    return core.TransportSocket(name="transport", typed_config=Any.pack(config))


def metadata_key(namespace: str, key: str) -> metadata.MetadataKey:
    return metadata.MetadataKey(key=namespace, path=[metadata.MetadataKeyPathSegment(key=key)])


def http1_options(*, from_guest: bool = False) -> core.Http1ProtocolOptions:
    formatter = extension("preserve_case", case.PreserveCaseFormatterConfig())
    return core.Http1ProtocolOptions(
        accept_http_10=from_guest,
        ignore_http_11_upgrade=[matcher.StringMatcher(**TLS_UPGRADE_OFFER)] if from_guest else [],
        header_key_format=core.Http1ProtocolOptionsHeaderKeyFormat(stateful_formatter=formatter),
    )


def http2_options() -> core.Http2ProtocolOptions:
    return core.Http2ProtocolOptions(
        max_concurrent_streams=limits.MAX_STREAMS_PER_CONNECTION,
        initial_stream_window_size=limits.BUFFER_BYTES,
        initial_connection_window_size=limits.CONNECTION_WINDOW_BYTES,
    )


def build_clusters(service_socket: Path, roots_pem: bytes) -> list[cluster.Cluster]:
    service = _fixed(SERVICE_CLUSTER, core.Address(pipe=core.Pipe(path=str(service_socket))))
    _set_http_options(
        service,
        http.HttpProtocolOptions(
            explicit_http_config=http.HttpProtocolOptionsExplicitHttpConfig(
                http2_protocol_options=core.Http2ProtocolOptions(max_concurrent_streams=_UNLIMITED)
            )
        ),
    )
    as_downstream = http.HttpProtocolOptionsUseDownstreamHttpConfig(
        http_protocol_options=http1_options(), http2_protocol_options=http2_options()
    )
    negotiated = http.HttpProtocolOptionsAutoHttpConfig(
        http_protocol_options=http1_options(), http2_protocol_options=http2_options()
    )
    http1 = http.HttpProtocolOptionsExplicitHttpConfig(http_protocol_options=http1_options())
    return [
        service,
        _internal(verdicts.HTTP_CLUSTER),
        _internal(verdicts.HTTPS_CLUSTER),
        _pinned(verdicts.RELAY_CLUSTER, CONNECTION_CHECK),
        _http_upstream(
            PLAIN_CLUSTER, http.HttpProtocolOptions(use_downstream_protocol_config=as_downstream)
        ),
        _http_upstream(TLS_CLUSTER, http.HttpProtocolOptions(auto_config=negotiated), roots_pem),
        _http_upstream(
            TLS_UPGRADE_CLUSTER, http.HttpProtocolOptions(explicit_http_config=http1), roots_pem
        ),
    ]


def _cluster(name: str) -> cluster.Cluster:
    thresholds = cluster.CircuitBreakersThresholds(
        max_connections=_UNLIMITED, max_pending_requests=_UNLIMITED, max_requests=_UNLIMITED
    )
    return cluster.Cluster(
        name=name,
        connect_timeout=limits.CONNECT_TIMEOUT,
        per_connection_buffer_limit_bytes=limits.BUFFER_BYTES,
        circuit_breakers=cluster.CircuitBreakers(thresholds=[thresholds]),
    )


def _fixed(name: str, address: core.Address) -> cluster.Cluster:
    result = _cluster(name)
    only = endpoint.LbEndpoint(endpoint=endpoint.Endpoint(address=address))
    result.load_assignment = endpoint.ClusterLoadAssignment(
        cluster_name=name, endpoints=[endpoint.LocalityLbEndpoints(lb_endpoints=[only])]
    )
    return result


def _internal(name: str) -> cluster.Cluster:
    """Leads to the listener of the same name, inside Envoy, and carries the connection's token."""
    address = core.EnvoyInternalAddress(server_listener_name=name)
    result = _fixed(name, core.Address(envoy_internal_address=address))
    # A pool keeps the token of the connection that made it.
    result.connection_pool_per_downstream_connection = True
    result.transport_socket = transport(
        internal.InternalUpstreamTransport(transport_socket=transport(raw_buffer.RawBuffer()))
    )
    return result


def _pinned(name: str, check: str) -> cluster.Cluster:
    """Connects to the address in a verdict. With none, there is nowhere to connect."""
    result = _cluster(name)
    result.type = cluster.ClusterDiscoveryType.ORIGINAL_DST
    result.lb_policy = cluster.ClusterLbPolicy.CLUSTER_PROVIDED
    result.cleanup_interval = timedelta(minutes=1)
    result.original_dst_lb_config = cluster.ClusterOriginalDstLbConfig(
        metadata_key=metadata_key(check, verdicts.UPSTREAM_KEY)
    )
    return result


def _http_upstream(
    name: str, options: http.HttpProtocolOptions, roots_pem: bytes | None = None
) -> cluster.Cluster:
    result = _pinned(name, REQUEST_CHECK)
    # A guest's TLS connection has one name, so no upstream connection serves two names or guests.
    result.connection_pool_per_downstream_connection = True
    options.common_http_protocol_options = core.HttpProtocolOptions(
        idle_timeout=limits.UPSTREAM_REUSE_TIMEOUT,
        max_headers_count=limits.MAX_HEADER_COUNT,
        max_response_headers_kb=limits.MAX_HEADER_KIB,
    )
    if roots_pem is not None:
        options.upstream_http_protocol_options = core.UpstreamHttpProtocolOptions(
            auto_sni=True, auto_san_validation=True
        )
        context = tls.CommonTlsContext(
            tls_params=tls.TlsParameters(
                tls_maximum_protocol_version=tls.TlsParametersTlsProtocol.TLSv1_3,
                ecdh_curves=["X25519", "P-256", "P-384"],
            ),
            validation_context=tls.CertificateValidationContext(
                trusted_ca=core.DataSource(inline_bytes=roots_pem)
            ),
        )
        # A resumed session skips verification, and might have been made for another name.
        result.transport_socket = transport(
            tls.UpstreamTlsContext(common_tls_context=context, max_session_keys=0)
        )
    _set_http_options(result, options)
    return result


def _set_http_options(target: cluster.Cluster, options: http.HttpProtocolOptions) -> None:
    name = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    target.typed_extension_protocol_options = {name: Any.pack(options)}
