"""Small constructors for fragments of Envoy's configuration."""

from typing import Any

from sandmesh_common.telemetry.calls import REQUEST_ID_HEADER
from sandmesh_gateway import limits

Config = dict[str, Any]

EXTENSIONS = "type.googleapis.com/envoy.extensions"
UNLIMITED = 2**31 - 1


def http_filter(name: str, message: str, config: Config) -> Config:
    return {
        "name": name,
        "typed_config": {"@type": f"{EXTENSIONS}.filters.http.{message}"} | config,
    }


def enable(*filters: str) -> Config:
    """The per-route configuration that turns these filters on."""
    on = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}}
    return dict.fromkeys(filters, on)


def route(match: Config, cluster: str, *filters: str) -> Config:
    """A route to one of our sockets, on which each request has an id."""

    def request_id(value: str) -> Config:
        header = {"key": REQUEST_ID_HEADER, "value": value}
        return {"header": header, "append_action": "ADD_IF_ABSENT"}

    return {
        "match": match,
        "route": {"cluster": cluster, "timeout": "0s"},
        "typed_per_filter_config": enable(*filters),
        "request_headers_to_add": [request_id("%UNIQUE_ID%")],
        "response_headers_to_add": [request_id(f"%REQ({REQUEST_ID_HEADER}):64%")],
    }


def lua(script: str) -> Config:
    return {"default_source_code": {"inline_string": script}}


def header_matches(name: str, pattern: str) -> Config:
    return {"name": name, "string_match": {"safe_regex": {"regex": pattern}}}


def status_is(comparison: str, status: int) -> Config:
    value = {"default_value": status, "runtime_key": f"sandmesh.status_{status}"}
    return {"status_code_filter": {"comparison": {"op": comparison, "value": value}}}


def cluster(name: str, address: Config, http_options: Config) -> Config:
    endpoint = {"endpoint": {"address": address}}
    bounds = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
    return {
        "name": name,
        "connect_timeout": f"{limits.REQUEST_SECONDS}s",
        # Open calls are bounded for each credential, so that one cannot crowd out the rest.
        "circuit_breakers": {"thresholds": [dict.fromkeys(bounds, UNLIMITED)]},
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": [endpoint]}]},
        "typed_extension_protocol_options": {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
                "@type": f"{EXTENSIONS}.upstreams.http.v3.HttpProtocolOptions"
            }
            | http_options
        },
    }
