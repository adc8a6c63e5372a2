"""Envoy's configuration: for each plane a listener, the transcoder, and our sockets behind it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sandmesh_common.envoy import TLS_UPGRADE_OFFER
from sandmesh_common.settings.gateway import split_listen
from sandmesh_common.telemetry.calls import REQUEST_ID_HEADER
from sandmesh_gateway import limits, web
from sandmesh_gateway.e2b import endpoints
from sandmesh_gateway.envoy import browsers, e2b, parts, ports, replies, shedding
from sandmesh_gateway.envoy.parts import EXTENSIONS, Config
from sandmesh_gateway.http.routes import routes_of
from sandmesh_gateway.methods import Method, Plane, service_names
from sandmesh_gateway.ports.sites import Sites
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER
from sandmesh_gateway.rpc.client_urls import HOST_HEADER, LOCAL_ADDRESS_HEADER

# The patterns of host names grow with their domains.
_RUNTIME = {"re2.max_program_size.error_level": 4000}
# Editors save JSON with a byte-order mark, and `echo | curl -d @-` sends only a line ending.
_CLEAN_BODY = r"""
    function envoy_on_request(handle)
      local body = handle:body()
      if body == nil then return end
      local text = body:getBytes(0, body:length())
      local clean = text:sub(1, 3) == "\239\187\191" and text:sub(4) or text
      if not clean:find("[^ \t\r\n]") then clean = "{}" end
      if clean ~= text then body:setBytes(clean) end
    end
"""


def grpc_socket(folder: Path, plane: Plane) -> Path:
    return folder / f"{plane}-grpc.sock"


def web_socket(folder: Path, plane: Plane) -> Path:
    return folder / f"{plane}-web.sock"


def files_socket(folder: Path) -> Path:
    return folder / "files.sock"


def descriptors_path(folder: Path) -> Path:
    return folder / "descriptors.pb"


def bootstrap(
    folder: Path,
    listens: Mapping[Plane, str],
    methods: Sequence[Method],
    sites: Sites,
    origins: Sequence[str],
) -> Config:
    """Envoy's whole configuration, apart from what `EnvoyProcess` adds for TLS and draining."""
    connections = {
        "name": "envoy.resource_monitors.global_downstream_max_connections",
        "typed_config": {
            "@type": f"{EXTENSIONS}.resource_monitors.downstream_connections.v3"
            ".DownstreamConnectionsConfig",
            "max_active_downstream_connections": limits.MAX_CONNECTIONS,
        },
    }
    listeners = [
        _listener(folder, plane, listen, methods, sites, origins)
        for plane, listen in listens.items()
    ]
    clusters = [cluster for plane in listens for cluster in _clusters(folder, plane)]
    return {
        "bootstrap_extensions": [ports.bootstrap_extension()],
        "layered_runtime": {"layers": [{"name": "static", "static_layer": _RUNTIME}]},
        "overload_manager": {"resource_monitors": [connections]},
        "static_resources": {
            "listeners": [*listeners, ports.internal_listener()],
            "clusters": [*clusters, *ports.clusters(folder)],
        },
    }


def _listener(
    folder: Path,
    plane: Plane,
    listen: str,
    methods: Sequence[Method],
    sites: Sites,
    origins: Sequence[str],
) -> Config:
    host, port = split_listen(listen)
    routes, mappers = _routes(plane, methods, origins), replies.mappers()
    if plane is Plane.DATA:
        hosts = e2b.host_routes(sites.e2b) if sites.e2b else []
        routes, mappers = hosts + ports.routes(sites) + routes, ports.reply_mappers(sites) + mappers
    connection_manager = {
        "@type": f"{EXTENSIONS}.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": plane,
        "use_remote_address": True,
        "generate_request_id": False,
        "max_request_headers_kb": limits.MAX_HEADER_KIB,
        "request_headers_timeout": f"{limits.REQUEST_SECONDS}s",
        "request_timeout": "0s" if plane is Plane.DATA else f"{limits.REQUEST_SECONDS}s",
        "stream_idle_timeout": f"{limits.DATA_SILENCE_SECONDS}s" if plane is Plane.DATA else "0s",
        "common_http_protocol_options": {"idle_timeout": f"{limits.IDLE_CONNECTION_SECONDS}s"},
        "http_protocol_options": {
            "accept_http_10": True,
            "default_host_for_http_10": "sandmesh",
            "ignore_http_11_upgrade": [TLS_UPGRADE_OFFER],
        },
        "http2_protocol_options": _http2(),
        "local_reply_config": {"mappers": mappers},
        "http_filters": _filters(folder, plane, service_names(methods, plane)),
        "route_config": {
            "request_headers_to_add": _arrival_headers() if plane is Plane.MANAGEMENT else [],
            "response_headers_to_remove": ["x-envoy-upstream-service-time"],
            "virtual_hosts": [{"name": plane, "domains": ["*"], "routes": routes}],
        },
    }
    return {
        "name": plane,
        "address": {"socket_address": {"address": host, "port_value": port}},
        # Otherwise a second stack could bind the same port, and take half of the connections.
        "enable_reuse_port": False,
        "per_connection_buffer_limit_bytes": limits.STREAM_WINDOW_BYTES,
        "filter_chains": [{"filters": [{"name": "http", "typed_config": connection_manager}]}],
    }


