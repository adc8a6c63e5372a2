"""E2B's commands through the real gateway, with a fake controller and a fake worker."""

import base64
import signal
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from sandmesh.v1 import processes_pb2 as pb
from sandmesh.v1.cells_pb2 import CellEvent
from sandmesh.v1.sessions_pb2 import Session
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.sandbox_tokens_pb2 import RedeemSandboxTokenResponse
from sandmesh_gateway.methods import Plane
from tests.e2b.wire import Box, next_message
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import chunk, fake_controller_and_worker

PROCESS = pb.Process(id="proc_1", pid=7)
STARTED = pb.OutputEvent(started=PROCESS)
EXITED = pb.OutputEvent(outcome=pb.Outcome(kind="KIND_EXITED"))
UNAVAILABLE = ServiceError(Reason.UNAVAILABLE, "the worker is restarting", retry_after=0.01)


@pytest.fixture(scope="module")
def deployment():
    with deploy() as running:
        yield running


@pytest.fixture(scope="module")
def fakes(deployment):
    with fake_controller_and_worker(deployment.settings) as pair:
        yield pair


@pytest.fixture
def worker(fakes):
    fakes[1].calls.clear()
    fakes[1].scripts.clear()
    return fakes[1]


@pytest.fixture
def box(deployment, fakes):
    sandbox_id, access = new_id("sbx"), deployment.api.exchange(deployment.first.api_key)
    token = access["accessToken"]
    redeemed = RedeemSandboxTokenResponse(access_token={"access_token": token})
    session = deployment.attach(token, kind="SESSION_KIND_SANDBOX", sandbox_id=sandbox_id)
    fakes[0].answer("RedeemSandboxToken", redeemed)
    fakes[0].answer("CreateSession", Session(id=session[0], token=session[1]))
    return Box(deployment.api, sandbox_id, "any")


def answer_in_turn(worker, name, *answers):
    remaining = iter(answers)
    worker.scripts[name] = lambda call: next(remaining)


def run(box):
    """The events of a command, and the message that ends its stream."""
    events = []
    with box.stream("process.Process/Start", {"process": {"cmd": "work"}}) as response:
        while "event" in (message := next_message(response)):
            events.append(message["event"])
    return events, message


def stdout(data):
    return {"data": {"stdout": base64.b64encode(data).decode()}}


def test_a_start_is_repeated_under_one_request_id_until_the_worker_answers(box, worker):
    answer_in_turn(worker, "RunProcess", [UNAVAILABLE], [], [STARTED, chunk(b"a"), EXITED])

    events, last = run(box)

    assert (events[:2], last) == ([{"start": {"pid": 7}}, stdout(b"a")], {})
    first, *repeats = (pb.RunProcessRequest.FromString(call.request) for call in worker.calls)
    assert first.request_id
    assert repeats == [first, first]


def test_a_stream_that_is_cut_goes_on_from_its_offset_and_starts_nothing(box, worker):
    worker.answer("RunProcess", STARTED, chunk(b"ab"), UNAVAILABLE)
    answer_in_turn(worker, "ReadOutput", [UNAVAILABLE], [chunk(b"c", 2)], [chunk(b"d", 3), EXITED])

    (*events, end), last = run(box)

    assert events == [{"start": {"pid": 7}}, stdout(b"ab"), stdout(b"c"), stdout(b"d")]
    assert (end["end"]["exitCode"], last) == (0, {})
    assert len(worker.received("RunProcess")) == 1
    reads = [pb.ReadOutputRequest.FromString(c.request) for c in worker.received("ReadOutput")]
    assert [(read.process_id, read.offset) for read in reads] == [("proc_1", n) for n in (2, 2, 3)]


def test_a_cell_whose_client_hangs_up_while_it_starts_is_interrupted(box, worker):
    connection = HTTPConnection(urlsplit(box.api.urls[Plane.DATA]).netloc)

    def start_after_the_hang_up(call):
        connection.close()
        # Nothing shows that the gateway has seen it, unless it wrongly ends this call.
        call.ended.wait(0.2)
        yield CellEvent(started=PROCESS)
        call.ended.wait()

    worker.scripts["RunCode"] = start_after_the_hang_up
    headers = box.headers | {"e2b-sandbox-port": "49999"}
    connection.request("POST", "/execute", b'{"code": "while True: pass"}', headers)

    [sent] = wait_until(lambda: worker.received("SignalProcess"), "the interrupt")
    request = pb.SignalProcessRequest.FromString(sent.request)
    assert (request.process_id, request.signal) == (PROCESS.id, signal.SIGINT)


def test_a_lost_command_is_not_run_again(box, worker):
    worker.answer("RunProcess", STARTED, pb.OutputEvent(outcome=pb.Outcome(kind="KIND_LOST")))

    assert run(box)[1]["error"]["code"] == "unavailable"
    assert len(worker.calls) == 1


def test_typing_into_a_terminal_asks_the_controller_for_nothing(box, fakes, worker):
    controller, keys = fakes[0], b"echo typed key by key\r"
    worker.answer("FindProcess", PROCESS)

    def press(key):
        typed = {"process": {"pid": 7}, "input": {"pty": base64.b64encode(bytes([key])).decode()}}
        assert box.call("process.Process/SendInput", typed) == (200, {})

    press(keys[0])
    controller.calls.clear()
    for key in keys[1:]:
        press(key)

    writes = [pb.WriteInputRequest.FromString(c.request) for c in worker.received("WriteInput")]
    assert b"".join(write.data for write in writes) == keys
    # The cached route is confirmed by the clock, whatever is typed.
    assert [call.name for call in controller.calls] in ([], ["RouteSandbox"])
