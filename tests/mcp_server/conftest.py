import contextlib
import sys
import uuid

import mcp
import pytest

from tests.mcp_server.model import COMMAND, Model


@pytest.fixture
def labels(client):
    labels = {"test": uuid.uuid4().hex}
    yield labels
    client.purge(labels=labels)
    for snapshot in client.snapshots.list(labels=labels):
        client.snapshots.delete(snapshot.id)


@pytest.fixture
def serve(stack, labels):
    @contextlib.asynccontextmanager
    async def connected(*options, mode="auto", env=None):
        arguments = [*COMMAND[1:], f"--label=test={labels['test']}", *options]
        server = mcp.StdioServerParameters(
            command=COMMAND[0], args=arguments, env=stack.env | (env or {})
        )
        async with mcp.Client(mcp.stdio_client(server, sys.__stderr__), mode=mode) as session:
            yield Model(session)

    return connected
