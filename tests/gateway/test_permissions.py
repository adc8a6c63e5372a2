"""Every public method, over both protocols, with every credential that must not open it."""

import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf import descriptor_pb2, descriptor_pool

from sandmesh.v1 import permissions_pb2
from sandmesh.v1.permissions_pb2 import Scope, SessionKind
from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.rpc import ATTACHMENT_KEY, PRINCIPAL_KEY, Service
from sandmesh_gateway.http.routes import VARIABLE, routes_of
from sandmesh_gateway.methods import descriptor_set, load_methods, public_files
from tests.gateway.api import ALL_SCOPES, METHODS
from tests.gateway.deployment import claims_of

# Written out, so that opening one more method to everyone takes a change here too.
ANONYMOUS = {
    "ExchangeApiKey",
    "Login",
    "GetJwks",
    "GetOidcProvider",
    "LoginWithOidc",
    "LoginWithTicket",
}
FOR_OPERATORS = {
    "RotateSigningKey",
    "GetProjectQuota",
    "ListProjectUsageTotals",
    "UpdateQuota",
    "CordonWorker",
    "UncordonWorker",
    "DrainWorker",
    "DeleteWorker",
    "GetWorkerDisk",
    "PruneWorker",
    "ListVmms",
    "RetireVmm",
    "ReinstateVmm",
}
NEED_POLICY = {"EditNetworkPolicy", "SetSecrets"}
PROCESS, FILES, PORT, SANDBOX = (
    SessionKind.Value(f"SESSION_KIND_{name}") for name in ("PROCESS", "FILES", "PORT", "SANDBOX")
)
# The kinds of session that open a method of each kind.
OPENED_BY = {PROCESS: {PROCESS, SANDBOX}, FILES: {FILES, SANDBOX}, PORT: {PORT}, SANDBOX: {SANDBOX}}
GUARDED = [name for name in METHODS if name not in ANONYMOUS]
# These have no JSON route. Each has a route that carries bytes, with tests of its own.
RAW = {"ConnectPort"}
# What the real token service says to an empty request that was let through.
REACHED = {"OK", "INVALID_FIELD", "NOT_FOUND"}


@pytest.fixture(scope="module")
def tokens(deployment):
    tenant = deployment.tenant()
    service = tenant.add_key()[1]
    revoked_key, revoked = tenant.add_key()
    session_id, attachment = deployment.attach(service)
    kinds = [kind for kind in SessionKind.values() if kind]
    revoked_attachment = deployment.attach(revoked, session_id=session_id)[1]
    tenant.revoke(revoked_key)
    return SimpleNamespace(
        tenant=tenant,
        service=service,
        only={scope: tenant.add_key([scope])[1] for scope in ALL_SCOPES},
        without={s: tenant.add_key(sorted(set(ALL_SCOPES) - {s}))[1] for s in ALL_SCOPES},
        viewer=tenant.add_user("viewer", "ROLE_VIEWER"),
        member=tenant.add_user("member", "ROLE_MEMBER"),
        session_id=session_id,
        attachment=attachment,
        of_kind={k: deployment.attach(service, session_id=session_id, kind=k)[1] for k in kinds},
        other_session=deployment.attach(service)[1],
        other_project=deployment.attach(deployment.tenant().admin)[1],
        revoked=revoked,
        revoked_attachment=revoked_attachment,
    )


def control(method, tokens, deployment):
    """The weakest token that must open the method."""
    match method.permission.WhichOneof("kind"):
        case "session":
            return tokens.of_kind[method.permission.session]
        case "scope":
            return tokens.only[Scope.Name(method.permission.scope)]
        case "authenticated":
            return tokens.only["SCOPE_TEMPLATES"]
        case "user":
            return tokens.tenant.login("viewer")
        case "admin":
            return tokens.tenant.admin
        case "operator":
            return deployment.operator


