"""Certificates and replicas change under calls."""

import asyncio
import contextlib
import gc
import itertools
import shutil
import subprocess

import grpc
import pytest
from structlog.testing import capture_logs

from sandmesh_common import pki, rpc
from sandmesh_common.pki import Root, Step
from sandmesh_common.rpc import Service, channels, servers
from sandmesh_common.tls_folder import TlsFolder
from tests.transport.fleet import new_host
from tests.transport.wires import ask, eventually, offer, refusal

_versions = itertools.count()


def mount(source, folder):
    """As the kubelet does: the files are links through `..data`, which one rename swaps."""
    version = shutil.copytree(source, folder / f"..{next(_versions)}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").rename(folder / "..data")
    for file in version.iterdir():
        with contextlib.suppress(FileExistsError):
            (folder / file.name).symlink_to(f"..data/{file.name}")
    return folder


def marked(mark: bytes):
    return {Service.GATEWAY: offer("Test", mark)}


async def test_the_root_is_replaced_without_a_failed_call_or_a_cut_stream(wires):
    folders = {name: mount(wires.pki / name, wires.folder / name) for name in ("tokens", "gateway")}
    old = shutil.copytree(wires.pki / "gateway", wires.folder / "old")
    address = await wires.serve(Service.TOKENS, marked(b"ok"), folders["tokens"])
    channel = wires.dial(Service.GATEWAY, Service.TOKENS, address, folders["gateway"])
    stream = channel.stream_stream("/Test/Echo")()
    for step in Step:
        pki.rotate(wires.pki, Root.SERVICES, step)
        for name, folder in folders.items():
            under_way = [asyncio.ensure_future(ask(channel, request=b"0.05")) for _ in range(5)]
            await stream.write(b"before")
            mount(wires.pki / name, folder)
            newcomer = wires.dial(Service.GATEWAY, Service.TOKENS, address, folders["gateway"])
            assert await asyncio.gather(ask(channel), ask(newcomer), *under_way) == [b"ok"] * 7
            assert await stream.read() == b"before"
    # It trusts the new root, so only its own certificate can be why it is refused.
    with (old / "ca.crt").open("ab") as bundle:
        bundle.write((wires.pki / "gateway/ca.crt").read_bytes())
    retired = wires.dial(Service.GATEWAY, Service.TOKENS, address, old)
    assert await refusal(ask(retired)) == "UNAVAILABLE"
    await stream.done_writing()


async def test_connections_age_without_a_failed_call_and_take_a_retired_root_with_them(
    wires, monkeypatch
):
    options = dict(servers._PORT_OPTIONS) | {"grpc.max_connection_age_ms": 100}
    monkeypatch.setattr(servers, "_PORT_OPTIONS", list(options.items()))
    pki.rotate(wires.pki, Root.SERVICES, Step.TRUST)
    stale = shutil.copytree(wires.pki / "gateway", wires.folder / "stale")
    pki.rotate(wires.pki, Root.SERVICES, Step.SWITCH)
    address = await wires.serve(Service.TOKENS, marked(b"ok"))
    channel = wires.dial(Service.GATEWAY, Service.TOKENS, address, stale)
    lasting = channel.unary_unary("/Test/Who")(b"0.6")
    while not lasting.done():
        assert await ask(channel) == b"ok"
    assert await lasting == b"ok"
    pki.rotate(wires.pki, Root.SERVICES, Step.RETIRE)
    await eventually(lambda: refusal(ask(channel)))


async def test_a_connection_of_an_old_certificate_closes_with_its_last_call(wires):
    async def has_connections(count: int) -> bool:
        assert await ask(channel) == b"ok"
        command = ["ss", "-Htn", "state", "established", "dst", address]
        return len(subprocess.check_output(command).splitlines()) == count

    address = await wires.serve(Service.TOKENS, marked(b"ok"))
    channel = wires.dial(Service.GATEWAY, Service.TOKENS, address)
    stream = channel.stream_stream("/Test/Echo")()
    await stream.write(b"open")
    pki.renew(wires.pki)
    await eventually(lambda: has_connections(2))
    stream.cancel()
    del stream
    gc.collect()
    await eventually(lambda: has_connections(1))


