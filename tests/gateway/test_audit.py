"""The audit log, with the real gateway and token service before a fake controller and worker."""

import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation

from sandmesh.cli.access import Login, save_login
from sandmesh.v1.audit_pb2 import AuditEntry, ListAuditEntriesRequest
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.rpc import Service
from sandmesh_gateway import limits
from sandmesh_gateway.audit.log import AuditLog
from sandmesh_gateway.audit.spool import Spool
from sandmesh_gateway.auth.budgets import Budgets
from sandmesh_gateway.auth.callers import Caller, Kind
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.rpc.admission import Admission
from sandmesh_tokens.db import audit_log, schema
from tests.gateway.api import ALL_SCOPES, METHODS, PASSWORD, kill
from tests.gateway.deployment import claims_of, deploy
from tests.sdk.command_line import InProcess


@pytest.fixture
def tenant(deployment):
    return deployment.tenant()


def entries(api, token, **query):
    return api.get(f"/v1/auditEntries?{urlencode(query)}", token)["auditEntries"]


def summary(found):
    return [(entry["method"].rpartition("/")[2], entry["outcome"]) for entry in found]


def test_an_entry_says_who_did_what_to_which_sandbox(api, controller, tenant):
    key, token = tenant.add_key()
    sandbox_id, operation = new_id("sbx"), Operation(name=f"operations/{new_id('op')}")
    operation.metadata.Pack(OperationMetadata(sandbox_id=sandbox_id))
    controller.answer("SuspendSandbox", operation)

    reply = api.post("/v1/sandboxes/an-alias:suspend", token)

    [entry] = entries(api, tenant.admin, sandboxId=sandbox_id)
    assert entry == {
        "id": entry["id"],
        "time": entry["time"],
        "projectId": tenant.id,
        "subject": key["id"],
        "credentialId": key["id"],
        "address": "127.0.0.1",
        "method": "sandmesh.v1.SandboxService/SuspendSandbox",
        "outcome": "OK",
        "resources": {"sandbox_id": sandbox_id, "operation": operation.name},
        "requestId": reply.headers["x-request-id"],
    }


def test_logins_refusals_and_failures_are_entries(deployment, api, controller, tenant):
    key, reader = tenant.add_key(["SCOPE_READ"])
    controller.answer("GetSandbox", ServiceError(Reason.NOT_FOUND, "none"))
    api.post("/v1/sandboxes", reader)
    api.grpc(METHODS["DeleteSandbox"], reader, {})
    api.get("/v1/sandboxes/x", reader)
    wrong = api.login(tenant.name, "admin", "not the password").headers["x-request-id"]

    assert sorted(summary(entries(api, tenant.admin, subject=key["id"]))) == [
        ("CreateSandbox", "MISSING_SCOPE"),
        ("DeleteSandbox", "MISSING_SCOPE"),
        ("ExchangeApiKey", "OK"),
        ("GetSandbox", "NOT_FOUND"),
    ]
    first = entries(api, tenant.admin)[0]
    assert summary([first]) == [("Login", "OK")]
    everyones = entries(api, deployment.operator, allProjects="true", startTime=first["time"])
    assert summary(e for e in everyones if e["requestId"] == wrong) == [
        ("Login", "UNAUTHENTICATED")
    ]


def test_many_uses_of_one_session_are_one_entry(deployment, api, worker, tenant):
    sandbox_id = new_id("sbx")
    sessions = [deployment.attach(tenant.admin, sandbox_id=sandbox_id) for _ in range(2)]

    for session in sessions * 3:
        assert kill(api, session).reason == "OK"

    found = entries(api, tenant.admin, sandboxId=sandbox_id)
    assert sorted(e["resources"]["session_id"] for e in found) == sorted(s[0] for s in sessions)


def test_a_strangers_wrong_keys_are_one_entry_a_second(deployment, api, tenant):
    began = time.monotonic()
    for _ in range(30):
        assert api.post("/v1/tokens:exchange", "", {"apiKey": "wrong"}).status == 401
    seconds = time.monotonic() - began

    start = entries(api, tenant.admin)[0]["time"]
    found = summary(entries(api, deployment.operator, allProjects="true", startTime=start))
    assert 1 <= found.count(("ExchangeApiKey", "UNAUTHENTICATED")) <= seconds + 1


