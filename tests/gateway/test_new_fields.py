"""During an upgrade, an older controller gets no request with a field that it would ignore."""

import pytest
from google.protobuf import descriptor_pool

from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_common.rpc.api_levels import API_LEVEL
from sandmesh_gateway.rpc.new_fields import LEVELS
from tests.e2b.wire import Key
from tests.gateway.api import METHODS


@pytest.fixture
def old_controller(controller, monkeypatch):
    monkeypatch.setattr(controller, "is_old", True)
    return controller


def test_each_listed_field_exists_at_a_level_that_the_services_have():
    for name, level in LEVELS.items():
        assert descriptor_pool.Default().FindFieldByName(name)
        assert 0 < level <= API_LEVEL


@pytest.mark.parametrize(
    ("method", "field", "fields"),
    [
        ("SuspendSandbox", "disk_only", {"sandbox_id": "a", "disk_only": True}),
        ("CreateSandbox", "annotations", {"sandbox": {"annotations": {"a": "b"}}}),
        ("CreateSandbox", "inline", {"sandbox": {"secrets": [{}, {"inline": {"value": "v"}}]}}),
        ("ReadBuildLog", "follow", {"build_id": "a", "follow": False}),
    ],
)
def test_a_new_field_is_refused_until_the_controller_knows_it(
    api, token, old_controller, method, field, fields
):
    reply = api.grpc(METHODS[method], token, fields)
    assert (reply.reason, old_controller.calls) == ("UNAVAILABLE", [])
    assert f"too old for `{field}`" in reply.body["message"]

    old_controller.is_old = False
    assert api.grpc(METHODS[method], token, fields).reason == "OK"


def test_an_older_controller_still_gets_what_it_knows(api, token, old_controller):
    known = {"sandbox": {"labels": {"a": "b"}, "lifecycle": {"disk_only_on_run_timeout": False}}}
    assert api.grpc(METHODS["CreateSandbox"], token, known).reason == "OK"


def test_an_older_controller_does_not_keep_the_memory_of_an_e2b_pause(api, tenant, old_controller):
    old_controller.answer("GetSandbox", Sandbox(id="a", state="STATE_RUNNING"))
    key = Key(api, tenant.add_key()[0]["secret"])

    status, answer = key.send("POST", "/sandboxes/a/pause", {"memory": False})

    assert (status, old_controller.received("SuspendSandbox")) == (503, [])
    assert "too old for `disk_only`" in answer["message"]
