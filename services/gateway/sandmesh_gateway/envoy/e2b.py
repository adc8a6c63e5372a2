"""The route matchers for the requests that Envoy sends to the E2B API."""

from sandmesh_common.e2b_hosts import E2bSite
from sandmesh_gateway.e2b.endpoints import BUILD_FILES_PATH, PREFIX, SANDBOX_HEADER
from sandmesh_gateway.envoy import parts
from sandmesh_gateway.envoy.parts import Config
from sandmesh_gateway.methods import Plane


def matches(plane: Plane) -> list[Config]:
    if plane is Plane.MANAGEMENT:
        return [{"prefix": f"{PREFIX}/"}]
    names_a_sandbox = {"name": SANDBOX_HEADER, "present_match": True}
    not_native = {"name": ":path", "string_match": {"prefix": "/v1/"}, "invert_match": True}
    # No prefix here: clients drop the path of their base URL when they sign one for a file.
    return [
        {"path": "/files"},
        {"path": BUILD_FILES_PATH},
        {"prefix": "/", "headers": [names_a_sandbox, not_native]},
    ]


def host_routes(site: E2bSite) -> list[Config]:
    """The data listener's routes for `api.DOMAIN`, and for the ports that the gateway answers.

    The API's name is served there too, since `E2B_DOMAIN` has one port for all its hosts.
    """

    def on(pattern: str, plane: Plane) -> Config:
        match = {"prefix": "/", "headers": [parts.header_matches(":authority", pattern)]}
        return parts.route(match, f"{plane}-e2b", "shed")

    api = on(site.api_pattern, Plane.MANAGEMENT)
    api["route"]["prefix_rewrite"] = f"{PREFIX}/"
    return [api, on(site.adapter_pattern, Plane.DATA)]
