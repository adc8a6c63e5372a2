"""Other projects, label limits and revocation, against a real stack and a real sandbox."""

import base64
import contextlib
import json
from types import SimpleNamespace

import pytest

from sandmesh_common.rpc import Service
from tests.gateway.api import METHODS, Api, Tenant, failure

POLICY, SECRET, TEMPLATE = "their-policy", "their-secret", "their-template"
UPLOAD_KEY = "their-files"
# These name no existing resource. Each other method of the controller's must be in `requests`.
PROJECT_WIDE = {
    "CheckDockerfile",
    "CordonWorker",
    "CreatePolicy",
    "CreateSecret",
    "CreateUpload",
    "ReserveBuild",
    "DeleteWorker",
    "DrainWorker",
    "GetWorkerDisk",
    "PruneWorker",
    "GetProjectQuota",
    "GetQuota",
    "GetTemplateRestriction",
    "ListProjectUsageTotals",
    "ListTemplates",
    "ListUsageTotals",
    "ListVmms",
    "ListWorkers",
    "ReinstateVmm",
    "RetireVmm",
    "SetTemplateRestriction",
    "UncordonWorker",
    "UpdateQuota",
}


def finish(api, token, operation):
    done = api.post(f"/v1/{operation['name']}:wait", token, {"timeout": "110s"})
    assert "error" not in done.body
    return done["response"]


def start(api, token, sandbox_id, script):
    return api.post(f"/v1/sandboxes/{sandbox_id}/processes", token, {"argv": ["sh", "-c", script]})


@pytest.fixture(scope="module")
def world(stack):
    """One project with one of everything, and another with nothing."""
    with contextlib.closing(Api(stack.url, stack.data_url)) as api, contextlib.ExitStack() as undo:
        operator = api.login("", stack.admin_name, stack.admin_password)["accessToken"]
        owner = Tenant(api, operator)
        token = owner.add_key()[1]
        creation = api.post("/v1/sandboxes", token, {"alias": "theirs", "labels": {"team": "a"}})
        undo.callback(
            lambda: finish(
                api, token, api.post("/v1/sandboxes:purge", token, {"labels": {"team": "a"}})
            )
        )
        sandbox_id = finish(api, token, creation)["id"]
        started = start(api, token, sandbox_id, "true")
        snapshot = finish(api, token, api.post("/v1/snapshots", token, {"sandboxId": sandbox_id}))
        undo.callback(api.http, "DELETE", f"/v1/snapshots/{snapshot['id']}", token)
        assert api.post("/v1/policies", token, {"name": POLICY}).reason == "OK"
        secret = {"name": SECRET, "value": "v", "hosts": ["api.example.com"]}
        assert api.post("/v1/secrets", token, secret).reason == "OK"
        build = api.post("/v1/templates:build", token, {"name": TEMPLATE, "sandboxId": sandbox_id})
        finish(api, token, build)
        keyed = api.post("/v1/uploads", token, {"sizeBytes": 1, "key": UPLOAD_KEY})["id"]
        undo.callback(api.http, "DELETE", f"/v1/uploads/{keyed}", token)
        assert api.post(f"/v1/uploads/{keyed}:write", token, {"data": "eA=="}).reason == "OK"
        yield SimpleNamespace(
            build_id=build["metadata"]["buildId"],
            upload_id=api.post("/v1/uploads", token, {"sizeBytes": 1})["id"],
            api=api,
            owner=owner,
            token=token,
            strangers={"another project": Tenant(api, operator).admin, "the operator": operator},
            sandbox_id=sandbox_id,
            operation=creation["name"],
            process_id=started["process"]["id"],
            session_id=started["session"]["id"],
            snapshot_id=snapshot["id"],
        )


def requests(world):
    """A valid request for each method that names a resource, in an order that the owner can run."""
    sandbox, snapshot = {"sandbox_id": world.sandbox_id}, {"snapshot_id": world.snapshot_id}
    process = sandbox | {"process_id": world.process_id}
    return {
        "GetOperation": {"name": world.operation},
        "WaitOperation": {"name": world.operation},
        "GetSandbox": sandbox,
        "GetUsage": sandbox,
        "ListUsageSamples": sandbox,
        "ListEgressLog": sandbox,
        "UpdateSandbox": sandbox | {"sandbox": {"alias": "renamed"}},
        "CreateProcess": sandbox | {"process": {"argv": ["true"]}},
        "GetProcess": process,
        "ListProcesses": sandbox,
        "CreateSession": process,
        "CreatePreview": sandbox | {"port": 80},
        "ListPreviews": sandbox,
        "RenewSession": {"session_id": world.session_id},
        "DeleteSession": {"session_id": world.session_id},
        "GetSnapshot": snapshot,
        "ListChanges": sandbox | {"since": world.snapshot_id},
        "GetPolicy": {"name": POLICY},
        "UpdatePolicy": {"name": POLICY, "policy": {"description": "changed"}},
        "DeletePolicy": {"name": POLICY},
        "GetSecret": {"name": SECRET},
        "RotateSecret": {"name": SECRET, "value": "w"},
        "DeleteSecret": {"name": SECRET},
        "SetNetworkPolicy": sandbox | {"network_policy": {}},
        "EditNetworkPolicy": sandbox | {"allow": ["api.example.com"]},
        "SetSecrets": sandbox,
        "WriteUpload": {"upload_id": world.upload_id, "data": "eA=="},
        "DeleteUpload": {"upload_id": world.upload_id},
        "GetTemplate": {"name": TEMPLATE},
        "ReadBuildLog": {"build_id": world.build_id},
        "GetBuild": {"build_id": world.build_id},
        "FindUpload": {"key": UPLOAD_KEY},
        "TagTemplate": {"name": TEMPLATE, "new_names": [TEMPLATE]},
        "CancelBuild": {"build_id": world.build_id},
        "BuildTemplate": sandbox | {"name": TEMPLATE},
        "PrepareTemplate": {"name": TEMPLATE},
        "DeleteTemplate": {"name": TEMPLATE},
        "CreateSandbox": {"sandbox": {"snapshot": world.snapshot_id, "labels": {"team": "a"}}},
        "CreateSnapshot": {"snapshot": sandbox},
        "ForkSandbox": sandbox,
        "PauseSandbox": sandbox,
        "SuspendSandbox": sandbox,
        "WakeSandbox": sandbox,
        "RestartSandbox": sandbox,
        "RollbackSandbox": sandbox | snapshot,
        "GetSandboxReport": sandbox,
        "DeleteSandbox": sandbox,
        "DeleteSandboxReport": sandbox,
        "DeleteSnapshot": snapshot,
    }


