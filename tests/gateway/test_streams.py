"""Streams, the choice of worker, and how revocation ends what is open."""

import base64
import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh.v1.events_pb2 import WatchEventsResponse
from sandmesh.v1.files_pb2 import ReadEvent
from sandmesh.v1.processes_pb2 import OutputEvent
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.controller_pb2 import RouteSandboxRequest
from sandmesh_common.rpc import Service
from tests.gateway.api import METHODS, PASSWORD, failure, kill, open_output
from tests.gateway.deployment import claims_of
from tests.gateway.fake_service import FakeService, chunk, route_to, stay_open

READ = METHODS["ReadOutput"]
NO_ROOM = ServiceError(Reason.DISK_FULL, "no room")


@pytest.fixture
def session(deployment, token):
    return deployment.attach(token)


@pytest.fixture
def second_worker(tmp_path):
    with contextlib.closing(FakeService(f"unix:{tmp_path}/worker.sock")) as fake:
        yield fake


def routings(controller):
    calls = controller.received("RouteSandbox")
    return [RouteSandboxRequest.FromString(call.request) for call in calls]


def logged_reason(deployment, relayed):
    """Waits for the gateway's log line of a call that it relayed, and returns its reason."""

    def lines():
        request_id = relayed.metadata["x-request-id"]
        log = deployment.log(Service.GATEWAY)
        # The last piece may be half written.
        return [json.loads(line) for line in log.split("\n")[:-1] if request_id in line]

    return wait_until(lambda: [line["reason"] for line in lines() if line["event"] == "call"])[0]


def test_a_stream_is_one_json_object_on_each_line(api, worker, session):
    outcome = OutputEvent(outcome={"kind": "KIND_EXITED", "exit_code": 0})
    worker.answer("ReadOutput", chunk(b"a\n\xff"), OutputEvent(heartbeat={}), outcome)

    with open_output(api, session) as stream:
        first, heartbeat, last = map(json.loads, stream)

    data = base64.b64encode(b"a\n\xff").decode()
    assert first == {"chunk": {"stream": "STREAM_STDOUT", "offset": "0", "data": data}}
    assert heartbeat == {"heartbeat": {}}
    assert last["outcome"]["exitCode"] == 0


def test_a_services_own_error_event_is_the_last(api, worker, session):
    cause = OutputEvent(error=NO_ROOM.to_status())
    worker.answer("ReadOutput", cause, ServiceError(Reason.UNAVAILABLE, "the call has ended"))

    with open_output(api, session) as stream:
        assert [json.loads(line)["error"]["message"] for line in stream] == ["no room"]


def test_a_failure_after_the_outcome_changes_nothing(deployment, api, worker, session):
    outcome = OutputEvent(outcome={"kind": "KIND_EXITED"})
    worker.answer("ReadOutput", outcome, ServiceError(Reason.UNAVAILABLE, "stopping"))

    events = api.start(READ, session[1], {"session_id": session[0]})

    assert [OutputEvent.FromString(event) for event in events] == [outcome]
    assert logged_reason(deployment, worker.calls[0]) == "OK"


def test_a_failure_before_the_first_event_is_the_status(api, worker, session):
    worker.answer("ReadOutput", ServiceError(Reason.OUT_OF_RANGE, "past the end"))

    reply = api.get(f"/v1/sessions/{session[0]}/output?offset=9", session[1], plane="data")

    assert (reply.status, reply.reason) == (400, "OUT_OF_RANGE")


def test_a_failure_after_the_first_event_is_the_last_event(api, worker, session):
    worker.answer("ReadOutput", chunk(b"a"), ServiceError(Reason.WRONG_STATE, "suspended"))

    with open_output(api, session) as stream:
        first, last = map(json.loads, stream)
    over_grpc = list(api.start(READ, session[1], {"session_id": session[0]}))

    assert "chunk" in first
    assert failure(last["error"]).reason == "WRONG_STATE"
    assert OutputEvent.FromString(over_grpc[1]).error.message == "suspended"
    assert len(worker.calls) == 2, "a stream that has begun must not be replayed"


def test_an_error_event_keeps_the_place_to_continue_from(api, controller, token):
    heartbeat = WatchEventsResponse(heartbeat={}, sequence=41)
    controller.answer("WatchEvents", heartbeat, ServiceError(Reason.UNAVAILABLE, "stopping"))

    with api.open("GET", "/v1/events:watch", token) as stream:
        _, last = map(json.loads, stream)

    assert last.keys() == {"error", "sequence"}
    assert last["sequence"] == "41"


def test_a_worker_that_dies_ends_the_stream_with_a_retryable_error(
    api, controller, second_worker, session
):
    controller.answer("RouteSandbox", route_to(second_worker))
    second_worker.scripts["ReadOutput"] = stay_open

    with open_output(api, session) as stream:
        stream.readline()
        second_worker.close()
        [last] = map(json.loads, stream)

    assert failure(last["error"]).reason == "UNAVAILABLE"
    assert failure(last["error"]).detail("RetryInfo")


