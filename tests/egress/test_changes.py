"""Policy changes, reused slots, wakes, limits and restarts."""

import contextlib
import json
import signal
import socket
import subprocess

import grpc
import pytest

from sandmesh.v1.network_pb2 import SecretAttachment
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.internal.v1 import egress_pb2
from sandmesh_egress.kernel.ruleset import table_name
from sandmesh_egress.sandboxes.state import node_folder
from tests.egress.far_end import ALLOWED, BLOCKED, NODE, SECOND
from tests.egress.guest import echoes

UDP = socket.SOCK_DGRAM


def test_removing_a_rule_resets_its_flows_and_spares_the_others(node, far):
    guest = node.sandbox("db.test:22", "git.test:22", f"{BLOCKED}:22", f"{BLOCKED}:22 udp")
    neighbour = node.sandbox(f"{ALLOWED}:22")
    guest.resolve("db.test"), guest.resolve("git.test")
    revoked = [guest.connect(ALLOWED, 22), guest.connect(BLOCKED, 22)]
    datagrams = guest.connect(BLOCKED, 22, UDP)
    kept = [guest.connect(SECOND, 22), neighbour.connect(ALLOWED, 22)]
    assert all(map(echoes, [*revoked, datagrams, *kept]))

    node.enforce(guest, "git.test:22", revision=2)
    far.reached()
    for connection in revoked:
        # It has sent nothing since, as in a download.
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    with pytest.raises(ConnectionRefusedError):
        echoes(datagrams)
    assert not guest.reaches(ALLOWED, 22)
    assert far.reached() == set()
    assert all(map(echoes, kept))
    assert node.enforced()[guest.id] == 2


def test_removing_a_rule_resets_its_connections_at_the_proxy(node, far):
    guest = node.sandbox("db.test:5432 http", "git.test:22 http")
    revoked, kept = guest.connect(ALLOWED, 5432), guest.connect(SECOND, 22)
    assert guest.resolve("git.test") == [SECOND]
    node.enforce(guest, "git.test:22 http", revision=2)
    with pytest.raises(ConnectionResetError):
        revoked.recv(1)
    kept.sendall(b"GET / HTTP/1.1\r\nHost: blocked.test:22\r\n\r\n")
    assert kept.recv(12) == b"HTTP/1.1 403"


def test_a_bad_rule_is_refused_and_the_old_policy_stays(node):
    guest = node.sandbox(f"{ALLOWED}:22")
    with pytest.raises(grpc.RpcError, match=r"allow\[1\]") as refusal:
        node.enforce(guest, f"{BLOCKED}:22", 'x"; flush ruleset', revision=2)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert guest.reaches(ALLOWED, 22)
    assert not guest.reaches(BLOCKED, 22)


