"""Both clients and the command line, while a fake gateway says that a template is being built."""

import pytest
from google.protobuf.empty_pb2 import Empty

import sandmesh
from sandmesh.v1.templates_pb2 import BuildLogEvent
from sandmesh_common.errors import Reason, ServiceError
from tests.sdk.blocking import open_client
from tests.sdk.fake_gateway import refuse, stream

BUILD = {"build_id": "bld_1", "template": "docker"}
BUILDING = refuse(ServiceError(Reason.TEMPLATE_BUILDING, "it is being built", metadata=BUILD))
LOG = stream(BuildLogEvent(chunk={"data": b"a step \x1b[2J\n"}), BuildLogEvent(end=Empty()))


def test_a_create_outwaits_its_time_for_retries_with_one_request(gateway, kind):
    gateway.faults["CreateSandbox"] += [BUILDING] * 3
    with open_client(kind, retry_timeout=0) as client:
        box = client.create(image="python", login=("me", "secret"), refresh=True)
    calls = gateway.calls["CreateSandbox"]
    assert (list(gateway.sandboxes), len({call.request_id for call in calls})) == ([box.id], 1)
    assert (calls[0].sandbox.pull.password, calls[0].sandbox.pull.refresh) == ("secret", True)


def test_a_key_that_may_not_read_the_log_is_still_told_what_it_waits_for(gateway, fake_client):
    gateway.faults["CreateSandbox"] += [BUILDING] * 2
    gateway.faults["ReadBuildLog"] += [refuse(ServiceError(Reason.MISSING_SCOPE, "no scope"))]
    lines = []
    fake_client.create("docker", on_log=lines.append)
    assert lines == ["Waiting for the template docker\n"]
    assert [call.wait.seconds > 0 for call in gateway.calls["CreateSandbox"]] == [False, True, True]


def test_a_failed_build_is_the_creates_error_and_names_its_log(gateway, fake_client):
    failure = ServiceError(Reason.PULL_FAILED, "no such image", metadata=BUILD)
    gateway.faults["CreateSandbox"] += [BUILDING, refuse(failure)]
    with pytest.raises(sandmesh.StateError, match="no such image") as caught:
        fake_client.create(image="missing")
    assert caught.value.__notes__ == ["the build's log: sandmesh template logs bld_1"]


def test_the_command_line_shows_the_log_as_text_and_prints_only_the_id(gateway, cli):
    gateway.faults["CreateSandbox"] += [BUILDING]
    gateway.faults["ReadBuildLog"] += [LOG]
    result = cli("create", "docker")
    assert result.out.split() == list(gateway.sandboxes)
    assert "a step" in result.err
    assert "\x1b" not in result.err


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("create --refresh", "need --image"),
        ("run --image a --username me cat", "needs --password-file"),
        ("mcp --image a --template b", "not both"),
        ("template prepare", "name or --image"),
    ],
)
def test_options_that_do_not_go_together_are_refused(gateway, cli, arguments, why):
    assert why in cli(*arguments.split()).err
    assert not gateway.calls
