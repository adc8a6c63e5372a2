"""Audit entries outlive a real gateway that is killed. Its controller and worker are fakes."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sandmesh.v1.audit_pb2 import AuditEntry
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.rpc import Service
from sandmesh_gateway import limits
from sandmesh_gateway.audit.spool import Spool
from tests.gateway.api import METHODS
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import fake_controller_and_worker

# More than any test sends, and so a bound on its loops.
MAX_CALLS = 1500


@contextlib.contextmanager
def deploy_with_fakes(**settings):
    with deploy(**settings) as running, fake_controller_and_worker(running.settings) as fakes:
        running.controller, running.worker = fakes
        running.session = running.attach(running.operator, kind="SESSION_KIND_SANDBOX")
        yield running


@pytest.fixture(scope="module")
def running():
    with deploy_with_fakes() as deployment:
        yield deployment


@contextlib.contextmanager
def stalled(deployment, service):
    deployment.processes[service].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        deployment.processes[service].send_signal(signal.SIGCONT)


def is_acknowledged(deployment, name, request_id):
    token, request = deployment.operator, {}
    if name == "RunProcess":
        token, request = deployment.session[1], {"sessionId": deployment.session[0]}
    call = deployment.api.start(
        METHODS[name], token, request, metadata=[("x-request-id", request_id)]
    )
    try:
        next(call)
    except grpc.RpcError:
        return False
    return True


def stored(deployment, prefix):
    """The request id and outcome of each entry in the database."""
    rows = deployment.sql("SELECT entry FROM audit_entries")
    entries = (AuditEntry.FromString(bytes(row[0])) for row in rows)
    return [(e.request_id, e.outcome) for e in entries if e.request_id.startswith(prefix)]


def restart_gateway(deployment):
    deployment.start(Service.GATEWAY)
    # It sends its backlog first.
    wait_until(lambda: deployment.api.get("/v1/auditEntries", deployment.operator).status == 200)
    for channel in deployment.api.channels.values():
        grpc.channel_ready_future(channel).result(60)


@pytest.mark.parametrize("tokens", ["serving", "stalled"])
def test_what_was_acknowledged_is_in_the_log_after_a_kill_in_a_burst(running, tokens):
    acknowledged, numbers = [], iter(range(MAX_CALLS))

    def send(name):
        for number in numbers:
            if not is_acknowledged(running, name, f"{tokens}-{number}"):
                return
            acknowledged.append(f"{tokens}-{number}")

    with contextlib.ExitStack() as undo:
        if tokens == "stalled":
            undo.enter_context(stalled(running, Service.TOKENS))
        threads = undo.enter_context(ThreadPoolExecutor(8))
        senders = threads.map(send, ["CreateSandbox", "RunProcess"] * 4)
        wait_until(lambda: len(acknowledged) >= 100, "the burst")
        running.stop(Service.GATEWAY)
        list(senders)
    restart_gateway(running)

    found = stored(running, tokens)
    assert {(request_id, "OK") for request_id in acknowledged} <= set(found)
    assert len(found) == len(dict(found))


def test_a_command_that_had_no_answer_yet_is_in_the_log_as_unknown(running):
    running.worker.calls.clear()
    running.worker.scripts["RunProcess"] = lambda call: iter(call.ended.wait, True)
    with ThreadPoolExecutor(1) as thread:
        answered = thread.submit(is_acknowledged, running, "RunProcess", "unanswered")
        wait_until(lambda: running.worker.received("RunProcess"), "the worker to have it")
        running.stop(Service.GATEWAY)
        assert not answered.result()
    running.worker.scripts.clear()
    restart_gateway(running)

    assert stored(running, "unanswered") == [("unanswered", "UNKNOWN")]


def test_what_was_sent_leaves_the_spool(running):
    assert is_acknowledged(running, "CreateSandbox", "sent")
    assert running.stop(Service.GATEWAY, signal.SIGTERM) == 0

    with contextlib.closing(Spool(running.home / "gateway/audit.db")) as spool:
        assert spool.open() == []
    assert stored(running, "sent") == [("sent", "OK")]
    restart_gateway(running)


def test_a_mutation_can_wait_for_the_commit_and_is_answered_even_without_one():
    with deploy_with_fakes(audit_commit_seconds=5) as pod:
        for number in range(5):
            assert is_acknowledged(pod, "CreateSandbox", f"pod-{number}")
            assert (f"pod-{number}", "OK") in stored(pod, "pod")
        with stalled(pod, Service.TOKENS):
            assert is_acknowledged(pod, "RunProcess", "command")
            assert "held back" not in pod.log(Service.GATEWAY)
        pod.stop(Service.TOKENS)
        assert is_acknowledged(pod, "DeleteSandbox", "delete")


def test_without_a_spool_a_call_waits_for_the_commit(running):
    running.stop(Service.GATEWAY)
    folder = running.home / "gateway"
    shutil.rmtree(folder)
    folder.write_text("not a folder")
    restart_gateway(running)
    start = len(running.log(Service.GATEWAY))
    try:
        for name in ("DeleteSandbox", "RunProcess"):
            assert is_acknowledged(running, name, f"unspooled-{name}")
            is_stored = (f"unspooled-{name}", "OK") in stored(running, "unspooled")
            # On a busy disk, the commit can outlast the gateway's wait.
            assert is_stored or "no answer in time" in running.log(Service.GATEWAY)[start:]
        assert "cannot be spooled" in running.log(Service.GATEWAY)
    finally:
        running.stop(Service.GATEWAY)
        folder.unlink()
        restart_gateway(running)


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_spool_opens_and_takes_entries_on_a_full_disk_until_its_reserve_is_used(small_disk):
    with contextlib.closing(Spool(small_disk / "audit.db")) as spool:
        spool.open()
    with (small_disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(small_disk).free)

    with contextlib.closing(Spool(small_disk / "audit.db")) as spool:
        spool.open()
        kept = list(itertools.takewhile(lambda key: spool.put(key, bytes(380)), range(1, 50_000)))
        assert 9000 < len(kept) < 20_000
        spool.remove(kept[: limits.AUDIT_BATCH_ENTRIES])
        assert spool.put(50_000, b"more")
    with contextlib.closing(Spool(small_disk / "audit.db")) as spool:
        assert [key for key, _ in spool.open()] == [*kept[limits.AUDIT_BATCH_ENTRIES :], 50_000]


def test_a_spool_is_bounded(tmp_path):
    with contextlib.closing(Spool(tmp_path / "audit.db")) as spool:
        spool.open()
        assert not all(spool.put(key, bytes(1 << 20)) for key in range(1, 100))
    assert (tmp_path / "audit.db").stat().st_size <= limits.MAX_AUDIT_SPOOL_BYTES


def test_a_damaged_spool_is_replaced(tmp_path):
    (tmp_path / "audit.db").write_bytes(b"damaged" * 1000)

    with contextlib.closing(Spool(tmp_path / "audit.db")) as spool:
        assert spool.open() == []
        assert spool.put(1, b"entry")