@pytest.mark.parametrize(
    "change", [{"interface": "eth0"}, {"address": "1.2.3.4 accept"}, {"sandbox_id": "../slots.key"}]
)
def test_a_malformed_request_enforces_nothing(node, change):
    request = egress_pb2.EnforceRequest(slot=node.guest().slot.to_proto(), sandbox_id="sbx_a")
    for name, value in change.items():
        setattr(request if name == "sandbox_id" else request.slot, name, value)
    with pytest.raises(grpc.RpcError) as refusal:
        node.egress.Enforce(request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert node.enforced() == {}


def test_a_slot_given_to_another_sandbox_keeps_no_flow_or_pin(node, far):
    guest = node.sandbox("db.test:22")
    guest.resolve("db.test")
    connection = guest.connect(ALLOWED, 22)
    assert echoes(connection)

    guest.id = "sbx_successor"
    node.enforce(guest, "db.test:22")
    far.reached()
    with pytest.raises(ConnectionResetError):
        echoes(connection)
    assert not guest.reaches(ALLOWED, 22)
    assert far.reached() == set()


def test_a_new_slot_inherits_nothing_from_one_that_was_never_released(node, far):
    old = node.sandbox(f"{ALLOWED}:22")
    assert old.reaches(ALLOWED, 22)
    # Stopped, so that it cannot notice the old slot go.
    node.service.send_signal(signal.SIGSTOP)
    try:
        node.remove(old, tell_egress=False)
        new = next(g for g in (node.guest() for _ in range(9)) if g.slot.index == old.slot.index)
        far.reached()
        new.attempt(ALLOWED, 22)
        assert far.reached() == set()
    finally:
        node.service.send_signal(signal.SIGCONT)
    node.enforce(new, f"{SECOND}:22")
    assert new.reaches(SECOND, 22)
    assert not new.reaches(ALLOWED, 22)


def test_a_released_slot_passes_nothing_and_leaves_no_rule(node, far):
    guest = node.sandbox("db.test:22", f"{SECOND}:22")
    guest.resolve("db.test")
    connection = guest.connect(ALLOWED, 22)
    assert echoes(connection)
    for _ in range(2):
        node.egress.Release(egress_pb2.ReleaseRequest(slot_index=guest.slot.index))
    far.reached()
    connection.send(b"more")
    guest.attempt(SECOND, 22)
    assert far.reached() == set()

    rules = node.namespace.run("nft list ruleset")
    assert [text for text in (ALLOWED, SECOND, "slot_", "ranges_") if text in rules] == []
    assert f"src={guest.slot.address} " not in node.namespace.run("cat /proc/net/nf_conntrack")


def test_a_wake_keeps_the_log_and_the_pins_that_the_policy_still_allows(node, far):
    before = node.sandbox("db.test:22", "git.test:22")
    before.resolve("db.test"), before.resolve("git.test"), before.resolve("blocked.test")
    state, history = node.export(before), node.log(before)
    node.remove(before)
    assert node.log(before) == history
    node.egress.Forget(egress_pb2.ForgetRequest(sandbox_id=before.id))
    assert node.log(before) == []

    woken, fork = node.guest(before.id), node.guest()
    for guest in (woken, fork):
        node.enforce(guest, "db.test:22", state=state)
    assert (node.log(woken), node.log(fork)) == (history, [])
    for guest in (woken, fork):
        assert not guest.reaches(SECOND, 22)
        assert guest.reaches(ALLOWED, 22)
    assert far.reached() == {ALLOWED}


def test_imported_pins_are_vetted_again(node):
    state = {
        "version": 1,
        "sandbox_id": "",
        "log": [],
        "pins": [["db.test", {NODE: 9, ALLOWED: 9}]],
    }
    guest = node.sandbox("db.test:22", state=json.dumps(state).encode())
    assert [list(pins) for _, pins in json.loads(node.export(guest))["pins"]] == [[ALLOWED]]


@pytest.mark.parametrize(
    ("state", "words"), [(b'{"version": 2}', "newer"), (b'{"version": 1, "pins": [7]}', "damaged")]
)
def test_state_that_cannot_be_read_is_refused(node, state, words):
    with pytest.raises(grpc.RpcError, match=words):
        node.sandbox("db.test", state=state)
    assert node.enforced() == {}


def test_open_connections_are_limited_for_each_sandbox(node):
    guest, neighbour = node.sandbox(f"{ALLOWED}:22"), node.sandbox(f"{ALLOWED}:22")
    held = [guest.connect(ALLOWED, 22) for _ in range(node.settings.egress_max_connections)]
    assert not guest.reaches(ALLOWED, 22)
    assert node.denials(guest) == [(ALLOWED, 22, "rate_limited")]
    assert neighbour.reaches(ALLOWED, 22)
    assert echoes(held[0])

    for connection in held:
        connection.close()
    wait_until(lambda: guest.reaches(ALLOWED, 22), "a connection to be admitted")


def test_a_flood_of_new_flows_is_limited_and_spares_the_neighbour(node):
    guest, neighbour = node.sandbox(), node.sandbox(f"{ALLOWED}:22")
    flood = guest.open(UDP)
    for port in range(1000, 3000):
        flood.sendto(b"", (BLOCKED, port))
    assert neighbour.reaches(ALLOWED, 22)

    def is_limited() -> bool:
        for port in range(3000, 3100):
            flood.sendto(b"", (BLOCKED, port))
        return "rate_limited" in {reason for _, _, reason in node.denials(guest)}

    wait_until(is_limited)
    assert node.denials(neighbour) == []


def test_policy_outlives_a_killed_service_and_nothing_is_granted_meanwhile(node, far):
    secret = egress_pb2.Credential(
        attachment=SecretAttachment(secret="key"),
        hosts=["git.test"],
        header="Authorization",
        value="hunter2-hunter2",
    )
    guest = node.sandbox("db.test:22", "git.test:22,443", "blocked.test:22", credentials=[secret])
    guest.resolve("db.test"), guest.resolve("blocked.test"), guest.resolve("other.test")
    live, doomed = guest.connect(ALLOWED, 22), guest.connect(BLOCKED, 22)
    forgotten = node.sandbox(f"{BLOCKED}:22")
    unrecorded = forgotten.connect(BLOCKED, 22)
    assert all(map(echoes, (live, doomed, unrecorded)))
    history = node.log(guest)
    listeners = node.namespace.run("ss -Htln").split()
    node.stop(signal.SIGKILL)
    far.reached()

    assert echoes(live)
    assert guest.reaches(ALLOWED, 22)
    with pytest.raises(ConnectionRefusedError):
        guest.resolve("git.test")
    assert not guest.reaches(SECOND, 22)
    assert far.reached() == {ALLOWED}
    wait_until(lambda: not node.namespace.run("ss -Htln"), "Envoy to end with its service")
    with contextlib.ExitStack() as squatters:
        for port in (int(word.split(":")[1]) for word in listeners if word.startswith("127.")):
            squatter = squatters.enter_context(node.namespace.open())
            squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):
                squatter.bind(("0.0.0.0", port))
                squatter.listen()
        assert not guest.reaches(SECOND, 443)
    folders = [str(node.settings.home), str(node.settings.run_dir)]
    assert subprocess.run(["grep", "-rqsF", "-D", "skip", secret.value, *folders]).returncode

    (node_folder(node.settings) / str(forgotten.slot.index)).write_bytes(b"damaged")
    node.start(SANDMESH_EGRESS_DENY=f"blocked.test, {SECOND}:5432")
    assert node.enforced() == {guest.id: 1}
    assert node.log(guest) == history
    assert echoes(live)
    assert guest.reaches(ALLOWED, 22)
    assert guest.resolve("git.test") == [SECOND]
    assert guest.reaches(SECOND, 22)
    # The operator's new rule binds sandboxes that were already running.
    with pytest.raises(ConnectionResetError):
        doomed.recv(1)
    assert guest.resolve("blocked.test") == "NXDOMAIN"

    # A slot whose record was lost starts afresh, without the flows that it had.
    node.enforce(forgotten, revision=2)
    with pytest.raises(ConnectionResetError):
        echoes(unrecorded)

    assert node.stop() == 0
    assert echoes(live)


@pytest.mark.parametrize("what", ["ruleset", "ruleset ip", "table ip {}", "table netdev {}"])
def test_a_flush_closes_every_slot_until_the_rules_are_back(node, far, what):
    guest = node.sandbox(f"{ALLOWED}:22")
    assert guest.reaches(ALLOWED, 22)
    with node.namespace.open(UDP) as service:
        service.bind(("0.0.0.0", 22))
        service.setblocking(False)
        node.service.send_signal(signal.SIGSTOP)
        try:
            node.namespace.run("nft flush " + what.format(table_name(node.settings)))
            far.reached()
            for address in (BLOCKED, ALLOWED, NODE):
                guest.attempt(address, 22)
            assert far.reached() == set()
            with pytest.raises(BlockingIOError):
                service.recv(1)
        finally:
            node.service.send_signal(signal.SIGCONT)

    assert guest.reaches(ALLOWED, 22)
    assert not guest.reaches(BLOCKED, 22)
