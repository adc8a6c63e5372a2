"""Ports of a real guest that may reach nothing."""

import pytest

from sandmesh import SandmeshError
from sandmesh_checks.harness.waiting import wait_until
from tests.ports.visitor import Visitor, refusal

SERVER = """
import socket
listener = socket.create_server(("::1", 8000), family=socket.AF_INET6)
print("listening", flush=True)
for count in range(1, 1000):
    with listener.accept()[0] as connection:
        try:
            if connection.recv(9999):
                connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % count)
        except OSError:
            pass
"""


@pytest.fixture(scope="module")
def served(client):
    with client.create(allow=[]) as box:
        next(iter(box.start(["python3", "-c", SERVER]).output()))
        yield box


@pytest.mark.parametrize("park", ["pause", "suspend"])
def test_parking_cuts_a_connection_and_a_visit_wakes_the_same_server(served, park):
    visitor = Visitor(served.preview(8000).url).enter()
    before = int(visitor.get().body)
    with served.connect(8000) as connection:
        getattr(served, park)()
        with pytest.raises(SandmeshError):
            connection.read()

    assert int(visitor.get().body) == before + 2
    assert served.state == "running"


def test_a_visit_is_activity(served):
    visitor = Visitor(served.preview(8001, public=True).url)
    before = served.refresh().last_active_time

    assert refusal(visitor.get()) == (502, "CONNECTION_REFUSED")

    wait_until(lambda: served.refresh().last_active_time > before, "the worker's report")


@pytest.mark.slow
def test_a_preview_outlasts_a_rollback_and_shows_the_snapshots_server(client, served):
    visitor = Visitor(served.preview(8000).url).enter()
    point = served.snapshot()
    first = visitor.get().body
    served.rollback(point)
    client.snapshots.delete(point.id)
    assert visitor.get().body == first
