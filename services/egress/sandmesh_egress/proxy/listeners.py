"""Envoy's listeners.

    guest ─▶ front ─ check the connection ─┬─▶ relay to the pinned address (passthrough)
                                           └─▶ read_https, read_http ─ check each request ─▶ pin

No listener restores the address that the guest dialled, so Envoy cannot fall back to it.
"""

from datetime import timedelta

from betterproto2 import Message
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.listener import v3 as listener
from envoy_data_plane.envoy.config.route import v3 as route
from envoy_data_plane.envoy.extensions.common.ratelimit import v3 as ratelimit
from envoy_data_plane.envoy.extensions.filters.common.set_filter_state import v3 as state
from envoy_data_plane.envoy.extensions.filters.http.ext_authz import v3 as request_check
from envoy_data_plane.envoy.extensions.filters.http.local_ratelimit import v3 as local_ratelimit
from envoy_data_plane.envoy.extensions.filters.http.lua import v3 as lua
from envoy_data_plane.envoy.extensions.filters.http.router import v3 as router
from envoy_data_plane.envoy.extensions.filters.listener.tls_inspector import v3 as tls_inspector
from envoy_data_plane.envoy.extensions.filters.network.ext_authz import v3 as connection_check
from envoy_data_plane.envoy.extensions.filters.network.http_connection_manager import v3 as hcm
from envoy_data_plane.envoy.extensions.filters.network.set_filter_state import v3 as set_state
from envoy_data_plane.envoy.extensions.filters.network.tcp_proxy import v3 as tcp_proxy
from envoy_data_plane.envoy.extensions.transport_sockets.tls import v3 as tls
from envoy_data_plane.envoy.extensions.transport_sockets.tls.cert_mappers.sni import v3 as sni
from envoy_data_plane.envoy.extensions.transport_sockets.tls.cert_selectors.on_demand_secret import (  # noqa: E501
    v3 as on_demand,
)
from envoy_data_plane.envoy.type import v3 as types
from envoy_data_plane.google.protobuf import Any

from sandmesh.policy import Why
from sandmesh_egress.proxy import access_logs, clusters, limits, verdicts
from sandmesh_egress.proxy.clusters import CONNECTION_CHECK, REQUEST_CHECK

# gRPC metadata that Envoy, never the guest, puts on a check: `tls`, `plain` or a token.
SUBJECT_METADATA = "sandmesh-subject"
TLS_CONNECTION = "tls"
PLAIN_CONNECTION = "plain"

_CONNECTION_STATE = "sandmesh.connection"
_SLOT_STATE = "sandmesh.slot"
_HANDSHAKEN_STATE = "sandmesh.handshaken"

_REMOVE_SECRETS = f"""
local function remove_secrets(headers, secrets)
  local leaking = {{}}
  for name, value in pairs(headers) do
    for secret in secrets:gmatch("[^\\n]+") do
      local found = value:find(secret, 1, true) or name:find(secret:lower(), 1, true)
      if found and name ~= ":status" then leaking[name] = true end
    end
  end
  for name in pairs(leaking) do headers:remove(name) end
end

function envoy_on_response(response)
  local verdict = response:streamInfo():dynamicMetadata():get("{REQUEST_CHECK}")
  local secrets = verdict and verdict["{verdicts.SECRETS_KEY}"]
  if not secrets then return end
  remove_secrets(response:headers(), secrets)
  local trailers = response:trailers()
  if trailers then remove_secrets(trailers, secrets) end
end
"""


def build_listeners(
    address: str, ports: range, requests_per_second: int
) -> list[listener.Listener]:
    return [
        _front_listener(address, ports),
        _http_listener(verdicts.HTTP_CLUSTER, requests_per_second, encrypted=False),
        _http_listener(verdicts.HTTPS_CLUSTER, requests_per_second, encrypted=True),
    ]


def _front_listener(address: str, ports: range) -> listener.Listener:
    first, *others = (
        core.Address(socket_address=core.SocketAddress(address=address, port_value=port))
        for port in ports
    )
    inspector = Any.pack(tls_inspector.TlsInspector())
    return listener.Listener(
        name="front",
        address=first,
        additional_addresses=[listener.AdditionalAddress(address=other) for other in others],
        enable_reuse_port=False,
        connection_balance_config=listener.ListenerConnectionBalanceConfig(
            exact_balance=listener.ListenerConnectionBalanceConfigExactBalance()
        ),
        per_connection_buffer_limit_bytes=limits.BUFFER_BYTES,
        listener_filters=[listener.ListenerFilter(name="tls_inspector", typed_config=inspector)],
        listener_filters_timeout=limits.FIRST_BYTES_TIMEOUT,
        filter_chains=[
            listener.FilterChain(
                filter_chain_match=listener.FilterChainMatch(transport_protocol="tls"),
                filters=_connection_filters(TLS_CONNECTION),
            ),
            listener.FilterChain(filters=_connection_filters(PLAIN_CONNECTION)),
        ],
        access_log=[access_logs.on_end(_service(), CONNECTION_CHECK, verdicts.CONNECTION_KEY)],
    )


