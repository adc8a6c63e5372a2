"""Projects, users and API keys, and the walls between projects."""

import time

import pytest

from tests.gateway.api import ALL_SCOPES, PASSWORD
from tests.gateway.deployment import claims_of

USER = {"username": "ada", "password": PASSWORD}
KEY = {"scopes": ["SCOPE_READ"]}


@pytest.mark.parametrize(
    ("role", "scopes"),
    [
        ("ROLE_VIEWER", ["SCOPE_READ"]),
        ("ROLE_UNSPECIFIED", ["SCOPE_READ", "SCOPE_WRITE", "SCOPE_EXEC", "SCOPE_TEMPLATES"]),
        ("ROLE_ADMIN", ALL_SCOPES),
    ],
)
def test_a_role_decides_the_scopes(api, tenant, role, scopes):
    assert api.get("/v1/identity", tenant.add_user("ada", role))["scopes"] == scopes


@pytest.mark.parametrize("stranger", ["another admin", "the operator"])
def test_another_projects_users_and_keys_do_not_exist(deployment, api, tenant, stranger):
    token = deployment.operator if stranger == "the operator" else deployment.tenant().admin
    user_id = api.post("/v1/users", tenant.admin, USER)["id"]
    key_id = tenant.add_key()[0]["id"]

    for listing in ("/v1/users", "/v1/apiKeys"):
        theirs, ours = (str(api.get(listing, t).body) for t in (token, tenant.admin))
        assert [user_id in text or key_id in text for text in (theirs, ours)] == [False, True]
    for verb, path, body in [
        ("GET", f"/v1/users/{user_id}", None),
        ("GET", "/v1/users/ada", None),
        ("PATCH", f"/v1/users/{user_id}", {"password": PASSWORD + "!"}),
        ("DELETE", f"/v1/users/{user_id}", None),
        ("GET", f"/v1/apiKeys/{key_id}", None),
    ]:
        assert api.http(verb, path, token, body).reason == "NOT_FOUND"
        assert api.http(verb, path, tenant.admin, body).reason == "OK"
    assert api.post(f"/v1/apiKeys/{key_id}:revoke", token).reason == "NOT_FOUND"
    assert "revokeTime" not in api.get(f"/v1/apiKeys/{key_id}", tenant.admin).body


def test_an_admin_cannot_become_or_unseat_an_operator(deployment, api, tenant):
    deputy = {"username": tenant.name, "password": PASSWORD, "role": "ROLE_ADMIN"}
    assert api.post("/v1/users", deployment.operator, deputy).reason == "OK"
    beside_the_operator = api.login("default", tenant.name)["accessToken"]

    for token, verb, path, body in [
        (tenant.admin, "PATCH", "/v1/users/admin", {"operator": True}),
        (tenant.admin, "POST", "/v1/users", USER | {"role": "ROLE_ADMIN", "operator": True}),
        (beside_the_operator, "PATCH", f"/v1/users/{tenant.name}", {"operator": True}),
        (beside_the_operator, "PATCH", "/v1/users/admin", {"password": PASSWORD}),
        (beside_the_operator, "PATCH", "/v1/users/admin?updateMask=operator", {}),
        (beside_the_operator, "DELETE", "/v1/users/admin", None),
    ]:
        assert api.http(verb, path, token, body).reason == "PERMISSION_DENIED"

    path = f"/v1/users/{tenant.name}"
    assert api.http("PATCH", path, deployment.operator, {"operator": True})["operator"]
    assert api.get("/v1/projects", api.login("", tenant.name)["accessToken"]).reason == "OK"
    assert api.http("DELETE", path, deployment.operator).reason == "OK"
    assert api.http("DELETE", "/v1/users/admin", deployment.operator).reason == "IN_USE"


def test_a_project_keeps_one_admin(api, tenant):
    demotion = {"role": "ROLE_VIEWER"}
    assert api.http("PATCH", "/v1/users/admin", tenant.admin, demotion).reason == "IN_USE"
    assert api.http("DELETE", "/v1/users/admin", tenant.admin).reason == "IN_USE"

    tenant.add_user("ada", "ROLE_ADMIN")

    assert api.http("PATCH", "/v1/users/admin", tenant.admin, demotion)["role"] == "ROLE_VIEWER"
    assert api.get("/v1/users", tenant.admin).reason == "TOKEN_REVOKED"
    assert api.get("/v1/users", tenant.login("admin")).reason == "PERMISSION_DENIED"


