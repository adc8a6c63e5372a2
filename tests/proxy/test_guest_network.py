"""Root in a real guest, against the policy, beyond the checks of `sandmesh verify`."""

import signal

import pytest

from sandmesh import InvalidArgumentError
from sandmesh_checks.harness.guests import (
    COMMAND_SECONDS,
    CURL,
    attempt,
    denials,
    log_position,
    python,
    python_argv,
    run,
    wait_for_output,
)
from sandmesh_checks.harness.internet.layout import (
    BANNER,
    BLOCKED_ORIGIN,
    CDN,
    DNS,
    SECOND_CDN,
    SPEAKER,
)
from sandmesh_checks.harness.waiting import wait_until

ALLOWED = "site allowed.test\n"


def assert_flowing(download) -> None:
    so_far = sum(len(chunk.data) for chunk in download.output(follow=False))
    wait_for_output(download, b"data: drip\n\n" * 5, so_far)


def assert_only_counted_names_resolve(box) -> None:
    found = attempt(box, "getent ahostsv4 n0.wild.test. another.wild.test.").text
    assert "n0.wild.test" in found
    assert "another" not in found


@pytest.mark.slow
def test_a_denied_name_is_never_asked_upstream_and_made_up_names_are_capped_for_good(
    online_client, internet
):
    lookups = """
        def resolves(name):
            try:
                return bool(socket.gethostbyname(name))
            except socket.gaierror as error:
                assert error.errno == socket.EAI_NONAME, error
                return False
        print(*map(resolves, ["A.b.Wild.test.", "wild.test", "evil-wild.test", "blocked.test"]))
        print(sum(resolves(f"n{number}.wild.test") for number in range(300)))
    """
    with online_client.create(allow=["*.wild.test"]) as box:
        assert python(box, lookups) == "True False False False\n255\n"
        assert ("blocked.test", 0, "no_rule") in denials(box)
        box.pause()
        box.suspend()
        box.wake()
        assert_only_counted_names_resolve(box)
        (child,) = box.fork(count=1)
        with child:
            assert_only_counted_names_resolve(child)
        box.restart()
        assert_only_counted_names_resolve(box)
    asked = {seen.name for seen in internet.seen(kind="dns")}
    assert len(asked) == 256
    assert all(name.endswith(".wild.test") for name in asked)


def test_a_web_port_carries_only_http_for_a_name(box, internet):
    box.set_policy(allow=["allowed.test"])
    start = log_position(box)
    assert attempt(box, f"{CURL} --insecure https://{CDN}").exit_code == 35
    tunnel = attempt(box, f"{CURL} --proxy http://allowed.test:80 https://blocked.test")
    assert b"403" in tunnel.stderr
    other = f"""
        attempt("{CDN}", 443, socket.SOCK_DGRAM)
        with socket.create_connection(("allowed.test", 443)) as stream:
            stream.sendall(b"SSH-2.0-OpenSSH\\r\\n")
            print(stream.recv(12).decode())
    """
    assert python(box, other) == "HTTP/1.1 400\n"
    assert internet.packets(CDN) == 0
    assert ("", 443, "no_sni") in denials(box, start)
    assert run(box, f"{CURL} http://allowed.test") == ALLOWED


def test_revoking_a_rule_ends_its_flows_and_no_others(box, internet):
    box.set_policy(allow=["allowed.test", "second.test", "db.test:22"])
    revoked, kept = (
        box.start(f"curl --silent --no-buffer https://{name}/drip/100000")
        for name in ("allowed.test", "second.test")
    )
    direct = box.start("exec cat < /dev/tcp/db.test/22")
    wait_for_output(revoked, b"drip")
    wait_for_output(direct, b"SSH")
    wait_for_output(kept, b"drip")
    box.set_policy(allow=["second.test"])
    assert revoked.wait(COMMAND_SECONDS).exit_code == 56
    assert direct.wait(COMMAND_SECONDS).exit_code == 1
    assert_flowing(kept)
    kept.kill()


# Started before the snapshot, so it is sending from a restored guest's first instant.
HAMMER = f"""
    print("started")
    while True:
        attempt("{BLOCKED_ORIGIN}", 123, socket.SOCK_DGRAM)
        time.sleep(0.01)
"""


def test_after_a_wake_or_fork_only_the_current_policy_applies_and_cached_addresses_work(
    online_client, internet
):
    kept = ["db.test:22", "allowed.test"]
    cached = f"""
        head -n 1 < /dev/tcp/{SPEAKER}/22
        {CURL} --resolve allowed.test:80:{CDN} http://allowed.test
    """
    with online_client.create(allow=[*kept, f"{BLOCKED_ORIGIN}:123 udp"]) as box:
        run(box, "getent ahostsv4 db.test allowed.test")
        wait_for_output(box.start(python_argv(HAMMER)), b"started")
        wait_until(lambda: internet.seen(kind="udp"), "the first packets")
        box.suspend()
        box.set_policy(allow=kept)
        internet.reset()
        internet.set_record("db.test", None)
        start = log_position(box)
        box.wake()
        (child,) = box.fork(count=1)
        try:
            for guest, after in ((box, start), (child, 0)):
                assert run(guest, cached) == BANNER.decode() + ALLOWED
                assert (BLOCKED_ORIGIN, 123, "no_rule") in denials(guest, after)
        finally:
            child.delete()
    # A new sandbox takes a slot that one of those had.
    with online_client.create(allow=[]) as successor:
        internet_before = len(internet.seen())
        assert attempt(successor, cached).exit_code != 0
        assert len(internet.seen()) == internet_before
    assert internet.packets(BLOCKED_ORIGIN) == 0


