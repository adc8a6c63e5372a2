"""Configures Envoy to proxy HTTP and WebSocket to a guest, through a tunnel into the gateway.

request -> check -> cluster `ports` -> internal listener -> CONNECT -> `tunnels.py` -> worker
"""

from pathlib import Path

from sandmesh_common.e2b_hosts import SANDBOX_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.previews import OPEN_PATH
from sandmesh_gateway.envoy import parts
from sandmesh_gateway.envoy.parts import EXTENSIONS, Config
from sandmesh_gateway.http import errors
from sandmesh_gateway.ports import authorize, limits, pages
from sandmesh_gateway.ports.browsers import COOKIE_NAME
from sandmesh_gateway.ports.sites import Sites
from sandmesh_gateway.ports.tunnels import Exposure
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER

_WEB = "data-web"
_AUTHZ_METADATA = "envoy.filters.http.ext_authz"
_TUNNEL_KEY = "sandmesh.tunnel"
_CLIENT_PREFIX = "^/v1/sessions/[^/]+/http"
_NO_ANSWER = ServiceError(
    Reason.GUEST_FAILED,
    "the server in the sandbox closed the connection, or did not answer in valid HTTP/1",
)
_HEADER_SCRIPT = f"""
    -- These act on more than one response, or on the origin's siblings.
    local far_reaching = {{"alt-svc", "clear-site-data", "strict-transport-security"}}

    local common_methods = {{GET = true, HEAD = true, POST = true, PUT = true, DELETE = true}}

    local function host_only(cookie)
      local kept = {{cookie:match("^[^;]*")}}
      for attribute in cookie:gmatch(";([^;]*)") do
        if not attribute:lower():find("^%s*domain%s*=") then table.insert(kept, attribute) end
      end
      return table.concat(kept, ";")
    end

    -- The guest's own cookies stay in Envoy, and so reach it byte for byte.
    function envoy_on_request(handle)
      local headers, ours, others = handle:headers(), {{}}, {{}}
      for name, value in pairs(headers) do
        if name == "cookie" then
          for pair in value:gmatch("[^; \\t][^;]*") do
            local is_ours = pair:match("^[^=]*"):lower():find("{COOKIE_NAME}", 1, true)
            table.insert(is_ours and ours or others, pair)
          end
        end
      end
      headers:remove("cookie")
      if #others > 0 then headers:add("cookie", table.concat(others, "; ")) end
      headers:remove("{authorize.COOKIE_HEADER}")
      if #ours > 0 then headers:add("{authorize.COOKIE_HEADER}", table.concat(ours, "; ")) end
      -- The check repeats the method, and the server that answers it knows only the common ones.
      local method = headers:get(":method")
      if not common_methods[method] then
        handle:streamInfo():dynamicMetadata():set("port", "method", method)
        headers:replace(":method", "POST")
      end
    end

    function envoy_on_response(handle)
      local checked = handle:streamInfo():dynamicMetadata():get("{_AUTHZ_METADATA}")
      local exposure = checked and checked["{authorize.EXPOSURE_HEADER}"]
      if not exposure then return end
      local headers, cookies = handle:headers(), {{}}
      for name, value in pairs(headers) do
        if name == "set-cookie" then table.insert(cookies, value) end
      end
      headers:remove("set-cookie")
      for _, name in ipairs(far_reaching) do headers:remove(name) end
      if exposure ~= "{Exposure.PUBLIC}" then
        -- A browser's cache could answer another origin without asking us.
        headers:replace("cross-origin-resource-policy", "same-origin")
        headers:remove("access-control-allow-origin")
        headers:add("content-security-policy", "frame-ancestors 'self'")
      end
      if exposure == "{Exposure.API}" then
        headers:add("content-security-policy", "sandbox; default-src 'none'")
        headers:replace("x-content-type-options", "nosniff")
        for _, name in ipairs({{"service-worker-allowed", "nel", "report-to"}}) do
          headers:remove(name)
        end
        for _, cookie in ipairs(cookies) do headers:add("sandmesh-set-cookie", cookie) end
        return
      end
      -- Without this, siblings could agree on `document.domain` and become one origin.
      headers:replace("origin-agent-cluster", "?1")
      for _, cookie in ipairs(cookies) do
        if not cookie:match("^[^;]*"):lower():find("{COOKIE_NAME}", 1, true) then
          headers:add("set-cookie", host_only(cookie))
        end
      end
    end
"""
_RESTORE_METHOD_SCRIPT = """
    function envoy_on_request(handle)
      local kept = handle:streamInfo():dynamicMetadata():get("port")
      if kept then handle:headers():replace(":method", kept.method) end
    end
"""


