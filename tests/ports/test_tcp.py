"""Raw TCP and previews, from both kinds of client and from the command line."""

import asyncio
import contextlib
import json
import os
import queue
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import AsyncClient, InvalidArgumentError, SandmeshError, StateError
from sandmesh.v1.ports_pb2 import ConnectPortRequest
from sandmesh.v1.ports_pb2_grpc import PortSessionServiceStub
from sandmesh_checks.harness.stack import free_ports
from sandmesh_checks.harness.waiting import wait_until
from tests.ports.servers import LARGE, tcp_server
from tests.ports.visitor import TIMEOUT_SECONDS, Visitor
from tests.sdk.command_line import InProcess, spawn


def read_all(read):
    return b"".join(iter(lambda: read(1 << 16), b""))


def reverse(connection):
    """Answers only after the client's half-close."""
    connection.sendall(read_all(connection.recv)[::-1])


def ask(port, question):
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
        connection.sendall(question)
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection.recv)


@contextlib.contextmanager
def recorder(*, half_close=False):
    """Greets each client, then records all that it sent, or that it was cut off."""
    received = queue.Queue()

    def handle(connection):
        try:
            connection.sendall(b"hello")
            if half_close:
                connection.shutdown(socket.SHUT_WR)
            received.put(read_all(connection.recv))
        except OSError:
            received.put("reset")

    with tcp_server(handle) as server:
        yield server.port, lambda: received.get(timeout=TIMEOUT_SECONDS)


@pytest.fixture
def on_rig(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    monkeypatch.setenv("SANDMESH_URL", rig.settings.management_url)
    monkeypatch.setenv("SANDMESH_API_KEY", rig.first.api_key)


def test_a_connection_wakes_its_sandbox_and_half_closes(box):
    box.suspend()
    with tcp_server(reverse) as server, box.connect(server.port) as connection:
        connection.write(LARGE)
        connection.write_eof()
        assert connection.read(1) + read_all(connection.read) == LARGE[::-1]
        with pytest.raises(SandmeshError, match="closed"):
            connection.write(b"more")


def test_a_server_that_has_half_closed_still_gets_all_that_was_written(box):
    with recorder(half_close=True) as (port, received):
        with box.connect(port) as connection:
            assert read_all(connection.read) == b"hello"
            connection.write(LARGE[:300_000])
        assert received() == LARGE[:300_000]

        with box.forward(port) as local, socket.create_connection(("127.0.0.1", local)) as plain:
            assert read_all(plain.recv) == b"hello"
            plain.sendall(b"late")
            plain.shutdown(socket.SHUT_WR)
            assert received() == b"late"


def test_a_cut_client_is_a_reset_to_the_server(box):
    with recorder() as (port, received):
        connection = box.connect(port)
        connection.write(b"half")
        connection.abort()
        assert received() == "reset"

        with box.forward(port) as local:
            with socket.create_connection(("127.0.0.1", local)) as plain:
                assert plain.recv(5) == b"hello"
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            assert received() == "reset"
            left_open = socket.create_connection(("127.0.0.1", local), TIMEOUT_SECONDS)
            assert left_open.recv(5) == b"hello"
        with left_open, pytest.raises(ConnectionResetError):
            left_open.recv(1)
        assert received() == "reset"


def test_the_end_of_a_forward_cuts_a_client_that_awaits_its_answer(box):
    finished = threading.Event()

    def keep_waiting(connection):
        connection.sendall(read_all(connection.recv))
        finished.wait(TIMEOUT_SECONDS)

    with tcp_server(keep_waiting) as server, socket.socket() as plain:
        with box.forward(server.port) as local:
            plain.connect(("127.0.0.1", local))
            plain.sendall(b"x")
            plain.shutdown(socket.SHUT_WR)
            assert plain.recv(1) == b"x"
        with pytest.raises(ConnectionResetError):
            plain.recv(1)
        finished.set()


def test_revoking_a_session_ends_its_connection(rig, box):
    with recorder() as (port, received):
        session = rig.api.post(f"/v1/sandboxes/{box.id}/sessions", rig.token, {"port": port})
        requests = queue.Queue()
        requests.put(ConnectPortRequest(session_id=session["id"]))
        events = PortSessionServiceStub(rig.api.channels["data"]).ConnectPort(
            iter(requests.get, None), metadata=[("authorization", f"Bearer {session['token']}")]
        )
        assert next(events).HasField("connected")
        assert next(events).data == b"hello"

        rig.api.http("DELETE", f"/v1/sessions/{session['id']}", rig.token)

        assert "revoked" in next(events).error.message
        assert received() == "reset"
        requests.put(None)


def test_a_closed_or_impossible_port_is_refused_by_name(box):
    [closed] = free_ports(1)
    with pytest.raises(StateError, match=f"nothing listens on port {closed}") as caught:
        box.connect(closed)
    assert caught.value.reason == "CONNECTION_REFUSED"
    for port in (0, 1 << 40, "80"):
        with pytest.raises(InvalidArgumentError, match="port must be"):
            box.connect(port)


async def test_the_asyncio_client_connects_forwards_and_previews(on_rig, box, site):
    [closed], errors = free_ports(1), []
    async with AsyncClient() as client:
        same = await client.get(box.id)
        with tcp_server(reverse) as server:
            async with same.connect(server.port) as connection:
                await connection.write(b"abc")
                await connection.write_eof()
                assert [await connection.read(), await connection.read()] == [b"cba", b""]
            async with same.forward(server.port) as local:
                assert await asyncio.to_thread(ask, local, LARGE) == LARGE[::-1]
        with recorder() as (port, received):
            async with same.forward(port) as local:
                reader, writer = await asyncio.open_connection("127.0.0.1", local)
                assert await reader.readexactly(5) == b"hello"
            with contextlib.closing(writer), pytest.raises(ConnectionResetError):
                await reader.read()
            assert await asyncio.to_thread(received) == "reset"
        async with same.forward(closed, on_error=errors.append) as local:
            with pytest.raises(OSError, match=r"reset|not connected"):
                await asyncio.to_thread(ask, local, b"")
        assert [error.reason for error in errors] == ["CONNECTION_REFUSED"]

        preview = await same.preview(site.port)
        assert "ticket" not in repr(preview)
        assert Visitor(preview.url).enter().seen()
        await same.revoke_preview(preview)
        assert await same.previews() == []


def test_port_forward_serves_many_connections_until_it_is_interrupted(on_rig, box):
    [closed] = free_ports(1)
    with (
        tcp_server(reverse) as server,
        spawn("port-forward", box.id, f":{server.port}", f"0:{closed}", "--json") as process,
    ):
        good, bad = (json.loads(process.stdout.readline())["local_port"] for _ in range(2))
        with pytest.raises(OSError, match=r"reset|not connected"):
            ask(bad, b"")
        assert f"nothing listens on port {closed}".encode() in process.stderr.readline()
        questions = [os.urandom(100_000) for _ in range(8)]
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(ask, [good] * 8, questions))
        assert answers == [question[::-1] for question in questions]

        process.send_signal(signal.SIGTERM)

        assert wait_until(process.poll) == 128 + signal.SIGTERM
        assert process.stderr.read() == b""


