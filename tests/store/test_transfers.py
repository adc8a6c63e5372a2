"""Transfers to a real S3 service, through a proxy that makes faults."""

import base64
import contextlib
import hashlib
import http.client
import http.server
import random
import threading
import time

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings import load_settings
from sandmesh_worker.storage import bucket as buckets
from sandmesh_worker.storage import retries
from sandmesh_worker.storage.encryption import read_up_to

# The least that S3 takes in a part of an upload.
RANGE = 5 << 20
DATA = random.Random(1).randbytes(3 * RANGE + 99)


class FaultyProxy(http.server.BaseHTTPRequestHandler):
    """Passes requests on. The server's `fault` may say `busy`, or after how many bytes to cut."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.headers, body, time.monotonic()))
        if (fault := self.server.fault(self)) == "busy":
            self.send_error(503)
            return
        with contextlib.closing(http.client.HTTPConnection(*self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            content = (answer := upstream.getresponse()).read()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.close_connection = isinstance(fault, int)
        self.wfile.write(content[:fault])

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(s3, store_env, monkeypatch):
    s3.wait_until_warm()
    monkeypatch.setattr(buckets, "RANGE_BYTES", RANGE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FaultyProxy) as server:
        server.upstream, server.seen, server.fault = ("127.0.0.1", s3.port), [], lambda _: None
        endpoint = {"SANDMESH_STORE_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.bucket = buckets.connect(load_settings(store_env | endpoint, file=False))
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        yield server
        server.bucket.client.close()
        server.shutdown()
        thread.join()


def download(bucket):
    with bucket.open("a") as body:
        return read_up_to(body, 2 * len(DATA))


def test_the_ranges_of_a_transfer_are_under_way_at_once(proxy):
    together = threading.Barrier(3, timeout=10)

    def wait_for_two_more(request):
        later = request.headers.get("Range", "bytes=0-").partition("=")[2][0] != "0"
        if later or int(request.headers.get("Content-Length", 0)) == RANGE:
            together.wait()

    proxy.fault = wait_for_two_more
    proxy.bucket.upload("a", [DATA], len(DATA))
    assert download(proxy.bucket) == DATA
    assert not together.broken


def test_every_write_has_a_checksum_and_the_parts_of_an_upload_are_equal(proxy):
    proxy.bucket.upload("a", (DATA[n : n + 70_001] for n in range(0, len(DATA), 70_001)), 0)
    proxy.bucket.touch("b")
    writes = [(headers, body) for method, headers, body, _ in proxy.seen if method == "PUT"]
    assert sorted(len(body) for _, body in writes) == [0, 99, RANGE, RANGE, RANGE]
    for headers, body in writes:
        assert base64.b64decode(headers["Content-MD5"]) == hashlib.md5(body).digest()


def test_an_upload_backs_off_for_seconds_and_repeats_only_the_part_that_failed(proxy):
    refusals = ["busy"] * 4
    proxy.fault = lambda r: refusals.pop() if "partNumber=2" in r.path and refusals else None
    proxy.bucket.upload("a", [DATA], len(DATA))
    tries = [when for _, _, body, when in proxy.seen if body == DATA[RANGE : 2 * RANGE]]
    assert (len(tries), tries[-1] - tries[0] >= 3) == (5, True)
    assert sum(method == "PUT" for method, *_ in proxy.seen) == 8
    assert download(proxy.bucket) == DATA


def test_a_download_that_keeps_breaking_off_goes_on_from_where_it_was(proxy):
    proxy.bucket.upload("a", [DATA], len(DATA))
    proxy.fault = lambda _: 2 << 20
    assert download(proxy.bucket) == DATA


def test_a_download_that_gets_nowhere_is_retryable_and_not_damage(proxy, monkeypatch):
    proxy.bucket.upload("a", [DATA], len(DATA))
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.5)
    proxy.fault = lambda _: 0
    with pytest.raises(ServiceError) as refusal:
        download(proxy.bucket)
    assert refusal.value.reason is Reason.STORE_UNAVAILABLE