def refusals(method, tokens, deployment, good):
    """Each row is a description, a token, and the reason that it must be refused for."""
    header = jwt.get_unverified_header(good)
    kid = {"kid": header["kid"]}
    forged = jwt.encode(claims_of(good), Ed25519PrivateKey.generate(), "EdDSA", kid)
    yield "no token", None, "UNAUTHENTICATED"
    yield "not a token", "abc.def.ghi", "UNAUTHENTICATED"
    yield "an API key", deployment.first.api_key, "UNAUTHENTICATED"
    yield "another signer", forged, "UNAUTHENTICATED"
    yield "unsigned", jwt.encode(claims_of(good), None, "none", kid), "UNAUTHENTICATED"
    yield "another audience", deployment.resign(good, aud="other"), "UNAUTHENTICATED"
    yield "expired", deployment.resign(good, exp=int(time.time()) - 1), "TOKEN_EXPIRED"
    kind = method.permission.WhichOneof("kind")
    if kind == "session":
        yield "a service token", tokens.service, "WRONG_TOKEN_KIND"
        yield "a user's token", deployment.operator, "WRONG_TOKEN_KIND"
        yield (
            "another session's",
            deployment.resign(good, session_id="ses_other"),
            "PERMISSION_DENIED",
        )
        yield "another project's", tokens.other_project, "PERMISSION_DENIED"
        for other in tokens.of_kind.keys() - OPENED_BY[method.permission.session]:
            yield SessionKind.Name(other), tokens.of_kind[other], "PERMISSION_DENIED"
        yield "from a revoked key", tokens.revoked_attachment, "TOKEN_REVOKED"
        return
    for each, attachment in tokens.of_kind.items():
        yield SessionKind.Name(each), attachment, "WRONG_TOKEN_KIND"
    yield "from a revoked key", tokens.revoked, "TOKEN_REVOKED"
    if kind == "scope":
        scope = Scope.Name(method.permission.scope)
        yield "every other scope", tokens.without[scope], "MISSING_SCOPE"
        if scope != "SCOPE_READ":
            yield "a viewer", tokens.viewer, "MISSING_SCOPE"
        if scope == "SCOPE_POLICY":
            yield "a member", tokens.member, "MISSING_SCOPE"
    if kind in ("user", "admin", "operator"):
        yield "a service token", tokens.service, "WRONG_TOKEN_KIND"
    if kind in ("admin", "operator"):
        yield "a member", tokens.member, "PERMISSION_DENIED"
    if kind == "operator":
        yield "a project's admin", tokens.tenant.admin, "PERMISSION_DENIED"