def _connection_filters(subject: str) -> list[listener.Filter]:
    check = connection_check.ExtAuthz(
        stat_prefix=subject,
        grpc_service=_service(subject),
        include_tls_session=True,
        send_tls_alert_on_denial=True,
    )
    remember = set_state.Config(
        on_downstream_data=[
            _from_verdict("envoy.tcp_proxy.cluster", verdicts.CLUSTER_KEY, inherited=False),
            _from_verdict(_CONNECTION_STATE, verdicts.CONNECTION_KEY, inherited=True),
            _from_verdict(_SLOT_STATE, verdicts.SLOT_KEY, inherited=True),
        ]
    )
    carry = tcp_proxy.TcpProxy(
        stat_prefix=subject,
        cluster=verdicts.RELAY_CLUSTER,
        idle_timeout=limits.IDLE_TIMEOUT,
        # Otherwise it would dial before the check has answered.
        upstream_connect_mode=tcp_proxy.UpstreamConnectMode.ON_DOWNSTREAM_DATA,
        max_early_data_bytes=limits.BUFFER_BYTES,
    )
    return [
        _filter(CONNECTION_CHECK, check),
        _filter("remember", remember),
        _filter("carry", carry),
    ]


def _from_verdict(object_key: str, key: str, *, inherited: bool) -> state.FilterStateValue:
    text = core.DataSource(inline_string=f"%DYNAMIC_METADATA({CONNECTION_CHECK}:{key})%")
    value = state.FilterStateValue(
        object_key=object_key,
        format_string=core.SubstitutionFormatString(text_format_source=text),
    )
    if inherited:
        # Envoy hands on the state of whichever connection made the pool. Hashable state is part
        # of a pool's key; with a plain string, one sandbox would be taken for another.
        value.factory_key = "envoy.hashable_string"
        value.shared_with_upstream = state.FilterStateValueSharedWithUpstream.ONCE
    return value


def _http_listener(name: str, requests_per_second: int, *, encrypted: bool) -> listener.Listener:
    check = request_check.ExtAuthz(
        grpc_service=_service(f"%FILTER_STATE({_CONNECTION_STATE}:PLAIN)%"),
        encode_raw_headers=True,
        status_on_error=types.HttpStatus(code=types.StatusCode.ServiceUnavailable),
    )
    scrub = lua.Lua(default_source_code=core.DataSource(inline_string=_REMOVE_SECRETS))
    filters = {
        "rate_limit": _rate_limit(requests_per_second),
        REQUEST_CHECK: check,
        "remove_secrets": scrub,
        "router": router.Router(suppress_envoy_headers=True),
    }
    manager = hcm.HttpConnectionManager(
        stat_prefix=name,
        route_config=_routes(encrypted=encrypted),
        http_filters=[
            hcm.HttpFilter(name=filter_name, typed_config=Any.pack(config))
            for filter_name, config in filters.items()
        ],
        upgrade_configs=[hcm.HttpConnectionManagerUpgradeConfig(upgrade_type="websocket")],
        http_protocol_options=clusters.http1_options(from_guest=True),
        http2_protocol_options=clusters.http2_options(),
        common_http_protocol_options=core.HttpProtocolOptions(
            idle_timeout=limits.IDLE_TIMEOUT, max_headers_count=limits.MAX_HEADER_COUNT
        ),
        max_request_headers_kb=limits.MAX_HEADER_KIB,
        request_headers_timeout=limits.HEADERS_TIMEOUT,
        stream_idle_timeout=limits.IDLE_TIMEOUT,
        # The default gives a closing connection one second, then drops what a slow guest has
        # not yet read.
        delayed_close_timeout=timedelta(0),
        # Signed URLs need their path untouched. A verdict rewrites one that a rule matched.
        normalize_path=False,
        strip_trailing_host_dot=True,
        generate_request_id=False,
        server_header_transformation=hcm.HttpConnectionManagerServerHeaderTransformation.PASS_THROUGH,
        access_log=[access_logs.on_end(_service(), REQUEST_CHECK, verdicts.STREAM_KEY)],
    )
    chain = listener.FilterChain(filters=[_filter("http", manager)])
    logs = []
    if encrypted:
        chain.filters.insert(0, _filter("note_handshake", _note_handshake()))
        logs.append(
            access_logs.on_failed_handshake(_service(), _HANDSHAKEN_STATE, _CONNECTION_STATE)
        )
        chain.transport_socket = clusters.transport(_terminate_tls())
        chain.transport_socket_connect_timeout = limits.FIRST_BYTES_TIMEOUT
    return listener.Listener(
        name=name,
        internal_listener=listener.ListenerInternalListenerConfig(),
        per_connection_buffer_limit_bytes=limits.BUFFER_BYTES,
        filter_chains=[chain],
        access_log=logs,
    )


