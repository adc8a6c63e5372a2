"""Small constructors for fragments of Envoy's configuration."""

from typing import Any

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
