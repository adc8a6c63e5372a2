"""Byte streams between the worker and the agent, through `dial`."""

import asyncio
import random
import socket
from contextlib import ExitStack

import pytest
import pytest_asyncio

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import GuestFault, limits
from tests.files.local_agent import OWN_ADDRESS, local_agent
from tests.guest.conftest import agent  # noqa: F401
from tests.guest.fake_agent import frame

WINDOW = limits.STREAMS["dial"].window_bytes
shared_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    async with local_agent(folder, folder) as local:
        yield local.guest


async def connect(guest, address="127.0.0.1"):
    """A stream, and the reader and writer of the server that it reached."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        stream = await guest.dial(listener.getsockname()[1])
        return stream, *await asyncio.open_connection(sock=listener.accept()[0])


async def read_all(stream) -> bytes:
    data = bytearray()
    while piece := await stream.read():
        data += piece
    return bytes(data)


async def reason_of(call) -> Reason:
    with pytest.raises(ServiceError) as caught:
        await call
    return caught.value.reason


@shared_loop
@pytest.mark.parametrize("address", ["127.0.0.1", "::1", OWN_ADDRESS])
async def test_bytes_go_both_ways_and_each_way_ends_by_itself(guest, address):
    data = random.Random(1).randbytes(5 * WINDOW) + framing.MARKER
    stream, reader, writer = await connect(guest, address)
    with stream:
        received = asyncio.create_task(reader.read())
        await stream.write(data)
        stream.write_eof()
        assert await received == data
        writer.write(data[::-1])
        writer.close()
        assert await read_all(stream) == data[::-1]


@shared_loop
async def test_a_closed_port_is_refused(guest):
    assert await reason_of(guest.dial(1)) is Reason.CONNECTION_REFUSED
    assert await reason_of(guest.dial(65536)) is Reason.INVALID_FIELD


@shared_loop
async def test_a_stalled_stream_holds_up_its_writers_and_no_other_stream(guest):
    stalled, _, stalled_server = await connect(guest)
    other, _, other_server = await connect(guest)
    with stalled, other:
        stalled_server.write(bytes(32 << 20))
        writing = asyncio.create_task(stalled.write(bytes(32 << 20)))
        await asyncio.wait([writing], timeout=0.5)
        other_server.write(b"hello")
        assert await other.read() == b"hello"
        assert not writing.done()
        assert len(await stalled.read(1 << 30)) <= WINDOW
    assert await reason_of(writing) is Reason.UNAVAILABLE
    stalled_server.transport.abort()
    other_server.close()


@shared_loop
async def test_a_pause_breaks_a_stream_at_both_ends_and_a_new_one_works(guest):
    stream, reader, writer = await connect(guest)
    reading = asyncio.create_task(stream.read())
    guest.paused()
    assert await reason_of(reading) is Reason.UNAVAILABLE
    assert await reason_of(guest.dial(1)) is Reason.WRONG_STATE
    guest.resumed()
    with pytest.raises(ConnectionResetError):
        await reader.read()
    writer.close()
    assert await reason_of(guest.dial(1)) is Reason.CONNECTION_REFUSED


@shared_loop
async def test_the_number_of_streams_is_bounded_and_closing_frees_one(guest):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, ExitStack() as streams:
        port = listener.getsockname()[1]
        for _ in range(limits.STREAMS["dial"].most):
            last = streams.enter_context(await guest.dial(port))
        assert await reason_of(guest.dial(port)) is Reason.RATE_LIMITED
        last.close()
        streams.enter_context(await guest.dial(port))


HOSTILE = {
    "past the window": [{"data": bytes(WINDOW)}, {"data": b"x"}],
    "unearned credit": [{"credit": 1}],
    "data after the end": [{"end": True}, {"data": b"x"}],
    "opened twice": [{"opened": True}],
    "an open of its own": [{"open": wire.Open()}],
    "nothing": [{}],
}


@pytest.mark.parametrize("name", HOSTILE)
async def test_an_agent_that_breaks_the_rules_of_a_stream_is_at_fault(agent, name):  # noqa: F811
    await agent.greet()
    dialling = asyncio.create_task(agent.guest.dial(80))
    stream_id = (await agent.receive()).stream.id
    await agent.send(frame(stream=wire.StreamFrame(id=stream_id, opened=True)))
    stream = await dialling
    for body in HOSTILE[name]:
        await agent.send(frame(stream=wire.StreamFrame(id=stream_id, **body)))
    with pytest.raises(GuestFault):
        await agent.task
    assert await reason_of(stream.write(b"x")) is Reason.UNAVAILABLE