def tunnel_socket(folder: Path) -> Path:
    return folder / "tunnel.sock"


def filters() -> list[Config]:
    """The filters that sanitize headers, ask `PortAuthorizer`, and choose the tunnel."""

    def named(*names: str) -> Config:
        return {"patterns": [{"exact": name} for name in names]}

    check = {
        "http_service": {
            "server_uri": {"uri": "http://gateway", "cluster": _WEB, "timeout": "120s"},
            "path_prefix": authorize.CHECK_PREFIX,
            "authorization_response": {
                "dynamic_metadata_from_headers": named(
                    authorize.TUNNEL_HEADER, authorize.EXPOSURE_HEADER
                ),
            },
        },
        "allowed_headers": named(
            ADDRESS_HEADER,
            authorize.TOKEN_HEADER,
            authorize.COOKIE_HEADER,
            TRAFFIC_TOKEN_HEADER,
            SANDBOX_TOKEN_HEADER,
            "origin",
            "sec-fetch-site",
        ),
        "status_on_error": {"code": "ServiceUnavailable"},
    }
    key = {
        "object_key": _TUNNEL_KEY,
        # Hashable, so that it is part of what picks the connection pool.
        "factory_key": "envoy.hashable_string",
        "format_string": {
            "text_format_source": {
                "inline_string": f"%DYNAMIC_METADATA({_AUTHZ_METADATA}:{authorize.TUNNEL_HEADER})%"
            }
        },
        "shared_with_upstream": "ONCE",
    }
    return [
        parts.http_filter("port_guard", "lua.v3.Lua", parts.lua(_HEADER_SCRIPT)),
        parts.http_filter("port_check", "ext_authz.v3.ExtAuthz", check),
        parts.http_filter("port_method", "lua.v3.Lua", parts.lua(_RESTORE_METHOD_SCRIPT)),
        parts.http_filter("port_key", "set_filter_state.v3.Config", {"on_request_headers": [key]}),
    ]


