"""Limits on cost and on bad tokens, in the real gateway before a fake controller and worker."""

import contextlib
import http.client
import json
from types import SimpleNamespace

import pytest

from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import ServiceError
from sandmesh_common.rpc import Service
from sandmesh_common.settings import load_settings
from sandmesh_gateway import limits
from sandmesh_gateway.auth import budgets
from sandmesh_gateway.auth.budgets import Budgets
from tests.gateway.api import METHODS, TIMEOUT_SECONDS, Api, Reply, kill
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import fake_controller_and_worker

# A burst is 200 units, or 4 bad tokens.
SMALL = {"cost_per_second": 10, "bad_tokens_per_second": 0.2}
LONG_POLICY = {"allow": [f"host{number}.example.com/{'a' * 1000}" for number in range(1000)]}
SET_POLICY = {"sandboxId": "x", "networkPolicy": LONG_POLICY}
MAX_TRIES = 500


@pytest.fixture(scope="module")
def small():
    with deploy(**SMALL) as running, fake_controller_and_worker(running.settings) as fakes:
        running.controller = fakes[0]
        yield running


@pytest.fixture
def clock(monkeypatch):
    fake_time = SimpleNamespace(now=100.0, monotonic=lambda: fake_time.now)
    monkeypatch.setattr(budgets, "time", fake_time)
    return fake_time


def first_refusal(send) -> Reply:
    replies = (send() for _ in range(MAX_TRIES))
    return next(reply for reply in replies if reply.reason == "RATE_LIMITED")


def retry_seconds(reply: Reply) -> float:
    return float(reply.detail("RetryInfo")["retryDelay"].rstrip("s"))


@contextlib.contextmanager
def connection(deployment, protocol):
    """Yields a function that makes a call with a token, always on the same new connection."""
    settings = deployment.settings
    if protocol == "grpc":
        with contextlib.closing(Api(settings.management_url, settings.data_plane_url)) as api:
            yield lambda token: api.grpc(METHODS["GetIdentity"], token, {})
        return
    client = http.client.HTTPConnection(settings.listen, timeout=TIMEOUT_SECONDS)

    def send(token):
        headers = {"Authorization": f"Bearer {token}"}
        if protocol == "exchange":
            client.request("POST", "/v1/tokens:exchange", json.dumps({"apiKey": token}), headers)
        else:
            client.request("POST", "/v1/sandboxes", b"{}", headers)
        response = client.getresponse()
        return Reply(response.status, json.loads(response.read()), {})

    with contextlib.closing(client):
        yield send


def test_more_keys_give_a_project_no_more_and_others_keep_theirs(small):
    api, noisy, quiet = small.api, small.tenant(), small.tenant()
    (key, first), (_, second) = noisy.add_key(), noisy.add_key()
    session = small.attach(first)

    assert api.grpc(METHODS["SetNetworkPolicy"], first, SET_POLICY).reason == "OK"

    for refused in (api.get("/v1/sandboxes", second), api.grpc(METHODS["GetSandbox"], first, {})):
        assert refused.reason == "RATE_LIMITED"
        assert 0 < retry_seconds(refused) <= limits.BUDGET_SECONDS + 0.001
    assert api.get("/v1/sandboxes", quiet.add_key()[1]).reason == "OK"
    assert kill(api, session).reason == "OK"
    noisy.revoke(key)


def test_many_values_cost_more_than_their_bytes(small):
    api, method = small.api, METHODS["SetNetworkPolicy"]
    for rules, then in ((["a" * 12_000], "OK"), (["a"] * 4000, "RATE_LIMITED")):
        token = small.tenant().admin
        assert api.grpc(method, token, {"networkPolicy": {"allow": rules}}).reason == "OK"
        assert api.get("/v1/sandboxes", token).reason == then


def test_a_call_that_is_not_allowed_costs_only_its_sender(small):
    api, tenant = small.api, small.tenant()
    reader, other = tenant.add_key(["SCOPE_READ"])[1], tenant.add_key()[1]
    method = METHODS["SetNetworkPolicy"]

    assert api.grpc(method, reader, SET_POLICY).reason == "MISSING_SCOPE"
    first_refusal(lambda: api.grpc(method, reader, SET_POLICY))
    assert api.get("/v1/sandboxes", other).reason == "OK"


def test_a_member_cannot_use_up_the_admins_budget(small):
    tenant = small.tenant()
    member = tenant.add_user("member", "ROLE_MEMBER")

    first_refusal(lambda: small.api.get("/v1/sandboxes", member))
    assert small.api.get("/v1/sandboxes", tenant.admin).reason == "OK"


def test_the_values_of_a_command_are_paid_for(small):
    session_id, token = small.attach(small.tenant().admin, kind="SESSION_KIND_SANDBOX")
    request = {"sessionId": session_id, "process": {"argv": ["a"] * 40_000}}

    reasons = [small.api.grpc(METHODS["RunProcess"], token, request).reason for _ in range(2)]
    assert reasons == ["OK", "RATE_LIMITED"]


def test_a_port_request_that_is_not_allowed_is_refused_before_the_projects_budget(small):
    tenant = small.tenant()
    session_id, token = small.attach(tenant.admin, kind="SESSION_KIND_SANDBOX")
    port_id, port_token = small.attach(tenant.admin, kind="SESSION_KIND_PORT", port=80)
    reader = tenant.add_key(["SCOPE_READ"])[1]
    costly = {"sessionId": session_id, "process": {"argv": ["a"] * 40_000}}
    assert small.api.grpc(METHODS["RunProcess"], token, costly).reason == "OK"

    def reason(session, bearer):
        return small.api.get(f"/v1/sessions/{session}/http/", bearer, plane="data").reason

    assert reason(port_id, reader) == "WRONG_TOKEN_KIND"
    assert reason(session_id, port_token) == "PERMISSION_DENIED"
    assert reason(port_id, port_token) == "RATE_LIMITED"


