"""The routes that carry bytes, with curl; and uploads by a bare gRPC client."""

import hashlib
import json
import os
import socket
import subprocess
from urllib.parse import quote, urlsplit

import grpc
import pytest

from sandmesh.v1 import files_pb2, files_pb2_grpc
from sandmesh_checks.harness.waiting import wait_until
from tests.files.trees import NAMES, describe, make_tree, noise

MIB = 1 << 20


@pytest.fixture
def session(rig):
    return rig.open_session()


@pytest.fixture
def curl(session):
    def command(route, path, *options, query=""):
        url = f"{session.url}/files/{route}?path={quote(str(path), safe='')}{query}"
        authorization = f"Authorization: Bearer {session.token}"
        return ["curl", "-s", "-w", "%{stderr}%{http_code}", "-H", authorization, *options, url]

    def run(*arguments, stdin=b"", **options):
        done = subprocess.run(command(*arguments, **options), input=stdin, capture_output=True)
        assert done.returncode == 0
        return int(done.stderr), done.stdout

    run.command = command
    return run


def reason(answer):
    return answer[0], json.loads(answer[1])["details"][0]["reason"]


@pytest.mark.parametrize("upload", [["-T", "-"], ["-XPUT", "--data-binary", "@-"]])
@pytest.mark.parametrize("protocol", ["--http1.1", "--http2-prior-knowledge"])
def test_bytes_past_the_limit_of_a_json_request_go_both_ways(curl, there, upload, protocol):
    path = there / "new" / " ".join(NAMES[:-1])
    for data in (b"", b"\xef\xbb\xbf" + noise(5 * MIB)):
        sha256 = hashlib.sha256(data).hexdigest()
        query = f"&parents=true&mode=750&sha256={sha256}"
        status, body = curl("content", path, protocol, *upload, stdin=data, query=query)
        result = json.loads(body)["result"]
        assert (status, result["sha256"], result["file"]["mode"]) == (200, sha256, "0750")
        assert path.read_bytes() == data
        assert curl("content", path, protocol) == (200, data)


def test_ranges_and_validators_work_as_curl_expects(curl, there, tmp_path):
    (path := there / "file").write_bytes(b"0123456789")
    for wanted, expected in {"2-4": b"234", "7-": b"789", "-2": b"89", "8-99": b"89"}.items():
        assert curl("content", path, "-r", wanted) == (206, expected)
    assert [curl("content", path, "-r", wanted)[0] for wanted in ("10-", "11-")] == [416, 416]
    assert curl("content", path, "-r", "0-1,4-5") == (200, b"0123456789")
    (tmp_path / "part").write_bytes(b"0123")
    curl("content", path, "-C", "-", "-o", tmp_path / "part")
    assert (tmp_path / "part").read_bytes() == b"0123456789"
    lines = curl("content", path, "-I")[1].decode().splitlines()
    headers = dict(line.split(": ") for line in lines if ": " in line)
    assert headers["content-length"] == "10"
    assert curl("content", path, "-H", f"If-Match: {headers['etag']}")[0] == 200
    path.write_text("changed")
    assert curl("content", path, "-H", f"If-Match: {headers['etag']}")[0] == 409


def test_errors_have_the_one_shape(curl, small_disk):
    path = small_disk / "file"

    def put(query, data=b"new"):
        return reason(curl("content", path, "-T", "-", stdin=data, query=query))

    assert reason(curl("content", path)) == (404, "FILE_NOT_FOUND")
    assert reason(curl("content", path, "-XPOST")) == (404, "UNKNOWN_METHOD")
    path.write_text("old")
    assert put("&parent=true") == (400, "UNKNOWN_FIELD")
    assert put("&finish=true") == put("&mode=rwx") == put("&sha256=0") == (400, "INVALID_FIELD")
    assert put("&size=4") == put("&size=2") == (400, "CHECKSUM_MISMATCH")
    assert put("&sha256=" + "0" * 64) == (400, "CHECKSUM_MISMATCH")
    assert put("&exclusive=true", noise(16 * MIB)) == (409, "ALREADY_EXISTS")
    assert put("", noise(16 * MIB)) == (429, "DISK_FULL")
    assert (os.listdir(small_disk), path.read_text()) == (["file"], "old")


def test_tar_is_all_that_a_directory_needs(curl, there, tmp_path):
    tree = make_tree(tmp_path / "tree")
    archive = subprocess.check_output(["tar", "-cz", "-C", tree, "."])
    assert curl("archive", there / "copy", "-T", "-", stdin=archive)[0] == 200
    (tmp_path / "back").mkdir()
    archive = curl("archive", there / "copy")[1]
    subprocess.run(["tar", "-x", "-C", tmp_path / "back"], input=archive, check=True)
    assert describe(tmp_path / "back") == describe(there / "copy") == describe(tree)


@pytest.mark.parametrize(
    "framing",
    [b"Content-Length: 100\r\n\r\npart", b"Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n"],
)
def test_an_upload_that_is_cut_off_writes_nothing(rig, session, there, framing):
    (path := there / "file").write_text("old")
    url = urlsplit(session.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"PUT {url.path}/files/content?path={path} HTTP/1.1\r\nHost: sandmesh\r\n"
        connection.sendall(f"{head}Authorization: Bearer {session.token}\r\n".encode() + framing)
        wait_until(rig.children, "the write to begin")
    wait_until(lambda: not rig.children(), "the write to be given up")
    assert (os.listdir(there), path.read_text()) == (["file"], "old")


@pytest.mark.parametrize("cause", ["suspend", "revocation"])
@pytest.mark.parametrize("route", ["content", "archive"])
def test_a_download_that_is_cut_off_fails_in_curl(rig, session, curl, there, route, cause):
    # More than all the buffers on the way.
    (there / "file").write_bytes(b"x" * 96 * MIB)
    command = curl.command(route, there / "file" if route == "content" else there)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1)
        rig.pause() if cause == "suspend" else rig.deployment.revoke_session(session.id)
        while process.stdout.read(MIB):
            pass
    assert process.returncode in (18, 56)


@pytest.mark.parametrize(
    "last",
    [
        files_pb2.WriteFileRequest(),
        files_pb2.WriteFileRequest(path="other", finish=True),
        files_pb2.WriteFileRequest.FromString(b"\xf8\x07\x01\x68\x01"),
    ],
    ids=["no finish", "a second path", "an unknown field"],
)
def test_a_grpc_upload_is_committed_only_by_a_proper_last_request(session, there, last):
    first = files_pb2.WriteFileRequest(
        session_id=session.id, path=str(there / "file"), body={"data": b"part"}
    )
    with grpc.insecure_channel(urlsplit(session.url).netloc) as channel:
        write = files_pb2_grpc.FileServiceStub(channel).WriteFile
        metadata = [("authorization", f"Bearer {session.token}")]
        events = list(write(iter([first, last]), metadata=metadata))
    assert [event.WhichOneof("event") for event in events] == ["accepted", "error"]
    assert os.listdir(there) == []
