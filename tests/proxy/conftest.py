from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from sandmesh_common.internal.v1.egress_pb2 import GetTrustRootRequest
from tests.egress.namespaces import Namespace
from tests.egress.node import Node
from tests.internet.fixtures import internet, sealed_internet
from tests.proxy.visitor import Visitor

__all__ = ["internet", "sealed_internet"]


@pytest.fixture(scope="session")
def proxy_node(sealed_internet, tmp_path_factory):
    """The real egress service and its Envoy, between real slots and the test internet."""
    settings = {
        name.removeprefix("SANDMESH_"): value for name, value in sealed_internet.environment.items()
    }
    with (
        closing(Namespace(Path("/proc/self/ns/net"))) as here,
        closing(Node(here, tmp_path_factory.mktemp("proxy"), **settings)) as node,
    ):
        node.open_slots()
        node.start()
        yield node


@pytest.fixture(scope="session")
def trust_root(proxy_node, tmp_path_factory):
    root = tmp_path_factory.mktemp("trust") / "root.pem"
    root.write_bytes(proxy_node.egress.GetTrustRoot(GetTrustRootRequest()).certificate_pem)
    return root


@pytest.fixture
def visit(proxy_node, internet, trust_root):
    """Makes a sandbox with these rules, whose guest is only a network namespace."""
    with ExitStack() as undo:

        def make(*allow, **options):
            visitor = Visitor(proxy_node, proxy_node.sandbox(*allow, **options), trust_root)
            return undo.enter_context(closing(visitor))

        yield make


@pytest.fixture(scope="session")
def online_stack(sealed_internet):
    with start_stack(env=sealed_internet.environment) as stack:
        yield stack


@pytest.fixture(scope="session")
def online_client(online_stack):
    with Client(url=online_stack.url, api_key=online_stack.api_key) as client:
        yield client


@pytest.fixture(scope="module")
def shared_box(online_client):
    with online_client.create(allow=[]) as box:
        yield box


@pytest.fixture
def box(shared_box, internet):
    """A real guest, which other tests have used, with no rule and no secret."""
    shared_box.set_policy(allow=[])
    shared_box.set_secrets([])
    internet.reset()
    return shared_box
