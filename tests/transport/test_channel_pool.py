"""Channels to workers close once they are unused, and never under a call."""

import grpc
import pytest

from sandmesh_common import rpc
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import pool
from sandmesh_gateway.rpc.backends import Backends
from tests.controller.world import World, until


@pytest.fixture
def dialed(monkeypatch):
    """Every real channel that has been opened to a worker."""
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.02)
    channels, dial = [], rpc.Dialer.worker

    def record(dialer, address):
        channels.append(dial(dialer, address))
        return channels[-1]

    monkeypatch.setattr(rpc.Dialer, "worker", record)
    return channels


def are_closed(channels):
    return {each.get_state() for each in channels} == {grpc.ChannelConnectivity.SHUTDOWN}


@pytest.fixture
async def world(tmp_path, dialed):
    async with World(tmp_path) as running:
        yield running


async def test_the_controller_closes_an_unused_channel_but_waits_for_a_slow_order(world, dialed):
    world.worker.hold("StartSandbox")
    slow = await world.api.CreateSandbox()
    await until(lambda: world.worker.running)
    busy = dialed[-1]
    await world.add_worker()

    await world.api.create()
    await until(lambda: are_closed([each for each in dialed if each is not busy]))

    world.worker.let_go("StartSandbox")
    box = await world.api.result(slow)
    assert world.worker.calls["StartSandbox"] == 1
    await until(lambda: are_closed(dialed))
    await world.api.do("pause", box.id)


async def test_the_gateway_keeps_a_channel_for_as_long_as_its_stream(world, dialed, tmp_path):
    async def echo(requests, context):
        async for request in requests:
            yield request
        yield b"last"

    def register(server):
        methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])

    async def open_stream(channel):
        return channel.stream_stream("/test/Echo")()

    async def call(name):
        route = {"worker_address": f"unix:{tmp_path / name}", "route_time": world.clock()}
        return await backends.call_worker(Attachment(sandbox_id=name, **route), open_stream)

    async def outlast_another_channel():
        (await call("b")).cancel()
        await until(lambda: are_closed(dialed[-1:]))

    backends = Backends(world.settings)
    async with (
        rpc.serve_socket(tmp_path / "a", register, observed=False),
        rpc.serve_socket(tmp_path / "b", register, observed=False),
    ):
        try:
            stream = await call("a")
            await outlast_another_channel()
            await stream.write(b"first")
            await stream.done_writing()
            # Now the worker has finished, and its answers are still unread.
            await outlast_another_channel()
            assert [await stream.read() for _ in range(3)] == [b"first", b"last", grpc.aio.EOF]
            await until(lambda: are_closed(dialed))
        finally:
            await backends.close()


async def test_a_channel_that_was_kept_past_its_closing_opens_again(world, dialed):
    channels = rpc.ChannelPool(rpc.Dialer(world.settings, rpc.Service.CONTROLLER).worker)
    kept = channels.get(world.worker.address)
    method = kept.unary_unary("/test/Absent")
    await until(lambda: are_closed(dialed))

    assert await method(b"").code() is grpc.StatusCode.UNIMPLEMENTED

    await channels.close()
    assert are_closed(dialed)
    with pytest.raises(grpc.aio.UsageError):
        method(b"")