def call(api, protocol, method, token, session_id):
    is_session = method.permission.WhichOneof("kind") == "session"
    if protocol == "grpc":
        return api.grpc(method, token, {"session_id": session_id} if is_session else {})
    route = routes_of([method])[0]
    name = session_id if is_session else "missing"
    path = VARIABLE.sub(lambda match: (match[2] or "*").replace("*", name), route.template)
    return api.http(route.http_method, path, token, plane=method.plane)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [(name, "grpc") for name in GUARDED] + [(name, "http") for name in GUARDED if name not in RAW],
)
def test_only_the_right_credential_opens_a_method(
    deployment, api, controller, worker, tokens, name, protocol
):
    method = METHODS[name]
    good = control(method, tokens, deployment)
    rows = list(refusals(method, tokens, deployment, good))

    answers = {
        what: call(api, protocol, method, token, tokens.session_id).reason
        for what, token, _ in rows
    }

    assert answers == {what: reason for what, _, reason in rows}
    assert controller.calls == worker.calls == []
    # No empty message is an answer on a route that carries bytes.
    if raw := method.carries_bytes and protocol == "http":
        worker.answer(name, ServiceError(Reason.FILE_NOT_FOUND, "it was reached"))
    # Signed again like the expired one, so that only its expiry can have made the difference.
    reply = call(api, protocol, method, deployment.resign(good), tokens.session_id)
    if method.backend is Service.TOKENS:
        assert reply.reason in REACHED or reply.field == "current_password"
        return
    assert reply.reason == ("FILE_NOT_FOUND" if raw else "OK")
    [seen] = controller.received(name) + worker.received(name)
    if method.backend is Service.WORKER:
        assert Attachment.FromString(seen.metadata[ATTACHMENT_KEY]).session_id == tokens.session_id
    else:
        identity = Principal.FromString(seen.metadata[PRINCIPAL_KEY])
        assert identity.project_id == claims_of(good)["project_id"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_only_the_ways_to_log_in_need_no_token(api, protocol):
    assert {name for name, method in METHODS.items() if method.permission.anonymous} == ANONYMOUS
    for name in ANONYMOUS:
        assert call(api, protocol, METHODS[name], None, "").reason in {*REACHED, "UNSUPPORTED"}


def test_a_sandbox_session_opens_processes_and_files_and_alone_starts_commands(api, worker, tokens):
    assert METHODS["RunProcess"].permission.session == SANDBOX
    for name in ("KillProcess", "StatFile", "RunProcess"):
        reply = call(api, "grpc", METHODS[name], tokens.of_kind[SANDBOX], tokens.session_id)
        assert (reply.reason, len(worker.received(name))) == ("OK", 1)


def test_no_method_declares_less_than_its_kind_of_work_needs():
    """The table above believes each declaration, so the declarations are held to rules here."""
    for name, method in METHODS.items():
        kind, scope = method.permission.WhichOneof("kind"), Scope.Name(method.permission.scope)
        service = method.descriptor.containing_service.name
        changes = not name.startswith(("Get", "List", "Wait", "Watch", "Read", "Stream"))
        if service == "ProjectService" or name in FOR_OPERATORS:
            assert kind == "operator", name
        elif service in ("UserService", "ApiKeyService", "AuditService"):
            assert kind == ("user" if name == "ChangePassword" else "admin"), name
        elif name in NEED_POLICY or (changes and service in ("PolicyService", "SecretService")):
            assert scope == "SCOPE_POLICY", name
        elif changes and service in ("ProcessService", "SessionService"):
            assert scope == "SCOPE_EXEC", name
        # A ticket gives only what its maker has, whoever that is.
        elif changes and name != "CreateLoginTicket":
            assert kind != "authenticated", name
            assert scope != "SCOPE_READ", name


def test_the_table_has_every_public_method():
    declared = [
        method.full_name
        for file in public_files()
        for service in file.services_by_name.values()
        for method in service.methods
    ]
    assert sorted(declared) == sorted(method.descriptor.full_name for method in METHODS.values())
    assert {name for name, method in METHODS.items() if not method.http_rules} == RAW


def new_service(permission):
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_set(public_files()).file:
        pool.Add(file)
    file = descriptor_pb2.FileDescriptorProto(
        name="new.proto", package="sandmesh.v1", dependency=["google/protobuf/empty.proto"]
    )
    empty = ".google.protobuf.Empty"
    method = file.service.add(name="New").method.add(name="Do", input_type=empty, output_type=empty)
    if permission is not None:
        method.options.Extensions[permissions_pb2.permission].MergeFrom(
            permissions_pb2.Permission(**permission)
        )
    pool.Add(file)
    return pool.FindFileByName("new.proto")


@pytest.mark.parametrize("permission", [None, {}, {"admin": False}, {"scope": "SCOPE_UNSPECIFIED"}])
def test_a_new_method_without_a_permission_stops_the_gateway(permission):
    assert load_methods([new_service({"admin": True})])
    with pytest.raises(StartupError, match=r"sandmesh\.v1\.New\.Do declares no \(permission\)"):
        load_methods([new_service(permission)])


def test_a_client_cannot_say_who_it_is(api, controller, tenant):
    key, token = tenant.add_key(["SCOPE_READ"], sandboxLabels={"team": "a"})
    claimed = Principal(project_id="other", admin=True).SerializeToString()
    metadata = [(PRINCIPAL_KEY, claimed), (ATTACHMENT_KEY, b"x"), ("sandmesh-client-address", "x")]
    headers = {PRINCIPAL_KEY: "CgVvdGhlcg==", "x-envoy-external-address": "x"}

    assert api.grpc(METHODS["ListSandboxes"], token, {}, metadata=metadata).reason == "OK"
    assert api.get("/v1/sandboxes", token, headers=headers).reason == "OK"

    assert len(controller.calls) == 2
    for seen in controller.calls:
        assert seen.metadata.keys() == {
            PRINCIPAL_KEY,
            "sandmesh-client-address",
            "user-agent",
            "x-request-id",
        }
        assert seen.metadata["sandmesh-client-address"] == "127.0.0.1"
        assert Principal.FromString(seen.metadata[PRINCIPAL_KEY]) == Principal(
            project_id=tenant.id,
            subject=key["id"],
            credential_id=key["id"],
            scopes=["SCOPE_READ"],
            sandbox_labels={"team": "a"},
            expire_time=claims_of(token)["exp"],
            signing_key_id=jwt.get_unverified_header(token)["kid"],
        )


def test_a_body_cannot_name_another_session_than_the_path(api, worker, tokens):
    other = claims_of(tokens.other_session)["session_id"]
    for in_path, in_body in [(tokens.session_id, other), (other, tokens.session_id)]:
        path, body = f"/v1/sessions/{in_path}:kill", {"sessionId": in_body}
        reply = api.post(path, tokens.attachment, body, plane="data")
        assert (reply.reason, reply.field) == ("INVALID_FIELD", "session_id")
    assert worker.calls == []
