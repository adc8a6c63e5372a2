"""A sandbox keeps the agent that it booted with, and an older one does not flush its changes."""

import pytest

from sandmesh_guest import records
from sandmesh_guest.v1.file_operations_pb2 import FileReply
from sandmesh_worker.api.files.exchange import Exchange


class FakeStream:
    def __init__(self, *replies):
        self._replies = list(replies)

    async def read(self):
        return records.encode(records.Kind.MESSAGE, self._replies.pop(0).SerializeToString())


@pytest.mark.parametrize(("by_the_agent", "by_the_worker"), [(True, []), (False, ["flush"])])
async def test_the_worker_flushes_a_change_if_the_agent_has_not(by_the_agent, by_the_worker):
    calls = []

    async def flush():
        calls.append("flush")

    written = FileReply(written={}, flushed=by_the_agent)
    exchange = Exchange(FakeStream(FileReply(ready=True), written), flush)
    await exchange.expect("ready")
    assert calls == []
    await exchange.expect("written")
    assert calls == by_the_worker
