"""Exchange, login, the first credentials, rotation, and what is stored."""

import datetime
import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import jwt
import pytest

from sandmesh_common.database import schema_differences
from sandmesh_common.internal.v1.authority_pb2 import BootstrapRequest
from sandmesh_common.rpc import Service
from sandmesh_tokens import limits
from sandmesh_tokens.api.base import prune
from sandmesh_tokens.db import schema
from tests.gateway.api import ALL_SCOPES, PASSWORD, failure, open_output
from tests.gateway.deployment import claims_of
from tests.gateway.fake_service import fake_controller_and_worker, stay_open
from tests.support import databases

ROTATE = "/v1/signingKeys:rotate"


def key_id(token):
    return jwt.get_unverified_header(token)["kid"]


def published(api):
    return jwt.PyJWKSet.from_dict(api.get("/.well-known/jwks.json").body)


@pytest.fixture
def sql(deployment):
    """A transaction on the service's database, which is rolled back."""
    with deployment.database() as connection:
        yield connection


def test_each_kind_of_token_verifies_with_the_published_keys(deployment, api, tenant):
    service = tenant.add_key()[1]
    attachment = deployment.attach(service)[1]

    for token, audience, kind, seconds in [
        (tenant.admin, "sandmesh:management", "user", 12 * 3600),
        (service, "sandmesh:management", "service", 3600),
        (attachment, "sandmesh:attach", "attachment", 300),
    ]:
        claims = jwt.decode(token, published(api)[key_id(token)], ["EdDSA"], audience=audience)
        assert (claims["kind"], claims["project_id"]) == (kind, tenant.id)
        assert claims["exp"] - claims["iat"] == seconds


def test_the_first_key_has_every_scope_and_says_where_the_data_plane_is(deployment, api):
    answer = api.exchange(f"\ufeff{deployment.first.api_key}\r\n")
    identity = api.get("/v1/identity", answer["accessToken"])

    assert answer["dataUrl"] == deployment.settings.data_plane_url
    expiry = datetime.datetime.fromisoformat(answer["expireTime"]).timestamp()
    assert expiry == claims_of(answer["accessToken"])["exp"]
    assert (identity["project"]["name"], identity["scopes"]) == ("default", ALL_SCOPES)
    assert identity["apiKeyId"]
    assert api.exchange(deployment.first.api_key[:-1]).reason == "UNAUTHENTICATED"


def test_a_stored_bootstrap_stands_and_a_lost_one_is_replaced(deployment, api):
    lost, lost_login = deployment.first, deployment.operator
    other = api.post("/v1/apiKeys", lost_login, {"scopes": ["SCOPE_READ"]})

    assert not deployment.bootstrap(lost.project_id).api_key
    assert api.exchange(lost.api_key).reason == "OK"

    new = deployment.bootstrap()
    assert new.project_id == lost.project_id
    assert api.exchange(new.api_key).reason == api.exchange(other["secret"]).reason == "OK"
    assert api.exchange(lost.api_key).reason == "UNAUTHENTICATED"
    assert api.login("default", "admin", lost.password).reason == "UNAUTHENTICATED"
    assert api.get("/v1/identity", lost_login).reason == "TOKEN_REVOKED"


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/sandmesh.internal.v1.AttachmentTokenService/MintAttachmentToken", Service.CONTROLLER),
        ("/sandmesh.internal.v1.AttachmentTokenService/RevokeSession", Service.CONTROLLER),
        ("/sandmesh.internal.v1.BootstrapService/Bootstrap", Service.LOCAL),
        ("/sandmesh.v1.ApiKeyService/ListApiKeys", Service.GATEWAY),
    ],
)
def test_each_caller_is_offered_only_its_own_methods(deployment, path, allowed):
    no_change = BootstrapRequest(stored_project_id=deployment.first.project_id)
    request = no_change.SerializeToString() if "Bootstrap" in path else b""
    for caller in (Service.GATEWAY, Service.CONTROLLER, Service.LOCAL):
        with deployment.connect(Service.TOKENS, caller) as channel:
            code = channel.unary_unary(path).future(request).code()
        assert (code is grpc.StatusCode.UNIMPLEMENTED) == (caller is not allowed)


def test_an_attachment_token_that_could_not_be_revoked_is_not_minted(deployment, tenant):
    with pytest.raises(grpc.RpcError, match="credential_id is required"):
        deployment.attach(tenant.admin, credential_id="")


def test_a_failed_login_does_not_say_what_was_wrong(api, tenant):
    replies = [
        api.login(tenant.name, "admin", "wrong"),
        api.login(tenant.name, "nobody"),
        api.login("nowhere", "admin"),
        api.login(tenant.name, "admin' OR '1'='1"),
    ]

    assert replies[0].reason == "UNAUTHENTICATED"
    assert all(reply.body == replies[0].body for reply in replies)
    assert api.login(f" {tenant.name.upper()}", "Admin ").reason == "OK"


