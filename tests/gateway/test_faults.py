"""Start-up, restarts, tight limits, and a token service that is away."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sandmesh_checks.harness.stack import is_alive
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service
from sandmesh_common.service_main import EXIT_CONFIGURATION
from sandmesh_common.settings import load_settings
from sandmesh_common.settings.gateway import split_listen
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.envoy import config
from sandmesh_gateway.methods import Plane
from sandmesh_tokens.limits import REVOCATIONS_PER_MESSAGE
from tests.gateway.api import METHODS, failure, kill, open_output
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import fake_controller_and_worker, stay_open


def envoy_pid(deployment):
    pid = deployment.processes[Service.GATEWAY].pid
    [child] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(child)


def answers(api):
    try:
        return api.get("/healthz").status == 200
    except (OSError, AssertionError):
        return False


@pytest.fixture(scope="module")
def tight():
    settings = {
        "requests_per_second": 10,
        "max_open_calls": 2,
        "revocation_stale_seconds": 5,
        "attachment_token_seconds": 4,
    }
    with deploy(**settings) as running, fake_controller_and_worker(running.settings) as fakes:
        fakes[1].scripts["ReadOutput"] = stay_open
        yield running


def test_a_second_gateway_cannot_share_a_port(deployment):
    with deploy(start=False, data_listen=deployment.settings.listen) as second:
        second.spawn(Service.GATEWAY)

        assert second.processes[Service.GATEWAY].wait(60) == EXIT_CONFIGURATION
        [line] = second.log(Service.GATEWAY).splitlines()
    assert f"{deployment.settings.listen} is in use" in line
    assert "SANDMESH_DATA_LISTEN" in line
    with pytest.raises(OSError, match="in use"):
        socket.create_server(split_listen(deployment.settings.listen), reuse_port=True)


def test_envoy_is_unprivileged_and_is_started_again(deployment, api):
    pid = envoy_pid(deployment)
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert set(status["Uid"] + status["Gid"]) == {str(deployment.settings.gateway_uid)}
    assert int(status["CapEff"][0], 16) == 0

    os.kill(pid, signal.SIGKILL)

    wait_until(lambda: not is_alive(pid) and answers(api))
    wait_until(lambda: health_of(api) == "SERVING")


def health_of(api):
    stub = health_pb2_grpc.HealthStub(api.channels[Plane.MANAGEMENT])
    answer = stub.Check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
    return answer.ServingStatus.Name(answer.status)


def test_streams_and_tokens_ride_out_a_restart_of_the_token_service(
    deployment, api, worker, tenant
):
    key, token = tenant.add_key()
    session = deployment.attach(token)
    worker.scripts["ReadOutput"] = stay_open

    with open_output(api, session) as stream:
        stream.readline()
        deployment.stop(Service.TOKENS)
        assert api.get("/v1/sandboxes", token).reason == "OK"
        assert kill(api, session).reason == "OK"
        assert not worker.calls[0].ended.is_set()

        deployment.start(Service.TOKENS)
        tenant.revoke(key)
        [last] = map(json.loads, stream)

    assert failure(last["error"]).reason == "TOKEN_REVOKED"


def test_a_gateway_is_healthy_only_once_it_knows_every_revocation():
    with deploy() as deployment:
        api, tenant = deployment.api, deployment.tenant()
        key, token = tenant.add_key()
        filler = [(f"ses_{n}",) for n in range(2 * REVOCATIONS_PER_MESSAGE)]
        deployment.sql(
            "INSERT INTO revocations (target, forget_time) VALUES (?, 1e10)", many=filler
        )
        tenant.revoke(key)
        envoy = envoy_pid(deployment)
        deployment.stop(Service.GATEWAY)
        wait_until(lambda: not is_alive(envoy), "Envoy to end with its gateway")
        assert deployment.stop(Service.TOKENS, signal.SIGTERM) == 0

        deployment.spawn(Service.GATEWAY)
        assert health_of(api) == "NOT_SERVING"
        assert not deployment.is_healthy(Service.GATEWAY)
        assert api.get("/v1/identity", token).reason == "UNAVAILABLE"
        deployment.start(Service.TOKENS)
        wait_until(lambda: deployment.is_healthy(Service.GATEWAY))

        assert api.get("/v1/identity", token).reason == "TOKEN_REVOKED"
        assert api.get("/v1/identity", tenant.admin).reason == "OK"

        # Envoy has no connection to the data plane's proxy yet, and now cannot make one.
        config.grpc_socket(deployment.settings.run_dir / "gateway", Plane.DATA).unlink()
        session = deployment.attach(tenant.admin)
        over_grpc = api.grpc(METHODS["KillProcess"], session[1], {"session_id": session[0]})
        for reply in (kill(api, session), over_grpc):
            assert reply.reason == "UNAVAILABLE"
            assert reply.detail("RetryInfo")
        assert deployment.stop(Service.GATEWAY, signal.SIGTERM) == 0


def test_a_silent_token_service_closes_the_gateway_until_it_is_back(tight):
    api, token = tight.api, tight.tenant().admin
    tokens = tight.processes[Service.TOKENS]

    with open_output(api, tight.attach(token)) as stream:
        stream.readline()
        tokens.send_signal(signal.SIGSTOP)
        try:
            [last] = map(json.loads, stream)
            assert failure(last["error"]).reason == "UNAVAILABLE"
            assert api.get("/v1/sandboxes", token).reason == "UNAVAILABLE"
            assert api.grpc(METHODS["ListSandboxes"], token, {}).reason == "UNAVAILABLE"
            assert api.get("/healthz").status == 503
            assert health_of(api) == "NOT_SERVING"
        finally:
            tokens.send_signal(signal.SIGCONT)

    wait_until(lambda: health_of(api) == "SERVING")
    assert api.get("/v1/sandboxes", token).reason == "OK"


def test_a_stream_outlives_its_token_but_not_a_revocation(tight):
    api, tenant = tight.api, tight.tenant()
    key, token = tenant.add_key()
    session = tight.attach(token)

    with open_output(api, session) as stream:
        stream.readline()
        wait_until(lambda: kill(api, session).reason == "TOKEN_EXPIRED", interval=0.25)
        tenant.revoke(key)
        [last] = map(json.loads, stream)

    assert failure(last["error"]).reason == "TOKEN_REVOKED"


@pytest.mark.parametrize("path", ["/v1/sandboxes", "/v1/sandboxes?typo=1"])
def test_one_credential_is_rate_limited_and_its_neighbour_is_not(tight, path):
    api, tenant = tight.api, tight.tenant()
    token = tenant.add_key()[1]

    replies = (api.get(path, token) for _ in range(2000))
    limited = next(reply for reply in replies if reply.status == 429)

    assert limited.reason == "RATE_LIMITED"
    assert 0 < float(limited.detail("RetryInfo")["retryDelay"].rstrip("s")) <= 0.102
    assert api.get("/v1/sandboxes", tenant.admin).reason == "OK"
    wait_until(lambda: api.get("/v1/sandboxes", token).reason == "OK")


def test_waiting_as_long_as_retry_info_says_is_enough():
    rates = RateLimiter(per_second=3)
    for _ in range(6):
        rates.take("a", now=100)

    with pytest.raises(Exception, match="slow down") as refusal:
        rates.take("a", now=100)

    rates.take("a", now=100 + refusal.value.retry_after)


def test_a_credential_may_hold_only_so_many_calls_open(tight):
    api, token = tight.api, tight.tenant().admin

    with open_output(api, tight.attach(token)) as first:
        with open_output(api, tight.attach(token)) as second:
            assert first.readline() == second.readline()
            assert "calls open" in api.get("/v1/sandboxes", token).body["message"]
        wait_until(lambda: api.get("/v1/sandboxes", token).reason == "OK")


@pytest.mark.parametrize(
    ("listen", "url"),
    [
        (" LocalHost:8000 ", "http://127.0.0.1:8000"),
        ("http://127.0.0.1:8000/", "http://127.0.0.1:8000"),
        ("0.0.0.0:8000", "http://127.0.0.1:8000"),
        ("[::]:8000", "http://[::1]:8000"),
    ],
)
def test_a_listener_gives_a_url_that_clients_can_use(tmp_path, listen, url):
    environment = {"SANDMESH_HOME": str(tmp_path), "SANDMESH_LISTEN": listen}
    assert load_settings(environment).management_url == url


@pytest.mark.parametrize("listen", ["7070", "example.com:80", "127.0.0.1:0", "127.0.0.1:70000"])
def test_a_bad_listener_is_named(tmp_path, listen):
    with pytest.raises(StartupError, match="SANDMESH_LISTEN: "):
        load_settings({"SANDMESH_HOME": str(tmp_path), "SANDMESH_LISTEN": listen})