def test_an_update_honours_its_mask_and_etag(api, tenant):
    etag = api.post("/v1/users", tenant.admin, USER)["etag"]
    change = {"role": "ROLE_VIEWER", "password": "not in the mask", "etag": etag}

    assert api.http("PATCH", "/v1/users/ada?updateMask=role", tenant.admin, change)["etag"] != etag
    assert api.login(tenant.name, "ada").reason == "OK"
    assert api.http("PATCH", "/v1/users/ada", tenant.admin, change).reason == "ETAG_MISMATCH"
    assert api.http("DELETE", f"/v1/users/ada?etag={etag}", tenant.admin).reason == "ETAG_MISMATCH"
    reply = api.http("PATCH", "/v1/users/ada?updateMask=username", tenant.admin, {})
    assert reply.field == "update_mask"


def test_changing_a_password_needs_the_old_one_and_keeps_only_this_login(api, tenant):
    other, path = tenant.login("admin"), "/v1/users:changePassword"
    change = {"currentPassword": PASSWORD, "newPassword": "caf\u00e9 au lait x2", "requestId": "r"}

    wrong = api.post(path, tenant.admin, change | {"currentPassword": "wrong"})
    assert (wrong.reason, wrong.field) == ("PERMISSION_DENIED", "current_password")
    assert [api.post(path, tenant.admin, change).reason for _ in range(2)] == ["OK", "OK"]

    assert api.get("/v1/identity", other).reason == "TOKEN_REVOKED"
    assert api.login(tenant.name, "admin").reason == "UNAUTHENTICATED"
    assert api.login(tenant.name, "admin", "cafe\u0301 au lait x2").reason == "OK"


def test_a_disabled_project_has_no_working_credential(deployment, api, tenant):
    key, token = tenant.add_key()

    assert api.post(f"/v1/projects/{tenant.name}:disable", deployment.operator)["disabled"]
    assert {api.get("/v1/identity", t).reason for t in (token, tenant.admin)} == {"TOKEN_REVOKED"}
    assert api.login(tenant.name, "admin").reason == "UNAUTHENTICATED"

    assert not api.post(f"/v1/projects/{tenant.id}:enable", deployment.operator)["disabled"]
    assert api.login(tenant.name, "admin").reason == "OK"
    assert api.exchange(key["secret"]).reason == "UNAUTHENTICATED"
    assert api.post("/v1/projects/default:disable", deployment.operator).reason == "IN_USE"


def test_a_secret_is_shown_only_to_the_request_that_made_it(api, tenant):
    first, repeat = (api.post("/v1/apiKeys?requestId=r", tenant.admin, KEY) for _ in range(2))
    changed = api.post("/v1/apiKeys?requestId=r", tenant.admin, KEY | {"displayName": "x"})
    colleague = api.post("/v1/apiKeys?requestId=r", tenant.add_user("ada", "ROLE_ADMIN"), KEY)

    assert first["secret"].startswith("smk_")
    assert repeat.body == first.body
    assert (changed.reason, changed.field) == ("REQUEST_ID_REUSED", "request_id")
    assert colleague["secret"] != first["secret"]
    assert api.get(f"/v1/apiKeys/{first['id']}", tenant.admin)["secret"] == ""
    assert [key["secret"] for key in api.get("/v1/apiKeys", tenant.admin)["apiKeys"]] == ["", ""]


def test_a_repeated_delete_succeeds_again(api, tenant):
    tenant.add_user("ada", "ROLE_VIEWER")

    for _ in range(2):
        assert api.http("DELETE", "/v1/users/ada?requestId=r", tenant.admin).reason == "OK"
    assert api.http("DELETE", "/v1/users/ada", tenant.admin).reason == "NOT_FOUND"


def test_a_token_does_not_outlast_its_key(tenant):
    assert claims_of(tenant.add_key(ttl="600s")[1])["exp"] <= time.time() + 600


def test_a_key_with_the_most_labels_still_fits_in_a_header(api, tenant):
    labels = {f"label{n}": "x" * 114 for n in range(8)}

    token = tenant.add_key(sandboxLabels=labels)[1]

    assert len(token) < 4096
    assert api.get("/v1/identity", token)["sandboxLabels"] == labels