@pytest.mark.parametrize("name", ["tls.crt", "tls.key", "ca.crt"])
async def test_a_damaged_file_is_logged_once_and_the_old_identity_stays(wires, name):
    pki.rotate(wires.pki, Root.SERVICES, Step.TRUST)
    address = await wires.serve(Service.TOKENS, marked(b"ok"))
    folder = TlsFolder(wires.pki / "tokens", "SANDMESH_TLS_FOLDER")
    before, path = folder.current, wires.pki / "tokens" / name
    path.write_bytes(path.read_bytes()[:-60])
    with capture_logs() as logged:
        assert folder.current is folder.current is before
    [entry] = logged
    assert (entry["log_level"], entry["cause"].partition(":")[0]) == ("error", name)
    assert await ask(wires.dial(Service.GATEWAY, Service.TOKENS, address)) == b"ok"
    pki.renew(wires.pki)
    assert folder.current.chain != before.chain


async def reaches(channel, *marks):
    async def all_and_only_those():
        if channel.get_state() is not grpc.ChannelConnectivity.READY:
            return False
        return {await ask(channel) for _ in range(4 * len(marks))} == set(marks)

    await eventually(all_and_only_those)


async def test_calls_are_spread_over_every_address_of_every_name(wires):
    await wires.serve(Service.TOKENS, marked(b"v4"), rpc_listen="127.0.0.1:7172")
    await wires.serve(Service.TOKENS, marked(b"v6"), rpc_listen="[::1]:7172")
    other = await wires.serve(Service.TOKENS, marked(b"other"))
    channel = wires.dial(Service.GATEWAY, Service.TOKENS, f"localhost:7172,{new_host()},{other}")
    await reaches(channel, b"v4", b"v6", b"other")
    # New credentials mean new connections, and no call may wait on the one that leads nowhere.
    pki.renew(wires.pki)
    assert len(await asyncio.gather(*(ask(channel) for _ in range(6)))) == 6


async def test_a_stopping_replica_finishes_its_calls_and_gets_no_more(wires):
    settings = wires.settings("tokens", drain_seconds=30)
    addresses = f"{settings.rpc_listen},{await wires.serve(Service.TOKENS, marked(b'stays'))}"
    channel = wires.dial(Service.GATEWAY, Service.TOKENS, addresses)
    async with rpc.serve_callers(settings, Service.TOKENS, marked(b"goes")):
        await reaches(channel, b"goes", b"stays")
        slow = [channel.unary_unary("/Test/Who")(b"0.3") for _ in range(2)]
        await asyncio.gather(ask(channel), ask(channel))
    assert sorted(await asyncio.gather(*slow)) == [b"goes", b"stays"]
    assert {await ask(channel) for _ in range(4)} == {b"stays"}
    async with rpc.serve_callers(settings, Service.TOKENS, marked(b"back")):
        await reaches(channel, b"back", b"stays")


async def test_a_replica_that_goes_silent_is_left(wires, monkeypatch):
    # The real pings, at a tenth of their intervals.
    timers = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
    quick = [(key, ms // 10 if key in timers else ms) for key, ms in channels._FLEET_OPTIONS]
    monkeypatch.setattr(channels, "_FLEET_OPTIONS", quick)
    behind = (await wires.serve(Service.TOKENS, marked(b"silent"))).split(":")
    silent, host = False, new_host()

    async def carry(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if not silent:
                    writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*behind)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(relay, host, 7072):
        addresses = f"{host},{await wires.serve(Service.TOKENS, marked(b'stays'))}"
        async with wires.dial(Service.GATEWAY, Service.TOKENS, addresses) as channel:
            await reaches(channel, b"silent", b"stays")
            silent = True
            # Without a deadline, as the gateway's calls are.
            stranded = [refusal(channel.unary_unary("/Test/Who")(b"")) for _ in range(2)]
            async with asyncio.timeout(30):
                assert sorted(await asyncio.gather(*stranded)) == ["", "UNAVAILABLE"]

            # gRPC may fail that call before it changes its channel's state, so one more can follow.
            async def is_left():
                with contextlib.suppress(grpc.aio.AioRpcError):
                    return {await ask(channel) for _ in range(4)} == {b"stays"}

            await eventually(is_left)