@pytest.mark.parametrize("username", ["admin", "nobody"])
def test_guessing_is_throttled_whether_or_not_the_user_exists(api, tenant, username):
    guesses = (api.login(tenant.name, username, "a guess") for _ in range(20))

    count, limited = next((n, reply) for n, reply in enumerate(guesses) if reply.status != 401)

    assert count >= limits.FREE_FAILURES_PER_ADDRESS
    assert limited.reason == "RATE_LIMITED"
    assert limited.detail("RetryInfo")


def test_right_passwords_at_once_are_not_mistaken_for_guessing(api, tenant):
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda _: api.login(tenant.name, "admin"), range(12)))

    assert {reply.reason for reply in replies} == {"OK"}


def test_logout_ends_one_login(api, tenant):
    second = tenant.login("admin")

    assert api.post("/v1/tokens:logout", second).reason == "OK"
    assert api.get("/v1/identity", second).reason == "TOKEN_REVOKED"
    assert api.get("/v1/identity", tenant.admin)["user"]["username"] == "admin"


def test_too_many_logins_revoke_the_oldest(deployment, api, tenant):
    user_id = claims_of(tenant.admin)["sub"]
    rows = [(f"login_z{n}", user_id) for n in range(limits.MAX_LOGINS_PER_USER - 1)]
    deployment.sql("INSERT INTO logins VALUES (?, ?)", many=rows)

    newest = tenant.login("admin")

    assert api.get("/v1/identity", newest).reason == "OK"
    assert api.get("/v1/identity", tenant.admin).reason == "TOKEN_REVOKED"


def test_no_call_fails_while_keys_rotate(deployment, api, tenant):
    key, before = tenant.add_key()

    def rotate():
        return [api.post(ROTATE, deployment.operator)["keys"][0]["kid"] for _ in range(5)]

    with ThreadPoolExecutor() as threads:
        rotations = threads.submit(rotate)
        while not rotations.done():
            fresh = api.exchange(key["secret"])["accessToken"]
            assert api.get("/v1/identity", fresh).reason == "OK"

    assert len({key_id(before), *rotations.result()}) == 6
    assert key_id(api.exchange(key["secret"])["accessToken"]) == rotations.result()[-1]
    assert api.get("/v1/identity", before).reason == "OK"
    assert deployment.sql("SELECT count(sealed_private_key) FROM signing_keys") == [(1,)]


def test_a_leaked_signing_key_can_be_withdrawn_at_once(deployment, api, tenant):
    key, before = tenant.add_key()

    with fake_controller_and_worker(deployment.settings) as (_, worker):
        worker.scripts["ReadOutput"] = stay_open
        with open_output(api, deployment.attach(before)) as stream:
            stream.readline()
            keys = api.post(ROTATE, deployment.operator, {"revokePrevious": True})["keys"]
            deployment.operator = deployment.login_operator()
            [last] = map(json.loads, stream)

    assert failure(last["error"]).reason == "TOKEN_REVOKED"
    assert len(keys) == len(published(api).keys) == 1
    assert api.get("/v1/identity", before).reason == "TOKEN_REVOKED"
    assert api.get("/v1/identity", api.exchange(key["secret"])["accessToken"]).reason == "OK"


def test_old_records_are_forgotten_only_after_their_tokens_expire(deployment, api, tenant, sql):
    tenant.revoke(tenant.add_key()[0])
    assert api.post(ROTATE, deployment.operator, {"requestId": tenant.name}).reason == "OK"
    tables = (schema.revocations, schema.signing_keys, schema.requests)

    prune(sql, time.time() + 12 * 3600)
    kept = [schema.count(sql, table) for table in tables]
    prune(sql, time.time() + 26 * 3600)

    assert [schema.count(sql, table) for table in tables] == [0, 1, 0]
    assert all(before > after for before, after in zip(kept, [0, 1, 0], strict=True))


def test_no_secret_is_stored_or_logged(deployment, api, tenant):
    key = api.post("/v1/apiKeys?requestId=r", tenant.admin, {"scopes": ["SCOPE_READ"]})
    body = {"project": tenant.name, "username": "admin", "password": PASSWORD, "requestId": "l"}
    token = api.post("/v1/tokens:login", body=body)["accessToken"]
    assert api.post("/v1/tokens:login", body=body)["accessToken"] == token

    state = list(deployment.home.glob("tokens/*"))
    stored = b"".join(path.read_bytes() for path in [*state, *deployment.home.glob("*.log")])
    if url := deployment.settings.database_url:
        stored += databases.server().dump(url).encode()

    assert key["id"].encode() in stored
    assert b"$argon2id$" in stored
    for secret in (key["secret"], token, PASSWORD, deployment.first.password):
        assert secret.encode() not in stored
        assert secret.encode().hex().encode() not in stored
    assert {stat.S_IMODE(path.stat().st_mode) for path in state} == (set() if url else {0o600})


def test_the_migrations_make_the_tables_that_the_code_uses(sql):
    assert schema_differences(sql, schema.metadata) == []