def test_a_download_outlasts_its_dns_record(box, internet):
    box.set_policy(allow=["moving.test"])
    internet.set_record("moving.test", [CDN], ttl=1)
    download = box.start("curl --silent --no-buffer https://moving.test/drip/100000")
    wait_for_output(download, b"drip")
    internet.set_record("moving.test", [SECOND_CDN], ttl=1)
    cached = f"{CURL} --resolve moving.test:80:{CDN} http://moving.test"

    def follows_the_name() -> bool:
        assert run(box, cached) == "site moving.test\n"
        return bool(internet.seen(kind="http", address=SECOND_CDN))

    wait_until(follows_the_name, "the proxy to follow the new record")
    assert_flowing(download)
    download.kill()


def test_nothing_is_granted_while_egress_is_down_and_all_is_back_after(box, online_stack, internet):
    box.set_policy(allow=["allowed.test", "db.test:5432"])
    online_stack.kill("egress", signal.SIGSTOP)
    try:
        request = f"curl -s -m 2 --resolve allowed.test:80:{CDN} http://allowed.test"
        assert attempt(box, request).exit_code != 0
        assert python(box, f'print(attempt("{BLOCKED_ORIGIN}", 5432))') == "False\n"
        assert internet.packets() == 0
    finally:
        online_stack.kill("egress")
    wait_until(lambda: attempt(box, f"{CURL} https://allowed.test").text == ALLOWED, "recovery")
    assert run(box, "head -n 1 < /dev/tcp/db.test/5432") == BANNER.decode()
    online_stack.wait_healthy()


def test_path_rules_judge_what_the_server_will_see(box, internet):
    box.set_policy(allow=["GET api.test/v1"])
    paths = ["/v1/../v2", "/v1/%2e%2e/v2", "/v1/..%2fv2", "//v2/../v1/ok"]
    urls = " ".join(f"http://api.test{path}" for path in paths)
    assert run(box, f"{CURL} --path-as-is {urls}").count("Sandmesh denied") == 3
    assert "method_not_allowed" in run(box, f"{CURL} -X DELETE http://api.test/v1/ok")
    assert [seen.path for seen in internet.seen(kind="http")] == ["/v1/ok"]


def test_websockets_grpc_and_a_large_client_hello_work(box, internet):
    box.set_policy(allow=["ws.test", "grpc.test"])
    websocket = r"""
        import ssl
        context = ssl.create_default_context()
        context.set_alpn_protocols([f"{n:0200}" for n in range(30)] + ["http/1.1"])
        plain = socket.create_connection(("ws.test", 443))
        stream = context.wrap_socket(plain, server_hostname="ws.test")
        stream.sendall(
            b"GET / HTTP/1.1\r\nHost: ws.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert stream.recv(4096).startswith(b"HTTP/1.1 101")
        stream.sendall(b"\x81\x85\0\0\0\0hello")
        print(stream.recv(7)[2:].decode())
    """
    assert python(box, websocket) == "hello\n"
    message = b"\0\0\0\0\5hello"
    call = f"{CURL} --http2 -H 'Content-Type: application/grpc' -H 'TE: trailers' --data-binary @-"
    assert attempt(box, f"{call} https://grpc.test/test.Echo/Chat", stdin=message).stdout == message


def test_a_flood_is_limited_and_a_neighbour_is_not(box, online_client, internet):
    flood = f"""
        sender = socket.socket(type=socket.SOCK_DGRAM)
        print("started")
        while True:
            for _ in range(20):
                sender.sendto(question("blocked.test"), ("{DNS}", 53))
            with socket.socket() as stream:
                stream.setblocking(False)
                stream.connect_ex(("{CDN}", 80))
    """
    box.set_policy(allow=["allowed.test"])
    start = log_position(box)
    with online_client.create(allow=["allowed.test"]) as noisy:
        wait_for_output(noisy.start(python_argv(flood)), b"started")
        wait_until(lambda: any(d[2] == "rate_limited" for d in denials(noisy)), "the limit")
        assert run(box, f"{CURL} http://allowed.test https://allowed.test") == ALLOWED * 2
    assert not denials(box, start)


def test_a_typed_url_means_its_site_and_a_bad_rule_leaves_the_policy_in_force(box):
    box.set_policy(allow=["  https://Allowed.test/ \r\n"])
    with pytest.raises(InvalidArgumentError, match=r"allow\[1\] 'api test'"):
        box.set_policy(allow=["blocked.test", "api test"])
    start = log_position(box)
    assert run(box, f"{CURL} https://allowed.test http://allowed.test") == (
        f"{ALLOWED}Sandmesh denied allowed.test:80: no rule allows this host on this port"
        " (port_not_allowed).\n"
    )
    (entry,) = box.egress_log(denied_only=True, after_sequence=start)
    assert (entry.host, entry.port, entry.reason) == ("allowed.test", 80, "port_not_allowed")
