"""Whatever gRPC can do, HTTP can."""

import json

import pytest

from sandmesh_gateway.http.routes import routes_of
from tests.gateway.api import METHODS
from tests.gateway.test_documented import ROOT

DOCS = ROOT / "docs"


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_an_http_route_or_a_documented_equivalent(name):
    method = METHODS[name]
    if routes := routes_of([method]):
        paths = json.loads((DOCS / "openapi.json").read_text())["paths"]
        assert name in {each["operationId"] for path in paths.values() for each in path.values()}
        # JSON over HTTP/1.1 cannot stream requests.
        assert method.carries_bytes or not method.streams_requests, routes
        return
    assert method.streams_requests, f"{name} needs a google.api.http rule"
    rows = [line for line in (DOCS / "api.md").read_text().splitlines() if f"`{name}`" in line]
    assert any("/v1/" in row for row in rows), f"the docs give no HTTP equivalent of {name}"