def routes(sites: Sites) -> list[Config]:
    """The routes to sandboxes' ports.

    They must come first: nothing of the API is served on a preview's origin.
    """

    def to_guest(match: Config, action: Config) -> Config:
        reading = [parts.header_matches(":method", "GET|HEAD")]
        common = {
            "cluster": "ports",
            "timeout": "0s",
            "idle_timeout": f"{limits.STREAM_IDLE_SECONDS}s",
            "upgrade_configs": [{"upgrade_type": "websocket"}],
            # A server may close a pooled connection just as it is used.
            "retry_policy": {"retry_on": "reset", "retriable_request_headers": reading},
        }
        return {
            "match": match,
            "route": common | action,
            "request_headers_to_remove": [ADDRESS_HEADER],
            "typed_per_filter_config": parts.enable(*(entry["name"] for entry in filters())),
        }

    def by_host(pattern: str, scheme: str) -> Config:
        route = to_guest(
            {"prefix": "/", "headers": [parts.header_matches(":authority", pattern)]}, {}
        )
        header = {"key": "x-forwarded-proto", "value": scheme}
        overwrite = {"header": header, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
        return route | {"request_headers_to_add": [overwrite] if scheme else []}

    previews, e2b = sites
    on_preview = [parts.header_matches(":authority", previews.host_pattern)]
    unprefixed = {"pattern": {"regex": f"{_CLIENT_PREFIX}/?"}, "substitution": "/"}
    return [
        {
            "match": {"path": OPEN_PATH, "headers": on_preview},
            "route": {"cluster": _WEB, "prefix_rewrite": authorize.OPEN_PREFIX, "timeout": "120s"},
        },
        by_host(previews.host_pattern, previews.scheme),
        # A local one is served with TLS and without, and Envoy knows which.
        *([by_host(e2b.port_pattern, "" if e2b.is_local else "https")] if e2b else []),
        to_guest(
            {"safe_regex": {"regex": f"{_CLIENT_PREFIX}(/.*)?"}},
            {"regex_rewrite": unprefixed, "host_rewrite_literal": "localhost"},
        ),
    ]


def reply_mappers(sites: Sites) -> list[Config]:
    """Formats Envoy's own error replies on the port routes. These go before the API's mappers."""

    def when(*conditions: Config) -> Config:
        return {"and_filter": {"filters": conditions}}

    def page(text: str) -> Config:
        return {"text_format_source": {"inline_string": text}, "content_type": pages.HTML}

    hosts = parts.header_matches(":authority", "|".join(sites.host_patterns))
    on_preview = {"header_filter": {"header": hosts}}
    admitted = {
        "metadata_filter": {
            "matcher": {
                "filter": _AUTHZ_METADATA,
                "path": [{"key": authorize.TUNNEL_HEADER}],
                "value": {"present_match": True},
            },
            "match_if_key_not_found": False,
        }
    }
    broken = {"response_flag_filter": {"flags": ["UC", "UF", "UPE", "UR", "URX"]}}
    refused = {"response_flag_filter": {"flags": ["UAEX"]}}
    bad_gateway = {
        "status_code": 502,
        "headers_to_add": [
            {"header": {"key": pages.ERROR_HEADER, "value": _NO_ANSWER.reason.name}}
        ],
    }
    no_answer = pages.error_reply(_NO_ANSWER, for_browser=True).body.decode()
    return [
        {"filter": when(admitted, broken, on_preview), "body_format_override": page(no_answer)}
        | bad_gateway,
        {
            "filter": when(admitted, broken),
            "body_format_override": {"json_format": errors.to_json(_NO_ANSWER)},
        }
        | bad_gateway,
        {
            "filter": when(refused, on_preview, parts.status_is("LE", 499)),
            "body_format_override": page("%LOCAL_REPLY_BODY%"),
        },
    ]


def internal_listener() -> Config:
    """The listener inside Envoy that wraps each upstream connection in a `CONNECT`."""
    proxy = {
        "@type": f"{EXTENSIONS}.filters.network.tcp_proxy.v3.TcpProxy",
        "stat_prefix": "tunnel",
        "cluster": "tunnel",
        "idle_timeout": "0s",
        "tunneling_config": {"hostname": f"%FILTER_STATE({_TUNNEL_KEY}:PLAIN)%:1"},
    }
    return {
        "name": "tunnel",
        "internal_listener": {},
        "per_connection_buffer_limit_bytes": limits.CHUNK_BYTES,
        "filter_chains": [{"filters": [{"name": "tunnel", "typed_config": proxy}]}],
    }


def bootstrap_extension() -> Config:
    return {
        "name": "envoy.bootstrap.internal_listener",
        "typed_config": {"@type": f"{EXTENSIONS}.bootstrap.internal_listener.v3.InternalListener"},
    }


def clusters(folder: Path) -> list[Config]:
    http1: Config = {"explicit_http_config": {"http_protocol_options": {}}}
    pooling = {
        "common_http_protocol_options": {
            "idle_timeout": f"{limits.POOL_IDLE_SECONDS}s",
            "max_response_headers_kb": limits.MAX_RESPONSE_HEADER_KIB,
            "max_headers_count": limits.MAX_RESPONSE_HEADERS,
        }
    }
    sockets = f"{EXTENSIONS}.transport_sockets"
    passes_the_key = {
        "name": "internal",
        "typed_config": {
            "@type": f"{sockets}.internal_upstream.v3.InternalUpstreamTransport",
            "transport_socket": {
                "name": "raw",
                "typed_config": {"@type": f"{sockets}.raw_buffer.v3.RawBuffer"},
            },
        },
    }
    inward = {"envoy_internal_address": {"server_listener_name": "tunnel"}}
    buffer = {"per_connection_buffer_limit_bytes": limits.CHUNK_BYTES}
    return [
        parts.cluster("ports", inward, http1 | pooling)
        | {"transport_socket": passes_the_key}
        | buffer,
        parts.cluster("tunnel", {"pipe": {"path": str(tunnel_socket(folder))}}, http1) | buffer,
    ]
