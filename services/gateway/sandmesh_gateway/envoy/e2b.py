"""The route matchers for the requests that Envoy sends to the E2B API."""

from sandmesh_gateway.e2b.endpoints import PREFIX, SANDBOX_HEADER
from sandmesh_gateway.envoy.parts import Config
from sandmesh_gateway.methods import Plane


def matches(plane: Plane) -> list[Config]:
    if plane is Plane.MANAGEMENT:
        return [{"prefix": f"{PREFIX}/"}]
    names_a_sandbox = {"name": SANDBOX_HEADER, "present_match": True}
    not_native = {"name": ":path", "string_match": {"prefix": "/v1/"}, "invert_match": True}
    # No prefix here: clients drop the path of their base URL when they sign one for a file.
    return [{"path": "/files"}, {"prefix": "/", "headers": [names_a_sandbox, not_native]}]
