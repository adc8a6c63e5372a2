"""Two token services on one PostgreSQL, each with a gateway of its own."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.keyring import Keyring
from sandmesh_common.rpc import Service
from sandmesh_tokens import limits
from tests.gateway.api import PASSWORD
from tests.gateway.deployment import deploy
from tests.support.postgres import shared_settings

ROTATE = "/v1/signingKeys:rotate"


@pytest.fixture(scope="module")
def pair(server, tmp_path_factory):
    shared = shared_settings(server.new_database(), tmp_path_factory.mktemp("keys"))
    with (
        deploy(backend=None, **shared) as first,
        deploy(backend=None, start=False, **shared) as second,
    ):
        second.start(Service.TOKENS, Service.GATEWAY)
        yield first, second


def identity(deployment, token):
    return deployment.api.get("/v1/identity", token).reason


def test_a_revocation_is_in_force_at_every_gateway_when_it_returns(pair):
    first, second = pair
    tenant = first.tenant()
    for _ in range(5):
        key, token = tenant.add_key()
        assert identity(second, token) == "OK"
        tenant.revoke(key)
        assert identity(second, token) == "TOKEN_REVOKED"


def test_every_replica_signs_with_a_new_key_when_its_rotation_returns(pair):
    first, second = pair
    secret = first.tenant().add_key()[0]["secret"]
    for revoke in (False, True, False, True):
        keys = first.api.post(ROTATE, first.operator, {"revokePrevious": revoke})["keys"]
        token = second.api.exchange(secret)["accessToken"]
        assert jwt.get_unverified_header(token)["kid"] == keys[0]["kid"]
        assert (identity(first, token), identity(second, token)) == ("OK", "OK")
        first.operator = first.login_operator()


def test_failed_logins_add_up_across_replicas(pair):
    tenant = pair[0].tenant()
    for replica in (pair * 3)[: limits.FREE_FAILURES_PER_ADDRESS]:
        assert replica.api.login(tenant.name, "admin", "wrong").reason == "UNAUTHENTICATED"

    assert pair[0].sql("SELECT max(number) FROM failures") == [(limits.FREE_FAILURES_PER_ADDRESS,)]
    # The first wait is one second, which a loaded machine may take to ask again.
    pair[0].sql("UPDATE failures SET time = time + 60")
    for replica in pair:
        assert replica.api.login(tenant.name, "admin").reason == "RATE_LIMITED"


def test_a_request_that_is_repeated_at_another_replica_gets_its_first_answer(pair):
    tenant = pair[0].tenant()

    def create(replica):
        body = {"scopes": ["SCOPE_READ"]}
        return replica.api.post("/v1/apiKeys?requestId=one", tenant.admin, body)["secret"]

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(create, pair * 2))) == 1


def test_a_dump_has_no_signing_key_or_credential(pair, server):
    first = pair[0]
    secret = first.tenant().add_key()[0]["secret"]
    [(key_id, sealed)] = first.sql(
        "SELECT id, sealed_private_key FROM signing_keys WHERE forget_time IS NULL"
    )
    private = Keyring(first.settings.tokens_key_file).open(sealed, key_id)

    dump = server.dump(first.settings.database_url)

    assert sealed.hex() in dump
    texts = [form for text in (secret, PASSWORD) for form in (text, text.encode().hex())]
    assert [each for each in (private.hex(), *texts) if each in dump] == []


def test_tokens_work_during_an_outage_and_revocation_resumes_after_it(pair, server):
    first, second = pair
    tenant = first.tenant()
    key, token = tenant.add_key()

    server.stop()
    try:
        refused = first.api.exchange(key["secret"])
        assert (refused.reason, bool(refused.detail("RetryInfo"))) == ("UNAVAILABLE", True)
        assert first.attach(token)[1]
    finally:
        server.start()

    for replica in pair:
        wait_until(lambda: identity(replica, token) == "OK")  # noqa: B023
    tenant.revoke(key)
    wait_until(lambda: identity(second, token) == "TOKEN_REVOKED")


def test_a_killed_replica_is_not_waited_for(pair):
    first, second = pair
    second.stop(Service.TOKENS, signal.SIGKILL)
    holders = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
    wait_until(lambda: first.sql(holders) == [(1,)])
    tenant = first.tenant()
    key, token = tenant.add_key()

    tenant.revoke(key)

    assert identity(first, token) == "TOKEN_REVOKED"
    second.start(Service.TOKENS)
    wait_until(lambda: identity(second, token) == "TOKEN_REVOKED")