def test_the_preview_command_makes_lists_and_revokes(on_rig, box, site, capfd):
    cli = InProcess(capfd)
    private = Visitor(cli.ok("preview", box.id, str(site.port))).enter()
    public = cli.json("preview", box.id, str(site.port), "--public", "--path", "/a", "--ttl", "1h")
    assert public["url"] == f"{public['origin']}/a"
    assert [row.split()[2] for row in cli.ok("preview", box.id).splitlines()[1:]] == ["no", "yes"]

    assert cli.ok("preview", box.id, "--revoke", public["session_id"]) == public["session_id"]
    assert (Visitor(public["url"]).get().status, private.get().status) == (404, 200)
    cli.ok("preview", box.id, "--revoke", "all")
    assert private.get().status == 404


def test_mistakes_get_one_line(on_rig, box, site, capfd):
    for argv, status, words in [
        (("port-forward", box.id, "80:"), 2, "is not PORT"),
        (("port-forward", box.id, "70000"), 2, "is not PORT"),
        (("port-forward", box.id, f"{site.port}:80"), 1, "already in use"),
        (("port-forward", "missing", ":80"), 1, "missing"),
        (("preview", box.id, "--public"), 2, "give the PORT"),
        (("preview", box.id, "--revoke", "x"), 1, "has no preview"),
        (("preview", box.id, "0"), 1, "port must be"),
    ]:
        ran = InProcess(capfd)(*argv)
        assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1), argv
        assert words in ran.err