def test_keys_are_listed_in_pages_and_revoked_ones_on_request(api, tenant):
    keys = [tenant.add_key()[0] for _ in range(4)]
    tenant.revoke(keys[1])

    first = api.get("/v1/apiKeys?pageSize=2", tenant.admin)
    second = api.get(f"/v1/apiKeys?pageSize=2&pageToken={first['nextPageToken']}", tenant.admin)

    listed = [key["id"] for key in first["apiKeys"] + second["apiKeys"]]
    assert listed == [keys[n]["id"] for n in (0, 2, 3)]
    assert second["nextPageToken"] == ""
    assert len(api.get("/v1/apiKeys?showRevoked=true", tenant.admin)["apiKeys"]) == 4


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/users", USER | {"password": "short"}, "user.password"),
        ("/v1/users", USER | {"password": "x" * 1025}, "user.password"),
        ("/v1/users", USER | {"username": ""}, "user.username"),
        ("/v1/users", USER | {"username": "a\nb"}, "user.username"),
        ("/v1/users", USER | {"username": "usr_" + "0" * 26}, "user.username"),
        ("/v1/users", USER | {"username": "ADMIN"}, "user.username"),
        ("/v1/users", USER | {"operator": True}, "user.role"),
        ("/v1/users?requestId=" + "r" * 129, USER, "request_id"),
        ("/v1/apiKeys", {}, "api_key.scopes"),
        ("/v1/apiKeys", {"scopes": ["SCOPE_UNSPECIFIED"]}, "api_key.scopes"),
        ("/v1/apiKeys", KEY | {"ttl": "-1s"}, "api_key.ttl"),
        ("/v1/apiKeys", KEY | {"ttl": "315576000000s"}, "api_key.ttl"),
        ("/v1/apiKeys", KEY | {"expireTime": "2001-01-01T00:00:00Z"}, "api_key.expire_time"),
        ("/v1/apiKeys", KEY | {"displayName": "\x1b[2J"}, "api_key.display_name"),
        ("/v1/apiKeys", KEY | {"secret": "smk_mine"}, "api_key.secret"),
        ("/v1/apiKeys", KEY | {"sandboxLabels": {"": "a"}}, "api_key.sandbox_labels"),
        ("/v1/apiKeys", KEY | {"sandboxLabels": {"my team": "a"}}, "api_key.sandbox_labels"),
        ("/v1/apiKeys", KEY | {"sandboxLabels": {"a": "x" * 257}}, "api_key.sandbox_labels"),
        ("/v1/apiKeys", KEY | {"sandboxLabels": {"a": "x" * 1024}}, "api_key.sandbox_labels"),
        ("/v1/projects", {"name": "a_b", "adminPassword": PASSWORD}, "name"),
        ("/v1/projects", {"name": "Default", "adminPassword": PASSWORD}, "name"),
        ("/v1/projects", {"name": "new"}, "admin_password"),
        (
            "/v1/projects",
            {"name": "new", "adminUsername": "-", "adminPassword": PASSWORD},
            "admin_username",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_input_names_its_field_and_leaves_nothing(deployment, api, path, body, field):
    listing = path.partition("?")[0] + "?pageSize=500"
    before = api.get(listing, deployment.operator).body

    reply = api.post(path, deployment.operator, body)

    assert reply.status in (400, 409)
    assert reply.field == field
    assert api.get(listing, deployment.operator).body == before


def test_a_project_at_its_limit_in_the_database_can_only_clean_up(deployment, api, tenant):
    def add_to_its_count(more):
        own = f"project_id = '{tenant.id}' AND kind = 'records'"
        deployment.sql(f"UPDATE stored_bytes SET bytes = bytes + {more} WHERE {own}")

    keys, limit = (
        [tenant.add_key()[0] for _ in range(2)],
        deployment.settings.project_database_bytes,
    )
    tenant.add_user("ada", "ROLE_MEMBER")
    add_to_its_count(limit)
    assert api.post("/v1/apiKeys", tenant.admin, KEY).reason == "QUOTA_EXCEEDED"
    assert api.login(tenant.name, "ada").reason == "QUOTA_EXCEEDED"
    assert api.login(tenant.name, "admin").reason == "OK"
    assert deployment.tenant().add_key()[0].reason == "OK"
    tenant.revoke(keys[0])
    add_to_its_count(limit)
    assert api.login(tenant.name, "admin").reason == "QUOTA_EXCEEDED"
    tenant.revoke(keys[1])
    assert api.http("DELETE", "/v1/users/ada", tenant.admin).reason == "OK"
