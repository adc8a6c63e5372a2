"""A burst of calls that arrives while a service's event loop is busy."""

import asyncio

import grpc
import pytest

from sandmesh_common import rpc

# Past the point at which gRPC, by default, refuses every call.
CALLS = 3200


async def echo(request, context):
    return request


METHODS = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}


def serve_socket(path):
    handler = grpc.method_handlers_generic_handler("test.Test", METHODS)
    return rpc.serve_socket(path, lambda server: server.add_generic_rpc_handlers([handler]))


def serve_handlers(path):
    return rpc.serve_handlers(path, {"test.Test": METHODS})


@pytest.mark.parametrize("serve", [serve_socket, serve_handlers])
async def test_no_call_of_a_burst_is_cancelled(tmp_path, serve):
    async with serve(path := tmp_path / "socket"):
        with grpc.insecure_channel(f"unix:{path}") as channel:
            call = channel.unary_unary("/test.Test/Echo")
            await asyncio.to_thread(call, b"connect")
            # Without an await, so that the server takes none of them up meanwhile.
            sent = [call.future(b"x") for _ in range(CALLS)]
            codes = await asyncio.to_thread(lambda: {each.code() for each in sent})
    assert codes == {grpc.StatusCode.OK}
