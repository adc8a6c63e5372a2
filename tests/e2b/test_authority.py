"""The native authority rules, through the E2B API of a real stack."""

import contextlib

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_gateway.methods import Plane
from tests.e2b.wire import Box, Key, last_message, next_message, send, signed_url
from tests.gateway.api import ALL_SCOPES, METHODS, Api, Tenant

WITHOUT_POLICY = ["SCOPE_READ", "SCOPE_WRITE", "SCOPE_EXEC"]
RELEASE = "/etc/debian_version"


class Project(Tenant):
    def key(self, scopes=ALL_SCOPES, **fields) -> Key:
        self.last_key, self.token = self.add_key(scopes, **fields)
        return Key(self.api, self.last_key["secret"])


@pytest.fixture(scope="module")
def api(stack):
    with contextlib.closing(Api(stack.url, stack.data_url)) as opened:
        yield opened


@pytest.fixture(scope="module")
def operator(api, stack):
    return api.login("", stack.admin_name, stack.admin_password)["accessToken"]


@pytest.fixture(scope="module")
def project(api, operator):
    made = Project(api, operator)
    yield made
    key = made.key()
    for sandbox in key.send("GET", "/v2/sandboxes")[1]:
        assert key.send("DELETE", f"/sandboxes/{sandbox['sandboxID']}")[0] == 204


@pytest.fixture(scope="module")
def box(project):
    return project.key().create(metadata={"team": "a"}, timeout=900)


@pytest.fixture(scope="module")
def other(project):
    """Made with a key that may not write policy, which asks for the internet as SDK 2.45 does."""
    return project.key(WITHOUT_POLICY).create(timeout=900, allow_internet_access=True)


def policy_of(project, box):
    return project.api.get(f"/v1/sandboxes/{box.id}", project.admin)["networkPolicy"]


def ways_in(box: Box) -> list[int]:
    return [
        box.send("GET", "/health")[0],
        box.send("GET", f"/files?path={RELEASE}")[0],
        box.call("process.Process/List", {})[0],
    ]


def test_only_a_key_that_may_write_policy_gets_the_open_internet(project, box, other):
    assert policy_of(project, box)["allowPublic"]
    assert not policy_of(project, other)["allowPublic"]
    key, path = project.key(WITHOUT_POLICY), f"/sandboxes/{other.id}/network"
    for wider in (
        {"allowOut": ["0.0.0.0/0"]},
        {"denyOut": ["203.0.113.0/24"]},
        {"allowOut": ["allowed.test"], "denyOut": ["0.0.0.0/0"]},
    ):
        assert key.send("PUT", path, wider)[0] == 403
        assert key.send("POST", "/sandboxes", {"templateID": "base", "network": wider})[0] == 403
    assert key.send("PUT", path, {"allow_internet_access": True})[0] == 204
    assert not policy_of(project, other)["allowPublic"]

    default = {"name": "default", "networkPolicy": {"allow": ["allowed.test"]}}
    assert project.api.post("/v1/policies", project.admin, default).reason == "OK"
    assert key.send("PUT", path, {})[0] == 204
    for each in (other, key.create()):
        assert policy_of(project, each)["name"] == "default"
    assert key.send("PUT", path, {"allow_internet_access": False})[0] == 204
    for each in (other, key.create(allow_internet_access=False)):
        assert policy_of(project, each)["effectiveRules"] == []


def test_header_rules_need_the_policy_scope_to_give_to_clear_and_to_fork(project, box):
    rules = {"rules": {"api.test": [{"transform": {"headers": {"X-Key": "hunter2"}}}]}}
    full, key, path = project.key(), project.key(WITHOUT_POLICY), f"/sandboxes/{box.id}"
    assert key.send("POST", "/sandboxes", {"templateID": "base", "network": rules})[0] == 403
    assert key.send("PUT", f"{path}/network", rules)[0] == 403
    assert full.send("PUT", f"{path}/network", rules)[0] == 204
    assert key.send("PUT", f"{path}/network", {"allow_internet_access": False})[0] == 403
    assert key.send("POST", f"{path}/fork", {})[0] == 403
    assert policy_of(project, box)["allowPublic"]
    assert full.send("PUT", f"{path}/network", {})[0] == 204
    assert "rules" not in key.send("GET", path)[1]["network"]


def test_each_route_needs_its_native_scope(project, api, box):
    reader = project.key(["SCOPE_READ"])
    assert reader.send("GET", f"/sandboxes/{box.id}")[0] == 200
    for verb, action in [
        ("DELETE", ""),
        ("POST", "/pause"),
        ("POST", "/fork"),
        ("POST", "/snapshots"),
    ]:
        assert reader.send(verb, f"/sandboxes/{box.id}{action}")[0] == 403
    assert reader.send("POST", "/sandboxes", {"templateID": "base"})[0] == 403
    without_exec = reader.connect(box.id)
    assert (without_exec.token, ways_in(without_exec)) == ("", [401] * 3)


def test_another_project_and_another_label_find_nothing(api, operator, project, box, other):
    limited = project.key(sandboxLabels={"team": "a"})
    assert [each["sandboxID"] for each in limited.send("GET", "/v2/sandboxes")[1]] == [box.id]
    overridden = {"templateID": "base", "metadata": {"team": "b" * 300}}
    assert limited.send("POST", "/sandboxes", overridden)[0] == 400
    batch = f"/sandboxes/metrics?sandbox_ids={other.id}"
    full = project.key()
    wait_until(lambda: full.send("GET", batch)[1]["sandboxes"], "a sample")
    for key in (limited, Project(api, operator).key()):
        assert key.send("GET", batch) == (200, {"sandboxes": {}})
        for verb, action, body in [
            ("GET", "", None),
            ("GET", "/metrics", None),
            ("DELETE", "", None),
            ("PUT", "/network", {}),
            ("POST", "/timeout", {"timeout": 1}),
            *(("POST", f"/{each}", {}) for each in ("connect", "pause", "fork", "snapshots")),
        ]:
            assert key.send(verb, f"/sandboxes/{other.id}{action}", body)[0] == 404, action
    assert ways_in(other) == [204, 200, 200]


