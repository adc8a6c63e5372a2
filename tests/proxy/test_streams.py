"""Long-lived traffic works, and ends when its rule does."""

import os
import signal
import ssl
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from websockets.sync.client import connect

from sandmesh_checks.harness.internet.layout import BANNER, CDN, SPEAKER
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_egress.proxy import limits
from tests.egress.guest import echoes
from tests.proxy.test_paths_and_secrets import VALUE, credential
from tests.proxy.visitor import Visitor

ENDLESS = "/drip/100000"
# At ten a second, longer than the 15 s in which Envoy, by default, wants a whole response.
LONG_EVENTS = 160
# Longer than Envoy, by default, lets a closing connection go without progress.
STALL_SECONDS = 2.5
# Its own process, since gRPC's threads would not follow this one into the guest's namespace.
GRPC_CLIENT = """
import grpc, queue, sys
roots = grpc.ssl_channel_credentials(open(sys.argv[1], "rb").read())
channel = grpc.secure_channel(sys.argv[2], roots, [("grpc.ssl_target_name_override", "grpc.test")])
outbox = queue.Queue()
call = channel.stream_stream("/test.Echo/Chat")(iter(outbox.get, None), metadata=[("mine", "1")])
for message in (b"one", bytes(3 << 20)):
    outbox.put(message)
    assert next(call) == message
outbox.put(None)
assert list(call) == []
print(call.code().name, *sorted(name for name, _ in call.trailing_metadata()))
"""


@pytest.fixture(scope="module", autouse=True)
def long_download(proxy_node, sealed_internet, trust_root):
    """Runs while the other tests do, so that nothing waits for it."""
    sealed_internet.reset()
    guest = Visitor(proxy_node, proxy_node.sandbox("second.test"), trust_root)
    with closing(guest), guest.http1("second.test").begin(f"/drip/{LONG_EVENTS}") as response:
        yield response


def is_flowing(response) -> bool:
    """Reads more events than can have been waiting in the guest's socket."""
    try:
        return all(response.readline() for _ in range(20))
    except OSError:
        return False


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_websocket_works(visit, scheme):
    guest = visit("ws.test", credentials=[credential("ws.test")])
    stream = guest.guest.connect(CDN, 80)
    if scheme == "wss":
        stream = guest.tls("ws.test")
    with connect("ws://ws.test:" + ("443" if scheme == "wss" else "80"), sock=stream) as socket:
        for message in ("one", bytes(500_000)):
            socket.send(message)
            assert socket.recv(20) == message


def test_grpc_streams_both_ways_and_its_trailers_hide_a_secret(visit, internet):
    guest = visit("grpc.test", credentials=[credential("grpc.test")])
    with guest.guest.namespace.entered():
        command = [sys.executable, "-c", GRPC_CLIENT, guest.root, f"{CDN}:443"]
        output = subprocess.check_output(command, text=True, timeout=60)
    assert output.split() == ["OK", "x-saw-mine", "x-saw-user-agent"]
    assert internet.seen(kind="grpc")[0].headers["authorization"] == f"Bearer {VALUE}"


def test_events_arrive_as_they_are_sent_also_with_a_secret(visit):
    guest = visit("api.test", credentials=[credential("api.test")])
    with guest.http1("api.test").begin(ENDLESS) as response:
        assert response.readline() == b"data: drip\n"


def test_large_bodies_pass_both_ways(visit):
    link = visit("allowed.test").http1("allowed.test")
    size = 20 << 20
    assert link.ask(method="PUT", body=bytes(size)).body == f"site allowed.test got {size}\n"
    assert len(link.ask(f"/bytes/{size}").body) == size


@pytest.mark.parametrize("port", [80, 443])
def test_a_response_that_closes_its_connection_arrives_whole(visit, port):
    guest = visit("allowed.test")
    for size in (10, 100_000, 3_000_000) * 3:
        link = guest.http1("allowed.test", port)
        assert len(link.ask(f"/bytes/{size}", "Connection: close").body) == size


def test_a_reader_that_stalls_near_the_end_still_gets_it(visit):
    guest = visit("allowed.test")
    # Whatever the buffers on the way hold, one of these ends inside Envoy's last.
    sizes = range(1 << 20, 12 << 20, 1 << 19)
    responses = [
        guest.http1("allowed.test", 80).begin(f"/bytes/{size}", "Connection: close")
        for size in sizes
    ]
    time.sleep(STALL_SECONDS)
    assert [len(response.read()) for response in responses] == list(sizes)


