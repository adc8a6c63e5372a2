"""An idle action is refused by a worker that knows of a later use."""

import time

import pytest

from sandmesh_common.errors import Reason
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import DeleteSandboxRequest
from sandmesh_worker.vm import machine
from tests.controller.world import refusal
from tests.worker.fake_host import FakeAgentClient, FakeHost


@pytest.mark.parametrize("verb", ["Pause", "Suspend", "Delete"])
async def test_an_idle_action_waits_until_the_last_command_is_old(tmp_path, monkeypatch, verb):
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    host = FakeHost(tmp_path)
    await host.start_worker()
    await host.do("Start")
    condition = {"if_idle_for": {"seconds": 100}}

    def act():
        if verb == "Delete":
            request = DeleteSandboxRequest(sandbox_id=host.id, **condition)
            return host.api.DeleteSandbox(request, None)
        saving = {"snapshot_id": new_id("snp")} if verb == "Suspend" else {}
        return host.do(verb, **condition, **saving)

    await host.start_process()
    assert (await refusal(act())).reason is Reason.IN_USE
    assert host.sandbox.record.state == "running"

    later = time.time() + 101
    monkeypatch.setattr(time, "time", lambda: later)
    await act()
    states = [sandbox.record.state for sandbox in host.registry]
    assert states == {"Pause": ["paused"], "Suspend": ["suspended"], "Delete": []}[verb]
    await host.registry.detach()
