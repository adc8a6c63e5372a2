"""The HTTP server behind Envoy, with handlers that fail and stall on demand."""

import asyncio
import contextlib
import gzip

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway import limits
from sandmesh_gateway.http import server
from sandmesh_gateway.http.replies import Reply, json_reply

CLOSING = b" HTTP/1.1\r\nhost: a\r\nconnection: close\r\n"
GET = b"GET /" + CLOSING + b"\r\n"


@contextlib.asynccontextmanager
async def sending(socket, request):
    reader, writer = await asyncio.open_unix_connection(socket)
    with contextlib.closing(writer):
        writer.write(request)
        yield reader


@pytest.fixture
def socket(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def ask(socket):
    async def send(handler, request=GET):
        async with server.serve(socket, handler), sending(socket, request) as reader:
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            return int(head.split()[1]), body

    return send


@pytest.mark.parametrize(
    ("length", "fails", "received"),
    [
        ("4", False, b"abcd"),
        ("4", True, b"ab"),
        ("3", False, b"ab"),
        ("5", False, b"abcd"),
        (None, False, b"2\r\nab\r\n2\r\ncd\r\n0\r\n\r\n"),
        (None, True, b"2\r\nab\r\n2\r\ncd\r\n"),
    ],
)
async def test_a_response_is_whole_only_if_it_succeeds_at_its_length(ask, length, fails, received):
    async def handler(exchange):
        await exchange.begin(200, [("content-length", length)] if length else [])
        await exchange.write(b"ab")
        await exchange.write(b"cd")
        if fails:
            raise ServiceError(Reason.UNAVAILABLE, "the guest went away")

    assert await ask(handler) == (200, received)


async def test_a_compressed_body_arrives_as_it_was_sent(ask):
    async def handler(exchange):
        return Reply(200, await exchange.body())

    packed = gzip.compress(bytes(1 << 20))
    headers = b"content-encoding: gzip\r\ncontent-length: %d\r\n\r\n" % len(packed)
    assert await ask(handler, b"PUT /" + CLOSING + headers + packed) == (200, packed)


async def test_the_longest_url_and_header_that_envoy_allows_pass(ask):
    async def handler(exchange):
        return json_reply(200, [len(exchange.query), len(exchange.headers["long"])])

    long = b"a" * (limits.MAX_HEADER_KIB << 10)
    request = b"GET /?" + long + CLOSING + b"long: " + long + b"\r\n\r\n"
    assert await ask(handler, request) == (200, b"[%d, %d]" % (len(long), len(long)))


async def test_a_header_that_is_not_utf8_can_be_named_in_an_error(ask):
    async def handler(exchange):
        raise ServiceError(Reason.NOT_FOUND, f"{exchange.path} {exchange.headers['name']}")

    status, body = await ask(handler, b"GET /%41" + CLOSING + b"name: \xff\r\n\r\n")
    assert (status, b"/%41 \\u00ff" in body) == (404, True)


async def test_a_request_that_cannot_be_parsed_gets_the_error_shape_and_is_not_logged(ask, caplog):
    status, body = await ask(None, b"STRANGE /?ticket=secret" + CLOSING + b"\r\n")

    assert (status, b"MALFORMED_REQUEST" in body) == (400, True)
    assert "secret" not in caplog.text


@pytest.mark.parametrize("stalled", [False, True])
@pytest.mark.parametrize("leaving", ["client", "server"])
async def test_a_handler_ends_with_its_client_or_its_server(socket, leaving, stalled):
    ended = asyncio.Event()

    async def handler(exchange):
        try:
            await exchange.begin(200, [])
            while stalled:
                await exchange.write(bytes(1 << 20))
            await asyncio.Future()
        finally:
            ended.set()

    async with contextlib.AsyncExitStack() as serving, contextlib.AsyncExitStack() as client:
        await serving.enter_async_context(server.serve(socket, handler))
        reader = await client.enter_async_context(sending(socket, GET))
        await reader.readline()
        if leaving == "client":
            await client.aclose()
            await ended.wait()
        else:
            await serving.aclose()
            assert ended.is_set()