@pytest.mark.parametrize(
    ("name", "fields", "event", "reason"),
    [
        ("ReadOutput", {}, OutputEvent(outcome={"exit_code": 1}), "OK"),
        ("ReadFile", {}, ReadEvent(end={}), "OK"),
        ("ReadOutput", {}, chunk(b"a"), "CANCELLED"),
        ("RunProcess", {"detach": True}, OutputEvent(started={}), "OK"),
        ("RunProcess", {}, OutputEvent(started={}), "CANCELLED"),
        ("ReadOutput", {}, OutputEvent(error=NO_ROOM.to_status()), "DISK_FULL"),
    ],
)
def test_a_stream_that_its_client_leaves_is_logged_by_its_last_event(
    deployment, api, worker, token, name, fields, event, reason
):
    def stay_open_after_it(call):
        yield event
        call.ended.wait()

    worker.scripts[name] = stay_open_after_it
    method = METHODS[name]
    session_id, session_token = deployment.attach(token, kind="SESSION_KIND_SANDBOX", process_id="")

    stream = api.start(method, session_token, {"session_id": session_id} | fields)
    next(stream)
    stream.cancel()

    assert logged_reason(deployment, worker.calls[0]) == reason


def test_a_stream_that_fails_midway_is_logged_as_that_failure(deployment, api, worker, session):
    worker.answer("ReadOutput", chunk(b"a"), NO_ROOM)

    assert len(list(api.start(READ, session[1], {"session_id": session[0]}))) == 2

    assert logged_reason(deployment, worker.calls[0]) == "DISK_FULL"


def test_a_client_that_leaves_frees_the_worker(api, worker, session):
    worker.scripts["ReadOutput"] = stay_open

    with open_output(api, session) as stream:
        stream.readline()
        assert not worker.calls[0].ended.is_set()

    wait_until(worker.calls[0].ended.is_set)


def test_a_stalled_reader_holds_back_only_its_own_stream(deployment, api, worker, session, token):
    size, sent = 64 << 10, [0]

    def endless(call):
        for sent[0] in itertools.count(0, size):
            yield chunk(bytes(size), sent[0])

    def has_stalled():
        before = sent[0]
        # Calls over the same connections, which a stream that still flowed would outpace.
        for _ in range(30):
            assert kill(api, session).reason == "OK"
        assert sent[0] < 64 << 20
        return sent[0] == before

    worker.scripts["ReadOutput"] = endless
    with open_output(api, session) as stream:
        stream.readline()
        wait_until(has_stalled)

        deployment.revoke_session(session[0])
        wait_until(worker.received("ReadOutput")[0].ended.is_set)
        *chunks, last = map(json.loads, stream)

    assert [int(event["chunk"]["offset"]) for event in chunks] == [
        size * (n + 1) for n in range(len(chunks))
    ]
    assert failure(last["error"]).reason == "TOKEN_REVOKED"


def test_a_route_is_asked_for_once(api, controller, worker, session):
    assert [kill(api, session).reason for _ in range(3)] == ["OK"] * 3

    claims = claims_of(session[1])
    assert routings(controller) == [
        RouteSandboxRequest(project_id=claims["project_id"], sandbox_id=claims["sandbox_id"])
    ]


@pytest.mark.parametrize("reason", [Reason.NOT_FOUND, Reason.UNAVAILABLE])
def test_a_sandbox_that_moved_is_followed(api, controller, worker, second_worker, session, reason):
    assert kill(api, session).reason == "OK"
    worker.answer("KillProcess", ServiceError(reason, "not here"))

    assert kill(api, session).reason == reason.name
    assert len(worker.calls) == 2, "the same worker must not be sent one request twice"

    controller.answer("RouteSandbox", route_to(second_worker))
    assert [kill(api, session).reason for _ in range(2)] == ["OK"] * 2
    assert (len(worker.calls), len(second_worker.calls)) == (3, 2)


def test_a_new_gateway_finds_the_worker_from_the_token_alone(
    deployment, api, controller, worker, token
):
    address = route_to(worker).data_address
    session_id, held = deployment.attach(token, worker_address=address, route_time=time.time())
    assert api.grpc(METHODS["KillProcess"], held, {"session_id": session_id}).reason == "OK"
    assert not controller.calls


def test_the_controllers_not_found_is_final_even_if_the_worker_would_answer(
    deployment, api, controller, worker, token
):
    address = route_to(worker).data_address
    session_id, held = deployment.attach(token, worker_address=address, route_time=time.time() - 60)
    for answer in (Reason.NOT_FOUND, Reason.UNAVAILABLE):
        controller.answer("RouteSandbox", ServiceError(answer, "from the controller"))
        reply = api.grpc(METHODS["KillProcess"], held, {"session_id": session_id})
        assert reply.reason == answer.name
    assert not worker.calls