LISTINGS = (
    "ListSandboxes",
    "ListOperations",
    "ListSnapshots",
    "ListPolicies",
    "ListSecrets",
    "ListBuilds",
    "ListSandboxReports",
)


@pytest.mark.parametrize("stranger", ["another project", "the operator"])
def test_lists_and_purges_do_not_reach_another_project(world, stranger):
    api, token = world.api, world.strangers[stranger]
    marks = (world.sandbox_id, world.build_id, POLICY, SECRET)

    def shown(name, token):
        reply = api.grpc(METHODS[name], token, {"page_size": 500})
        assert reply.reason == "OK"
        return any(mark in json.dumps(reply.body) for mark in marks)

    for name in LISTINGS:
        assert (shown(name, world.token), shown(name, token)) == (True, False), name
    purge = api.post("/v1/sandboxes:purge", token, {"labels": {"team": "a"}})
    assert finish(api, token, purge)["sandboxIds"] == []
    assert api.get("/v1/sandboxes/theirs", token).reason == "NOT_FOUND"
    assert api.get("/v1/sandboxes/theirs", world.token)["state"] == "STATE_RUNNING"


def test_events_do_not_reach_another_project(world):
    api, stranger = world.api, world.strangers["another project"]
    # Its own event comes after the owner's, so any that leaked would be read first.
    own = api.post("/v1/sandboxes", stranger)["metadata"]["sandboxId"]
    finish(api, stranger, api.http("DELETE", f"/v1/sandboxes/{own}", stranger))

    for token, sandbox_id in [(world.token, world.sandbox_id), (stranger, own)]:
        with api.open("GET", "/v1/events:watch?afterSequence=0", token) as stream:
            first = next(item["event"] for item in map(json.loads, stream) if "event" in item)
        assert first["sandboxId"] == sandbox_id


def test_a_key_with_labels_reaches_only_sandboxes_that_have_them(world):
    for team, reason in [("a", "OK"), ("b", "NOT_FOUND")]:
        token = world.owner.add_key(sandboxLabels={"team": team})[1]

        assert world.api.get(f"/v1/sandboxes/{world.sandbox_id}", token).reason == reason
        assert world.api.get(f"/v1/reports/{world.sandbox_id}", token).reason == reason
        assert world.api.get("/v1/usage", token)["totals"][0]["sandboxes"] == str(int(team == "a"))
        assert start(world.api, token, world.sandbox_id, "true").reason == reason


@pytest.mark.parametrize("revoked", ["key", "session"])
def test_revocation_ends_a_real_output_stream_but_not_its_process(world, revoked):
    api = world.api
    key, token = world.owner.add_key()
    started = start(api, token, world.sandbox_id, "echo begun; sleep 600")
    session, process_id = started["session"], started["process"]["id"]
    path = f"/v1/sessions/{session['id']}"

    with api.open("GET", f"{path}/output", session["token"], plane="data") as stream:
        events = map(json.loads, stream)
        chunk = next(event["chunk"] for event in events if "chunk" in event)
        assert base64.b64decode(chunk["data"]) == b"begun\n"
        if revoked == "key":
            world.owner.revoke(key)
        else:
            assert api.http("DELETE", path, token).reason == "OK"
        *_, last = events

    assert failure(last["error"]).reason == "TOKEN_REVOKED"
    assert api.post(f"{path}:kill", session["token"], plane="data").reason == "TOKEN_REVOKED"
    process = api.get(f"/v1/sandboxes/{world.sandbox_id}/processes/{process_id}", world.token)
    assert process["pid"]
    assert "outcome" not in process.body


def test_another_projects_resource_is_not_found_by_any_method(world):
    """Last in this file, since its controls use the resources up."""
    api, table = world.api, requests(world)
    of_the_controller = {name for name, m in METHODS.items() if m.backend is Service.CONTROLLER}
    elsewhere = {*LISTINGS, "PurgeSandboxes", "PurgeSandboxReports", "WatchEvents", *PROJECT_WIDE}
    assert table.keys() == of_the_controller - elsewhere

    for stranger, token in world.strangers.items():
        answers = {name: api.grpc(METHODS[name], token, table[name]).reason for name in table}
        assert answers == dict.fromkeys(table, "NOT_FOUND"), stranger

    controls = {}
    for name, request in table.items():
        reply = api.grpc(METHODS[name], world.token, request)
        controls[name] = reply.reason
        if name in ("CreateSandbox", "BuildTemplate"):
            finish(api, world.token, reply)
    assert controls == dict.fromkeys(table, "OK")