def test_a_denied_upload_hears_why(visit):
    link = visit("GET allowed.test").http1("allowed.test")
    reply = link.ask(method="PUT", body=bytes(10_000))
    assert reply.refusal == (403, "method_not_allowed")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("allowed.test", {}),
        ("allowed.test passthrough", {}),
        ("allowed.test", {"allow": ["allowed.test/other"]}),
        ("allowed.test", {"allow": ["allowed.test"], "deny": ["allowed.test/drip"]}),
        ("allowed.test", {"allow": ["allowed.test"], "deny": [CDN]}),
        ("allowed.test passthrough", {"allow": ["allowed.test"]}),
    ],
)
def test_a_change_cuts_the_download_that_it_revokes_and_no_other(visit, internet, before, after):
    guest = visit(before, "second.test")
    root = internet.ca_file if "passthrough" in before else None
    with (
        guest.http1("allowed.test", root=root).begin(ENDLESS) as revoked,
        guest.http1("second.test").begin(ENDLESS) as kept,
    ):
        assert revoked.status == kept.status == 200
        guest.set_policy("second.test", *after.get("allow", ()), deny=after.get("deny", ()))
        wait_until(lambda: not is_flowing(revoked), "the download to end")
        (download,) = internet.seen(kind="http", name="allowed.test")
        wait_until(lambda: not is_connected(download.peer_port), "Envoy to hang up upstream")
        assert is_flowing(kept)


def is_connected(local_port: int) -> bool:
    query = f"dst {CDN} and sport = {local_port}"
    return bool(
        subprocess.check_output(["ss", "--no-header", "--tcp", "state", "established", query])
    )


def test_an_upstream_connection_does_not_long_outlive_its_guests(visit, internet):
    link = visit("allowed.test").http1("allowed.test")
    assert link.ask().status == link.ask().status == 200
    (port,) = {seen.peer_port for seen in internet.seen(kind="http")}
    assert is_connected(port)
    link.stream.close()
    wait_until(lambda: not is_connected(port), "Envoy to hang up upstream")


@pytest.mark.parametrize("later_requests", [0, limits.MAX_REMEMBERED_REQUESTS])
def test_a_revoked_stream_is_found_among_others_on_its_connection(visit, later_requests):
    guest = visit("allowed.test", "api.test")
    link = guest.http2("allowed.test")
    for number in range(later_requests):
        assert link.ask("allowed.test", f"/{number}") == 200
    assert link.ask("allowed.test", ENDLESS) == 200
    guest.set_policy("allowed.test", "pypi.test")
    assert link.ask("allowed.test") == 200
    guest.set_policy("allowed.test", deny=["allowed.test/drip"])
    with pytest.raises(OSError, match=r"reset|Broken|EOF|closed"):
        link.ask("allowed.test")


def test_a_download_outlasts_envoys_default_timeout(long_download):
    assert long_download.read().count(b"drip") == LONG_EVENTS


def test_while_only_envoy_is_down_no_request_passes_and_then_the_policy_is_back(visit, internet):
    guest = visit("allowed.test", "db.test:22")
    assert guest.guest.resolve("allowed.test") == [CDN]
    assert guest.guest.resolve("db.test") == [SPEAKER]
    direct = guest.guest.connect(SPEAKER, 22)
    assert direct.recv(100) == BANNER
    download = guest.http1("allowed.test").begin(ENDLESS)
    pid = guest.node.service.pid
    children = [
        child
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    (envoy,) = [c for c in children if b"envoy.pb" in Path(f"/proc/{c}/cmdline").read_bytes()]
    status = Path(f"/proc/{envoy}/status").read_text()
    assert "Uid:\t0\t" not in status
    assert "CapEff:\t0000000000000000" in status

    # Stopped, the service cannot start another Envoy.
    os.kill(pid, signal.SIGSTOP)
    try:
        os.kill(int(envoy), signal.SIGKILL)
        with download:
            wait_until(lambda: not is_flowing(download), "the download to end")
        internet.reset()
        for port in (80, 443):
            with pytest.raises((ConnectionError, ssl.SSLError)):
                guest.http1("allowed.test", port).ask()
        assert internet.packets() == 0
        assert echoes(direct)
    finally:
        os.kill(pid, signal.SIGCONT)

    def works() -> bool:
        try:
            return guest.http1("allowed.test").ask().status == 200
        except OSError:
            return False

    wait_until(works, "Envoy to be back")
    assert guest.http1("blocked.test").ask().status == 403
    assert {seen.name for seen in internet.seen(kind="http")} == {"allowed.test"}