def test_a_command_for_an_unreachable_worker_is_woken_elsewhere_with_one_request_id(
    deployment, api, controller, worker, second_worker, token
):
    route = {"worker_address": route_to(worker).data_address, "route_time": time.time()}
    session_id, held = deployment.attach(token, kind="SESSION_KIND_SANDBOX", **route)
    worker.answer("RunProcess", ServiceError(Reason.UNAVAILABLE, "cut off"))
    controller.answer("RouteSandbox", route_to(second_worker))
    assert api.grpc(METHODS["RunProcess"], held, {"session_id": session_id}).reason == "OK"
    assert [request.wake for request in routings(controller)] == [True]
    first, second = (each.received("RunProcess")[0].request for each in (worker, second_worker))
    assert first == second
    assert METHODS["RunProcess"].request_type.FromString(first).request_id


def test_the_output_so_far_is_not_read_from_a_worker_that_the_sandbox_has_left(
    api, controller, worker, second_worker, session
):
    def read():
        path = f"/v1/sessions/{session[0]}/output?noFollow=true"
        with api.open("GET", path, session[1], plane="data") as stream:
            return base64.b64decode(json.loads(stream.readline())["chunk"]["data"])

    worker.answer("ReadOutput", chunk(b"old"))
    second_worker.answer("ReadOutput", chunk(b"new"))
    assert read() == b"old"
    controller.answer("RouteSandbox", route_to(second_worker))
    assert read() == b"new"
    controller.answer("RouteSandbox", ServiceError(Reason.UNAVAILABLE, "down"))
    assert read() == b"new"


def test_a_parked_sandbox_is_woken_and_the_call_tried_again(api, controller, worker, session):
    parked = ServiceError(Reason.WRONG_STATE, "suspended")
    worker.scripts["ReadOutput"] = lambda call: [parked if len(worker.calls) == 1 else chunk(b"a")]
    worker.answer("KillProcess", ServiceError(Reason.WRONG_STATE, "no terminal", field="terminal"))

    assert api.grpc(READ, session[1], {"session_id": session[0]})["chunk"]
    assert [request.wake for request in routings(controller)] == [False, True]

    assert kill(api, session).reason == "WRONG_STATE"
    assert (len(worker.received("KillProcess")), len(routings(controller))) == (1, 2)

    worker.answer("KillProcess", parked)
    controller.answer("RouteSandbox", ServiceError(Reason.WRONG_STATE, "wake it first"))
    assert kill(api, session).body["message"] == "wake it first"


@pytest.mark.parametrize(
    "cause", ["session", "key", "logout", "role", "password", "user", "project"]
)
def test_revocation_ends_open_streams_and_no_others(deployment, api, worker, session, cause):
    tenant = deployment.tenant()
    key, token = tenant.add_key()
    if cause not in ("session", "key"):
        token = tenant.add_user("ada", "ROLE_MEMBER")
    doomed = deployment.attach(token)
    revoke = {
        "session": lambda: deployment.revoke_session(doomed[0]),
        "key": lambda: tenant.revoke(key),
        "logout": lambda: api.post("/v1/tokens:logout", token),
        "role": lambda: api.http("PATCH", "/v1/users/ada", tenant.admin, {"role": "ROLE_VIEWER"}),
        "password": lambda: api.post(
            "/v1/users:changePassword",
            tenant.login("ada"),
            {"currentPassword": PASSWORD, "newPassword": PASSWORD + "!"},
        ),
        "user": lambda: api.http("DELETE", "/v1/users/ada", tenant.admin),
        "project": lambda: api.post(f"/v1/projects/{tenant.id}:disable", deployment.operator),
    }[cause]
    worker.scripts["ReadOutput"] = stay_open

    with open_output(api, session) as bystander, open_output(api, doomed) as stream:
        bystander.readline()
        stream.readline()
        revoke()

        assert kill(api, doomed).reason == "TOKEN_REVOKED", "in force when the call returns"
        [last] = map(json.loads, stream)
        assert failure(last["error"]).reason == "TOKEN_REVOKED"
        wait_until(worker.calls[1].ended.is_set)
        assert not worker.calls[0].ended.is_set()


def test_a_key_that_expires_ends_its_streams(deployment, api, worker, tenant):
    key, token = tenant.add_key(ttl="3600s")
    worker.scripts["ReadOutput"] = stay_open

    with open_output(api, deployment.attach(token)) as stream:
        stream.readline()
        deployment.sql(f"UPDATE api_keys SET expire_time = 1 WHERE id = '{key['id']}'")
        [last] = map(json.loads, stream)

    assert failure(last["error"]).reason == "TOKEN_REVOKED"
    assert "expired" in api.exchange(key["secret"]).body["message"]


def test_revocation_ends_a_call_that_is_waiting(api, controller, tenant):
    key, token = tenant.add_key()
    controller.scripts["WaitOperation"] = lambda call: [call.ended.wait() and b""]

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(api.post, "/v1/operations/a:wait", token)
        wait_until(lambda: controller.calls)
        tenant.revoke(key)

        assert waiting.result().reason == "TOKEN_REVOKED"
