"""The real gateway and file service, with a fake controller and no VM."""

import gzip
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from urllib.parse import urlsplit

import pytest
from google.longrunning.operations_pb2 import Operation

from sandmesh.v1 import sandboxes_pb2
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Service
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.methods import Plane
from sandmesh_worker.api.files import limits as file_limits
from sandmesh_worker.api.files import transfers as file_transfers
from tests.e2b.wire import Key, envelope, last_message, next_message, send, signed_url
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import fake_controller_and_worker

FILES = "filesystem.Filesystem"


def test_an_upload_that_is_not_whole_leaves_the_old_file(rig, box, there):
    (file := there / "a").write_text("old")
    path, form = f"/files?path={file}", {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\nnew'
    assert box.send("POST", path, part, form)[0] == 400
    assert (
        box.send("POST", path, gzip.compress(b"new")[:-4], {"content-encoding": "gzip"})[0] == 400
    )

    address = urlsplit(rig.api.urls[Plane.DATA])
    headers = "".join(f"{name}: {value}\r\n" for name, value in box.headers.items())
    wait_until(lambda: not rig.children(), "the refused writes to end")
    with socket.create_connection((address.hostname, address.port)) as cut:
        cut.sendall(
            f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n{headers}\r\nnew".encode()
        )
        wait_until(rig.children, "the write to begin")
    wait_until(lambda: not rig.children(), "the write to end")
    assert [(each.name, each.read_text()) for each in there.iterdir()] == [("a", "old")]
    assert box.send("POST", path, part + b"\r\n--b--\r\n", form)[0] == 200
    assert file.read_text() == "new"


def test_a_file_larger_than_any_request_travels_both_ways(box, there):
    data = bytes(range(256)) * 40_000
    assert box.send("POST", f"/files?path={there}/a", data)[0] == 200
    assert box.send("GET", f"/files?path={there}/a") == (200, data)


def test_a_download_that_fails_after_its_last_byte_is_not_whole(box, there, monkeypatch):
    download = file_transfers.download

    async def fail_at_the_end(*arguments):
        async for event in download(*arguments):
            if event.HasField("end"):
                raise ServiceError(Reason.UNAVAILABLE, "the guest went away")
            yield event

    (there / "a").write_text("all of it")
    monkeypatch.setattr(file_transfers, "download", fail_at_the_end)
    with pytest.raises((IncompleteRead, ConnectionError)):
        box.send("GET", f"/files?path={there}/a")


def test_a_watch_ends_with_its_client_or_its_timeout(rig, box, there):
    with box.stream(f"{FILES}/WatchDir", {"path": str(there)}) as watch:
        assert next_message(watch) == {"start": {}}
        assert rig.children()
    wait_until(lambda: not rig.children(), "the watch to end")
    with box.stream(
        f"{FILES}/WatchDir", {"path": str(there)}, {"connect-timeout-ms": "200"}
    ) as watch:
        while "error" not in (message := next_message(watch)):
            pass
    assert message["error"]["code"] == "deadline_exceeded"


def test_a_polled_watch_gives_each_change_once_and_says_when_it_lost_some(box, there, monkeypatch):
    watcher = box.call(f"{FILES}/CreateWatcher", {"path": str(there)})[1]

    def poll():
        return box.call(f"{FILES}/GetWatcherEvents", watcher)[1]["events"]

    (there / "a").mkdir()
    assert wait_until(poll) == [{"type": "EVENT_TYPE_CREATE", "name": "a"}]
    assert poll() == []
    monkeypatch.setattr(file_limits, "MAX_UNREAD_CHANGE_BYTES", 1)
    (there / "b").mkdir()
    assert wait_until(poll) == [{"type": "EVENT_TYPE_WRITE", "name": "."}]
    monkeypatch.setattr(file_limits, "MAX_KEPT_WATCHES", 1)
    assert (
        box.call(f"{FILES}/CreateWatcher", {"path": str(there)})[1]["code"] == "resource_exhausted"
    )
    assert box.call(f"{FILES}/RemoveWatcher", watcher)[0] == 200
    assert box.call(f"{FILES}/GetWatcherEvents", watcher)[1]["code"] == "not_found"


def test_another_gateway_can_go_on_with_a_polled_watch(rig, box, there):
    watcher = box.call(f"{FILES}/CreateWatcher", {"path": str(there), "includeEntry": True})[1]
    rig.deployment.stop(Service.GATEWAY)
    (there / "a").mkdir()
    rig.deployment.start(Service.GATEWAY)
    [event] = wait_until(lambda: box.call(f"{FILES}/GetWatcherEvents", watcher)[1]["events"])
    assert event["entry"]["path"] == f"{there}/a"
    assert box.call(f"{FILES}/RemoveWatcher", watcher)[0] == 200


def test_a_watch_that_nobody_polls_is_dropped(rig, box, there, monkeypatch):
    watcher = box.call(f"{FILES}/CreateWatcher", {"path": str(there)})[1]
    monkeypatch.setattr(file_limits, "UNREAD_WATCH_SECONDS", 0)
    (there / "a").mkdir()
    wait_until(lambda: not rig.children(), "the watch to end")
    assert box.call(f"{FILES}/GetWatcherEvents", watcher)[1]["code"] == "not_found"


@pytest.mark.parametrize(
    ("body", "headers", "saying"),
    [
        (b"", {}, "no message"),
        (envelope({}) * 2, {}, "one message"),
        (envelope({})[:-1], {}, "cut off"),
        (b"\0\xff\xff\xff\xff", {}, "at most 4 MiB"),
        (b"\1" + envelope({})[1:], {}, "compressed"),
        (envelope({"pth": "/"}), {}, "'pth'"),
        (envelope({"path": 1}), {}, "'path'"),
        (envelope({}), {"connect-timeout-ms": "-1"}, "Connect-Timeout-Ms"),
        (envelope({}), {"authorization": "Basic /w=="}, "Authorization"),
    ],
)
def test_a_bad_call_is_told_why(box, body, headers, saying):
    with box.stream(f"{FILES}/WatchDir", body, headers) as answer:
        assert saying in last_message(answer)["error"]["message"]


def test_other_routes_ports_and_encodings_are_called_unsupported(rig, box):
    for status, answer in [
        box.send("GET", "/envs"),
        box.send("GET", "/health", headers={"e2b-sandbox-port": "8000"}),
        box.send("POST", f"/{FILES}/Stat", b"", {"content-type": "application/proto"}),
        box.send("POST", "/files?path=a", b"a", {"content-encoding": "br"}),
        Key(rig.api, rig.api_key).send("POST", "/volumes", {}),
    ]:
        assert (status, answer["message"][:25]) == (501, "Sandmesh does not support")


def test_a_forks_children_get_their_timeout_at_once_and_none_is_left_unnamed(rig):
    controller, failure = rig.controller, ServiceError(Reason.GUEST_FAILED, "it crashed")
    begun, done = Operation(name="operations/op_1"), Operation(done=True)
    begun.metadata.Pack(OperationMetadata(child_ids=["sbx_a", "sbx_b"]))
    results = [{"sandbox": {"id": "sbx_a"}}, {"error": failure.to_status()}]
    done.response.Pack(sandboxes_pb2.ForkSandboxResponse(results=results))
    controller.answer("ForkSandbox", begun)
    controller.answer("WaitOperation", done)
    controller.calls.clear()

    status, (first, second) = Key(rig.api, rig.api_key).send(
        "POST", "/sandboxes/sbx_p/fork", {"count": 2}
    )

    assert (status, first["sandbox"]["sandboxID"]) == (201, "sbx-a")
    assert second["error"]["message"] == "it crashed"
    changes = ("UpdateSandbox", "WaitOperation", "DeleteSandbox")
    calls = [call for call in controller.calls if call.name in changes]
    assert [call.name for call in calls] == ["UpdateSandbox", *changes]
    assert sandboxes_pb2.DeleteSandboxRequest.FromString(calls[-1].request).sandbox_id == "sbx_b"


def test_a_stranger_cannot_have_tokens_searched_at_will(rig):
    rig.controller.answer("RedeemSandboxToken", ServiceError(Reason.UNAUTHENTICATED, "no"))
    url, tries = signed_url("wrong", "/a"), int(20 * limits.SEARCHES_PER_SECOND)
    with ThreadPoolExecutor(50) as threads:
        answers = threads.map(
            lambda _: send(rig.api, Plane.DATA, "GET", url, None, {}), range(tries)
        )
        assert {status for status, _ in answers} == {401, 429}


def test_a_key_has_one_rate_limit_for_both_apis():
    with (
        deploy(requests_per_second=1) as deployment,
        fake_controller_and_worker(deployment.settings),
    ):
        api, secret = deployment.api, deployment.first.api_key
        key = Key(api, secret)
        token = wait_until(lambda: api.exchange(secret).body.get("accessToken"))
        wait_until(lambda: key.send("GET", "/v2/sandboxes")[0] == 200)

        def is_refused_after_native_calls():
            wait_until(lambda: api.get("/v1/sandboxes", token).status == 429, interval=0)
            return key.send("GET", "/v2/sandboxes")[0] == 429

        assert any(is_refused_after_native_calls() for _ in range(3))
