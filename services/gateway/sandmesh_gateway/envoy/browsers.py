"""Configures Envoy for clients that are web pages: gRPC-Web, CORS and the console's routes."""

from collections.abc import Sequence

from sandmesh_common.errors import STATUS_DETAILS_KEY
from sandmesh_common.telemetry.calls import REQUEST_ID_HEADER
from sandmesh_gateway.console.pages import PREFIX
from sandmesh_gateway.envoy import parts
from sandmesh_gateway.envoy.parts import EXTENSIONS, Config
from sandmesh_gateway.methods import Plane

GRPC_WEB: Config = {
    "prefix": "/",
    "headers": [parts.header_matches("content-type", r"application/grpc-web(-text)?(\+proto)?")],
}
_EXPOSED_HEADERS = (
    *("grpc-status", "grpc-message", STATUS_DETAILS_KEY, REQUEST_ID_HEADER),
    *("accept-ranges", "content-range", "etag", "retry-after"),
)
# The longest that Chromium keeps a preflight's answer.
_PREFLIGHT_SECONDS = 7200


def filters() -> list[Config]:
    """These go first, so that every later refusal reaches the page in a form that it can read."""
    return [
        parts.http_filter("cors", "cors.v3.Cors", {}),
        parts.http_filter("grpc_web", "grpc_web.v3.GrpcWeb", {}),
    ]


def with_cors(route: Config, plane: Plane, origins: Sequence[str]) -> Config:
    """Lets other origins' pages call a route: any on the data plane, and else only `origins`.

    The data plane takes nothing but attachment tokens, which are made to be handed to a page. The
    management plane also takes passwords, which not every site may try through its visitors.
    """
    exact = [{"exact": origin} for origin in origins]
    policy = {
        "@type": f"{EXTENSIONS}.filters.http.cors.v3.CorsPolicy",
        "allow_origin_string_match": [{"exact": "*"}] if plane is Plane.DATA else exact,
        "allow_methods": "GET,HEAD,POST,PUT,PATCH,DELETE",
        "allow_headers": "*",
        "expose_headers": ",".join(_EXPOSED_HEADERS),
        "max_age": str(_PREFLIGHT_SECONDS),
        "forward_not_matching_preflights": False,
    }
    return route | {"typed_per_filter_config": route["typed_per_filter_config"] | {"cors": policy}}


def console_routes() -> list[Config]:
    """The console's pages, and a redirect to them for a browser that opens the bare address."""
    reading = parts.header_matches(":method", "GET|HEAD")
    wants_a_page = {"name": "accept", "string_match": {"prefix": "text/html"}}
    # Relative, since behind a proxy the scheme and port are not ours.
    location = {
        "header": {"key": "location", "value": f"{PREFIX}/"},
        "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
    }
    return [
        parts.route(
            {"path_separated_prefix": PREFIX, "headers": [reading]}, f"{Plane.MANAGEMENT}-web"
        ),
        {
            "match": {"path": "/", "headers": [reading, wants_a_page]},
            "direct_response": {"status": 302},
            "response_headers_to_add": [location],
        },
    ]