def test_a_sandbox_token_works_for_no_other_sandbox(project, api, box, other):
    key = project.key()
    first, second = key.connect(box.id), key.connect(other.id)
    assert ways_in(first) == ways_in(second) == [204, 200, 200]
    assert ways_in(Box(api, second.id, first.token)) == [401] * 3
    url = signed_url(first.token, RELEASE)
    assert send(api, Plane.DATA, "GET", url, None, {"e2b-sandbox-id": first.id})[0] == 200
    assert send(api, Plane.DATA, "GET", url, None, {"e2b-sandbox-id": second.id})[0] == 401
    watcher = first.call("filesystem.Filesystem/CreateWatcher", {"path": "/home"})[1]
    polls = [
        each.call("filesystem.Filesystem/GetWatcherEvents", watcher) for each in (first, second)
    ]
    assert [status for status, _ in polls] == [200, 404]
    # The token names its key, and cannot be made to name another.
    swapped = f"{box.token.rpartition('_')[0]}_{first.token.rpartition('_')[2]}"
    assert ways_in(Box(api, box.id, swapped)) == [401] * 3


def test_a_sandbox_token_works_on_no_native_route_and_is_no_key(api, box):
    for name, method in METHODS.items():
        if not method.permission.anonymous:
            reply = api.grpc(method, box.token, {}, metadata=box.headers.items())
            assert reply.reason == "UNAUTHENTICATED", name
    for plane, path in [("management", "/v1/sandboxes"), ("data", "/v1/sessions/s/files/content")]:
        assert api.get(path, box.token, plane=plane, headers=box.headers).status == 401
    assert api.exchange(box.token).reason == "UNAUTHENTICATED"
    for text in (box.token, box.token.replace("smx_", "e2b_")):
        assert Key(api, text).send("GET", f"/sandboxes/{box.id}")[0] == 401


def test_no_native_token_works_in_place_of_an_e2b_credential(project, api, box):
    key = project.key()
    session = api.post(f"/v1/sandboxes/{box.id}/sessions", project.token, {"files": True})
    tokens = [project.token, project.admin, session["token"]]
    for token in [*tokens, key.secret, project.last_key["secret"]]:
        assert ways_in(Box(api, box.id, token)) == [401] * 3
        assert send(api, Plane.DATA, "GET", signed_url(token, RELEASE), None, {})[0] == 401
    for token in tokens:
        bearer = {"authorization": f"Bearer {token}"}
        assert Box(api, box.id, "").send("GET", "/health", headers=bearer)[0] == 401
        for headers in (bearer, {"x-api-key": token}):
            assert send(api, Plane.MANAGEMENT, "GET", "/e2b/v2/sandboxes", None, headers)[0] == 401


def test_revoking_a_key_ends_its_streams_its_sandbox_tokens_and_their_urls(project, api, box):
    key = project.key()
    mine = key.connect(box.id)
    url = signed_url(mine.token, RELEASE)
    assert send(api, Plane.DATA, "GET", url, None, {})[0] == 200
    with (
        mine.stream("process.Process/Start", {"process": {"cmd": "cat"}}) as run,
        mine.stream("filesystem.Filesystem/WatchDir", {"path": "/home"}) as watch,
    ):
        process = {"process": next_message(run)["event"]["start"]}
        assert "start" in next_message(watch)
        typed = {"start": process}, {"data": {"input": {"stdin": "aGk="}}}
        with mine.streaming("process.Process/StreamInput", *typed) as typing:
            while "data" not in next_message(run)["event"]:
                pass
            project.revoke(project.last_key)
            for stream in (run, watch, typing.getresponse()):
                assert last_message(stream)["error"]["code"] == "unauthenticated"
    assert ways_in(mine) == [401] * 3
    assert send(api, Plane.DATA, "GET", url, None, {})[0] == 401
    assert key.send("GET", "/v2/sandboxes")[0] == 401
    assert ways_in(box) == [204, 200, 200]


def test_connecting_gives_a_native_sandbox_no_timeout(project, box):
    path = f"/v1/sandboxes/{box.id}"
    key = project.key()
    cleared = project.api.http(
        "PATCH", f"{path}?updateMask=lifecycle.runTimeout", project.admin, {}
    )
    assert cleared.reason == "OK"
    key.connect(box.id)
    assert "runEndTime" not in project.api.get(path, project.admin)["lifecycle"]


def test_the_audit_log_names_the_key_behind_a_sandbox_token(project, box):
    assert ways_in(project.key().connect(box.id)) == [204, 200, 200]
    entries = project.api.get(f"/v1/auditEntries?sandboxId={box.id}&pageSize=500", project.admin)
    methods = {
        entry["method"].rpartition("/")[2]
        for entry in entries["auditEntries"]
        if (entry["credentialId"], entry["address"]) == (project.last_key["id"], "127.0.0.1")
    }
    assert methods >= {"IssueSandboxToken", "CreateSession", "ReadFile", "ListProcesses"}