def _note_handshake() -> set_state.Config:
    text = core.SubstitutionFormatString(text_format_source=core.DataSource(inline_string="yes"))
    done = state.FilterStateValue(
        object_key=_HANDSHAKEN_STATE, factory_key="envoy.string", format_string=text
    )
    return set_state.Config(on_downstream_tls_handshake=[done])


def _routes(*, encrypted: bool) -> route.RouteConfiguration:
    def to(cluster: str, *headers: route.HeaderMatcher) -> route.Route:
        return route.Route(
            match=route.RouteMatch(prefix="/", headers=list(headers)),
            route=route.RouteAction(cluster=cluster, timeout=timedelta(0)),
        )

    routes = [to(clusters.PLAIN_CLUSTER)]
    if encrypted:
        upgrades = route.HeaderMatcher(name="upgrade", present_match=True)
        routes = [to(clusters.TLS_UPGRADE_CLUSTER, upgrades), to(clusters.TLS_CLUSTER)]
    # The check runs only on a request with a route, and it is the check that logs a CONNECT.
    connect = route.RouteMatch(connect_matcher=route.RouteMatchConnectMatcher())
    routes.append(route.Route(match=connect, route=route.RouteAction(cluster="nowhere")))
    return route.RouteConfiguration(
        validate_clusters=False,
        virtual_hosts=[route.VirtualHost(name="any", domains=["*"], routes=routes)],
        request_headers_to_remove=["x-forwarded-proto"],
    )


def _terminate_tls() -> tls.DownstreamTlsContext:
    source = core.ApiConfigSource(
        api_type=core.ApiConfigSourceApiType.DELTA_GRPC,
        grpc_services=[_service()],
        set_node_on_first_message_only=True,
    )
    selector = on_demand.Config(
        config_source=core.ConfigSource(api_config_source=source),
        certificate_mapper=clusters.extension("sni", sni.Sni(default_value="invalid")),
    )
    return tls.DownstreamTlsContext(
        common_tls_context=tls.CommonTlsContext(
            alpn_protocols=["h2", "http/1.1"],
            custom_tls_certificate_selector=clusters.extension("on_demand", selector),
        ),
        disable_stateless_session_resumption=True,
        disable_stateful_session_resumption=True,
    )


def _rate_limit(requests_per_second: int) -> local_ratelimit.LocalRateLimit:
    """One bucket for each slot, so that a flood does not even reach the deciding process."""
    rate = round(requests_per_second * limits.ENVOY_RATE_HEADROOM)
    bucket = types.TokenBucket(
        max_tokens=rate * limits.REQUEST_BURST_SECONDS,
        tokens_per_fill=rate,
        fill_interval=timedelta(seconds=1),
    )
    always = core.RuntimeFractionalPercent(default_value=types.FractionalPercent(numerator=100))
    slot = route.RateLimitActionGenericKey(
        descriptor_key=verdicts.SLOT_KEY, descriptor_value=f"%FILTER_STATE({_SLOT_STATE}:PLAIN)%"
    )
    any_slot = ratelimit.RateLimitDescriptorEntry(key=verdicts.SLOT_KEY)
    headers = {verdicts.REASON_HEADER: Why.RATE_LIMITED.value, "retry-after": "1"}
    return local_ratelimit.LocalRateLimit(
        stat_prefix="requests",
        filter_enabled=always,
        filter_enforced=always,
        token_bucket=bucket,
        always_consume_default_token_bucket=False,
        rate_limits=[route.RateLimit(actions=[route.RateLimitAction(generic_key=slot)])],
        descriptors=[ratelimit.LocalRateLimitDescriptor(entries=[any_slot], token_bucket=bucket)],
        max_dynamic_descriptors=limits.MAX_RATE_BUCKETS,
        response_headers_to_add=[
            core.HeaderValueOption(header=core.HeaderValue(key=key, value=value))
            for key, value in headers.items()
        ],
    )


def _service(subject: str | None = None) -> core.GrpcService:
    service = core.GrpcService(
        envoy_grpc=core.GrpcServiceEnvoyGrpc(cluster_name=clusters.SERVICE_CLUSTER)
    )
    if subject is not None:
        service.timeout = limits.DECISION_TIMEOUT
        service.initial_metadata = [core.HeaderValue(key=SUBJECT_METADATA, value=subject)]
    return service


def _filter(name: str, config: Message) -> listener.Filter:
    return listener.Filter(name=name, typed_config=Any.pack(config))