def _arrival_headers() -> list[Config]:
    values = {
        HOST_HEADER: "%REQ(:AUTHORITY):300%",
        LOCAL_ADDRESS_HEADER: "%DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT%",
    }
    return [
        {"header": {"key": key, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
        for key, value in values.items()
    ]


def _http2() -> Config:
    return {
        "max_concurrent_streams": limits.MAX_STREAMS_PER_CONNECTION,
        "initial_stream_window_size": limits.STREAM_WINDOW_BYTES,
        # Stalled streams must not use up the window of a connection that they share.
        "initial_connection_window_size": parts.UNLIMITED,
    }


def _filters(folder: Path, plane: Plane, services: Sequence[str]) -> list[Config]:
    """A plane's HTTP filters. All but the router are off until a route enables them."""
    check = {
        "http_service": {
            "server_uri": {
                "uri": "http://gateway",
                "cluster": f"{plane}-web",
                "timeout": f"{limits.REQUEST_SECONDS}s",
            },
            "path_prefix": web.CHECK_PREFIX,
        },
        "allowed_headers": {"patterns": [{"exact": ADDRESS_HEADER}, {"exact": REQUEST_ID_HEADER}]},
        "with_request_body": {"max_request_bytes": limits.MAX_REQUEST_BYTES + 1},
        "status_on_error": {"code": "ServiceUnavailable"},
    }
    transcoder = {
        "proto_descriptor": str(descriptors_path(folder)),
        "services": services,
        "match_incoming_request_route": True,
        "convert_grpc_status": True,
        "url_unescape_spec": "ALL_CHARACTERS",
        "query_param_unescape_plus": True,
        "max_request_body_size": 2 * limits.MAX_REQUEST_BYTES,
        "max_response_body_size": limits.MAX_JSON_RESPONSE_BYTES,
        "print_options": {"always_print_primitive_fields": True, "stream_newline_delimited": True},
        "request_validation_options": {
            "reject_unknown_method": True,
            "reject_unknown_query_parameters": True,
        },
    }
    optional = [
        *browsers.filters(),
        parts.http_filter("grpc_errors", "lua.v3.Lua", parts.lua(replies.grpc_script())),
        parts.http_filter(
            "buffer", "buffer.v3.Buffer", {"max_request_bytes": limits.MAX_REQUEST_BYTES}
        ),
        # After the buffer, since Envoy closes a connection whose request it has not read.
        parts.http_filter("shed", "lua.v3.Lua", parts.lua(shedding.script())),
        parts.http_filter("clean_body", "lua.v3.Lua", parts.lua(_CLEAN_BODY)),
        parts.http_filter("check", "ext_authz.v3.ExtAuthz", check),
        parts.http_filter("transcoder", "grpc_json_transcoder.v3.GrpcJsonTranscoder", transcoder),
    ]
    if plane is Plane.DATA:
        optional += ports.filters()
    router = parts.http_filter("router", "router.v3.Router", {})
    return [*(entry | {"disabled": True} for entry in optional), router]


def _routes(plane: Plane, methods: Sequence[Method], origins: Sequence[str]) -> list[Config]:
    def route(match: Config, cluster: str, *filters: str) -> Config:
        return parts.route(match, f"{plane}-{cluster}", *filters)

    def for_pages(match: Config, cluster: str, *filters: str) -> Config:
        return browsers.with_cors(route(match, cluster, *filters), plane, origins)

    reading = [parts.header_matches(":method", "GET|HEAD")]
    with_bytes = routes_of(each for each in methods if each.plane is plane and each.carries_bytes)
    patterns = sorted({each.pattern.pattern for each in with_bytes})
    return [
        route({"prefix": "/", "grpc": {}}, "grpc", "grpc_errors", "shed"),
        for_pages(browsers.GRPC_WEB, "grpc", "grpc_web", "grpc_errors", "shed"),
        *(for_pages({"safe_regex": {"regex": pattern}}, "files", "shed") for pattern in patterns),
        *(route(match, "e2b", "shed") for match in e2b.matches(plane)),
        route({"path": web.HEALTH_PATH, "headers": reading}, "web"),
        route({"path": web.OPENAPI_PATH, "headers": reading}, "web"),
        *(browsers.console_routes() if plane is Plane.MANAGEMENT else []),
        for_pages({"prefix": "/"}, "grpc", "buffer", "shed", "clean_body", "check", "transcoder"),
    ]


def _clusters(folder: Path, plane: Plane) -> list[Config]:
    def cluster(name: str, socket: Path, protocol: Config) -> Config:
        address = {"pipe": {"path": str(socket)}}
        return parts.cluster(name, address, {"explicit_http_config": protocol})

    files = cluster(f"{plane}-files", files_socket(folder), {"http_protocol_options": {}})
    return [
        *([files] if plane is Plane.DATA else []),
        cluster(f"{plane}-grpc", grpc_socket(folder, plane), {"http2_protocol_options": _http2()}),
        cluster(f"{plane}-e2b", endpoints.socket(folder, plane), {"http_protocol_options": {}}),
        cluster(f"{plane}-web", web_socket(folder, plane), {"http_protocol_options": {}}),
    ]