def test_a_connection_is_served_again_once_a_new_token_of_its_succeeds(small):
    tenant = small.tenant()
    first, second = tenant.add_key()[1], tenant.add_key()[1]

    with connection(small, "grpc") as send:
        first_refusal(lambda: send(f"{first[:-20]}{'A' * 20}"))
        wait_until(lambda: send(first).reason == "OK")
        assert send(second).reason == "OK"


def test_a_large_answer_is_paid_for(small):
    token = small.tenant().admin
    small.controller.answer("GetSandbox", Sandbox(network_policy=LONG_POLICY))

    assert small.api.get("/v1/sandboxes/x", token).reason == "OK"
    assert small.api.get("/v1/sandboxes/x", token).reason == "RATE_LIMITED"


def test_a_json_request_that_costs_more_than_a_whole_burst_is_admitted(small):
    path, token = "/v1/sandboxes/x:setNetworkPolicy", small.tenant().admin

    assert small.api.post(path, token, {"networkPolicy": LONG_POLICY}).reason == "OK"
    assert small.api.post(path, token, {"networkPolicy": LONG_POLICY}).reason == "RATE_LIMITED"


def test_the_bytes_of_an_upload_cost_nothing(small):
    method, token = METHODS["WriteUpload"], small.tenant().admin
    request = method.request_type(data=bytes(2 << 20)).SerializeToString()

    assert [small.api.grpc(method, token, request).reason for _ in range(3)] == ["OK"] * 3


def test_the_data_plane_has_a_budget_for_all_of_a_projects_sessions(small):
    token = small.tenant().admin
    sessions = iter([small.attach(token) for _ in range(10)] * MAX_TRIES)

    assert "budget" in first_refusal(lambda: kill(small.api, next(sessions))).body["message"]


@pytest.mark.parametrize("protocol", ["grpc", "json"])
def test_a_flood_of_bad_tokens_is_refused_and_locks_nobody_out(small, protocol):
    tenant = small.tenant()
    known, unseen = tenant.admin, tenant.add_key()[1]
    expired = small.resign(known, exp=1)
    small.api.get("/v1/identity", known)

    with connection(small, protocol) as flood, connection(small, protocol) as neighbour:
        refusal = first_refusal(lambda: flood(f"{known[:-20]}{'A' * 20}"))
        assert retry_seconds(refusal) == limits.SHED_SECONDS

        # No signature is checked now, or this would be `TOKEN_EXPIRED`.
        assert flood(expired).body == refusal.body
        assert flood(known).reason == "OK"
        assert neighbour(expired).reason == "TOKEN_EXPIRED"
        assert neighbour(unseen).reason == "OK"


def test_a_flood_of_wrong_keys_stops_short_of_the_token_service(small):
    key, _ = small.tenant().add_key()

    def exchanges():
        return small.log(Service.TOKENS).count("ExchangeApiKey")

    with connection(small, "exchange") as flood:
        first_refusal(lambda: flood("smk_wrong"))
        before = exchanges()
        assert {flood("smk_wrong").reason for _ in range(20)} == {"RATE_LIMITED"}
        assert exchanges() <= before + 1
    assert small.api.exchange(key["secret"]).reason == "OK"


def test_waiting_as_long_as_a_refusal_says_is_enough_and_a_debt_is_bounded(clock):
    budget = Budgets(per_second=10)
    budget.take("a", 1e9)

    with pytest.raises(ServiceError) as refusal:
        budget.require("a")
    assert refusal.value.retry_after == pytest.approx(limits.BUDGET_SECONDS, abs=0.01)
    clock.now += refusal.value.retry_after
    budget.require("a")


@pytest.mark.parametrize(
    "calls",
    [
        {"CreateSandbox": 100, "WaitOperation": 200, "GetSandbox": 100, "DeleteSandbox": 100},
        {"ForkSandbox": 100, "WaitOperation": 100, "DeleteSandbox": 100},
        {"RunProcess": 250, "ReadOutput": 250, "SignalProcess": 700},
        {"WriteFile": 2000, "ReadFile": 2000},
    ],
)
def test_the_default_budget_admits_ordinary_heavy_use_in_one_instant(clock, calls):
    budget = Budgets(load_settings({}).project_budget)

    for name, count in calls.items():
        size = budgets.size_cost(METHODS[name], size=2000, values=20 * (name == "CreateSandbox"))
        for _ in range(count):
            budget.take("a", budgets.base_cost(METHODS[name]) + size)


@pytest.mark.parametrize(
    ("given", "budget"),
    [
        ({"SANDMESH_REQUESTS_PER_SECOND": "10"}, 250),
        ({"SANDMESH_REQUESTS_PER_SECOND": "8000"}, 2000),
        ({"SANDMESH_REQUESTS_PER_SECOND": "8000", "SANDMESH_COST_PER_SECOND": "100"}, 100),
    ],
)
def test_raising_the_request_rate_raises_the_budget_unless_that_is_set(given, budget):
    assert load_settings(given).project_budget == budget


def test_the_only_project_has_no_budget_until_there_is_a_second():
    with deploy() as alone, fake_controller_and_worker(alone.settings):
        settings = alone.settings
        with contextlib.closing(Api(settings.management_url, settings.data_plane_url)) as api:

            def send():
                return api.grpc(METHODS["SetNetworkPolicy"], alone.operator, SET_POLICY)

            # Twice a burst.
            assert {send().reason for _ in range(16)} == {"OK"}
            alone.tenant()
            assert first_refusal(send)