def test_the_command_exports_the_log(deployment, api, tenant, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SANDMESH_HOME", str(tmp_path))
    monkeypatch.setenv("SANDMESH_URL", deployment.settings.management_url)
    key, _ = tenant.add_key()
    cli = InProcess(capfd)
    assert "run `sandmesh login`" in cli("audit").err
    save_login(Login(deployment.settings.management_url, tenant.admin, time.time() + 600))

    [line] = cli.ok("audit", "--subject", key["id"], "--since", "1h").splitlines()
    assert f"  {key['id']}  127.0.0.1  ExchangeApiKey  OK" in line
    exported = [json.loads(line) for line in cli.ok("audit", "--json").splitlines()]
    kept = entries(api, tenant.admin)[: len(exported)]
    assert [entry["id"] for entry in exported] == [entry["id"] for entry in kept] != []
    assert cli.ok("audit", "--until", "2020-01-01") == ""
    assert "neither a time" in cli("audit", "--since", "yesterday").err
    assert "only an operator" in cli("audit", "--all-projects").err


def test_no_secret_reaches_the_audit_log_or_a_services_log(deployment, api, controller, tenant):
    key, token = tenant.add_key()
    api.post("/v1/secrets", token, {"name": "mine", "value": "the-value", "hosts": ["a.example"]})
    api.post("/v1/sandboxes", token, {"env": {"A": "the-variable"}})
    api.post("/v1/sandboxes/x/processes", token, {"argv": ["curl", "the-argument"]})
    assert api.post(f"/v1/apiKeys/{key['secret']}:revoke", tenant.admin).reason == "NOT_FOUND"
    api.login(tenant.name, "typed-in-the-wrong-box", "x")

    start = entries(api, tenant.admin)[0]["time"]
    text = json.dumps(entries(api, deployment.operator, allProjects="true", startTime=start))
    assert '"mine"' in text
    text += deployment.log(Service.GATEWAY) + deployment.log(Service.TOKENS)
    hidden = ["the-value", "the-variable", "the-argument", "wrong-box", PASSWORD, key["secret"]]
    assert [secret for secret in [*hidden, token, tenant.admin] if secret in text] == []


def test_an_admin_reads_one_project_in_pages_and_ranges(deployment, api, tenant):
    deployment.tenant()
    for _ in range(4):
        api.get("/v1/identity", tenant.admin)
    found = entries(api, tenant.admin)
    assert {entry["projectId"] for entry in found} == {tenant.id}
    assert api.get("/v1/auditEntries?allProjects=true", tenant.admin).field == "all_projects"

    page = api.get("/v1/auditEntries?pageSize=2", tenant.admin)
    rest = entries(api, tenant.admin, pageToken=page["nextPageToken"])
    assert (page["auditEntries"] + rest)[: len(found)] == found
    middle = found[2]["time"]
    before = entries(api, tenant.admin, endTime=middle)
    assert found[2] not in before
    assert (before + entries(api, tenant.admin, startTime=middle))[: len(found)] == found


def test_changes_are_found_newest_first_behind_any_number_of_reads(monkeypatch):
    monkeypatch.setattr(audit_log.limits, "AUDIT_ENTRIES_PER_SEARCH", 4)
    calls = [("DeleteSandbox", "OK")] * 3 + [("GetSandbox", "OK"), ("ListFiles", "OK")] * 5
    calls += [("GetSandbox", "NOT_FOUND"), ("GetSandbox", "OK")]
    ids = sorted(new_id("aud") for _ in calls)
    written = [
        AuditEntry(id=entry_id, project_id="p", method=f"a.Service/{method}", outcome=outcome)
        for entry_id, (method, outcome) in zip(ids, calls, strict=True)
    ]
    request = ListAuditEntriesRequest(page_size=2, newest_first=True, hide_reads=True)
    pages = []
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as sql:
        schema.metadata.create_all(sql)
        audit_log.append(sql, written, 1 << 20)
        while not pages or request.page_token:
            page = audit_log.list_page(sql, Principal(project_id="p"), request)
            pages.append([ids.index(entry.id) for entry in page.audit_entries])
            request.page_token = page.next_page_token

    assert pages == [[13], [], [], [2, 1], [0]]


def test_entries_wait_out_the_token_service_and_a_gateway_that_stops_sends_them():
    with deploy() as deployment:
        api, subject = deployment.api, claims_of(deployment.operator)["sub"]
        deployment.stop(Service.TOKENS)
        assert api.post("/v1/sessions/x:kill", deployment.operator, plane="data").status == 401
        wait_until(lambda: "held back" in deployment.log(Service.GATEWAY), "a failed send")
        deployment.start(Service.TOKENS)
        assert api.get("/v1/identity", deployment.operator).reason == "OK"
        assert deployment.stop(Service.GATEWAY, signal.SIGTERM) == 0
        deployment.start(Service.GATEWAY)

        assert summary(entries(api, deployment.operator, subject=subject))[-2:] == [
            ("KillProcess", "WRONG_TOKEN_KIND"),
            ("GetIdentity", "OK"),
        ]


def admission_with(verifier, gateway_log):
    budgets = {"costs": Budgets(1000), "bad_tokens": Budgets(1000)}
    return Admission(verifier, RateLimiter(1000), gateway_log, **budgets)


async def test_a_full_backlog_refuses_calls_and_unauthenticated_callers_cannot_fill_it(monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIT_BACKLOG", 10)
    gateway_log = AuditLog(Spool(Path("unopened")))
    admission = admission_with(None, gateway_log)
    for _ in range(20):
        gateway_log.record("/x", None, "UNAUTHENTICATED", address="")
    await admission.admit(METHODS["GetJwks"], {}, 0)

    user = Caller("user", AuditEntry(), ("", b""), "", 0, frozenset())
    for _ in range(5):
        gateway_log.record("/x", user, "OK", address="")
    with pytest.raises(ServiceError, match="audit log"):
        await admission.admit(METHODS["GetJwks"], {}, 0)
    await admission.admit(METHODS["Login"], {}, 0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, None) for name in ("WaitOperation", "Logout", "RotateSigningKey", "CancelBuild")),
        *((name, None) for name in METHODS if name.startswith(("Delete", "Revoke", "Kill"))),
        *((name, Reason.UNAVAILABLE) for name in ("CreateSandbox", "CreateApiKey", "RunProcess")),
    ],
)
async def test_a_full_backlog_admits_what_ends_a_credential_or_frees_resources(
    monkeypatch, name, reason
):
    monkeypatch.setattr(limits, "MAX_AUDIT_BACKLOG", 0)
    method = METHODS[name]
    identity = Principal(scopes=ALL_SCOPES, admin=True, operator=True)
    if method.permission.session:
        identity = Attachment(kind=method.permission.session)
    caller = Caller(Kind.USER, identity, ("", b""), "", 0, frozenset())
    fake_verifier = SimpleNamespace(authenticate=lambda authorization: caller)

    try:
        await admission_with(fake_verifier, AuditLog(Spool(Path("unopened")))).admit(method, {}, 0)
        refusal = None
    except ServiceError as error:
        refusal = error.reason

    assert refusal is reason


def test_each_method_that_answers_with_a_token_says_so():
    for name, method in METHODS.items():
        assert method.handling.issues_token == (method.response_type is AccessToken), name


def test_a_repeated_batch_adds_nothing_and_only_old_entries_are_forgotten():
    now = time.time()
    old, new = (AuditEntry(id=new_id("aud", int(1000 * (now - age)))) for age in (100, 1))
    engine = sa.create_engine("sqlite://")
    with engine.begin() as sql:
        schema.metadata.create_all(sql)
        audit_log.append(sql, [old], 1 << 30)
        audit_log.append(sql, [old, new], 1 << 30)

        assert audit_log.prune_batch(sql, now - 50) == 1
        assert sql.scalars(sa.select(schema.audit_entries.c.id)).all() == [new.id]
    engine.dispose()
