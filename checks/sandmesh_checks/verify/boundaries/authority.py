"""Checks that each kind of credential is accepted only where it belongs.

The subject's client is an operator.
"""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sandmesh import Client, Sandbox
from sandmesh.records import ApiKey, Scope
from sandmesh.v1 import sessions_pb2, tokens_pb2
from sandmesh_checks.harness.failure import NotTested, control, expect
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_checks.verify import probes
from sandmesh_checks.verify.subject import LIFETIME_SECONDS, Subject, check

# Any other error may come from behind the guard, and so is no proof that there is one.
REFUSALS = {"UNAUTHENTICATED", "WRONG_TOKEN_KIND", "PERMISSION_DENIED", "MISSING_SCOPE"}
REVOCATION_SECONDS = 5

NONE = "no credential"
KEY = "an API key"
SERVICE = "a service token"
USER = "a user's token"
ATTACHMENT = "an attachment token"


@dataclass(frozen=True)
class Credentials:
    """One credential of each kind, all for the same sandbox."""

    box: Sandbox
    key: ApiKey
    session: sessions_pb2.Session
    kinds: dict[str, str]

    def besides(self, *names: str) -> dict[str, str]:
        return {name: value for name, value in self.kinds.items() if name not in names}


@contextlib.contextmanager
def _key(
    subject: Subject, scopes: Sequence[Scope], labels: Mapping[str, str] | None = None
) -> Iterator[tuple[ApiKey, str]]:
    """A key that is good only for this run's sandboxes, and a token from it."""
    keys = subject.client.keys
    key = keys.create(
        "sandmesh verify",
        scopes=scopes,
        sandbox_labels=labels or subject.labels,
        ttl=LIFETIME_SECONDS,
    )
    try:
        request = tokens_pb2.ExchangeApiKeyRequest(api_key=key.secret)
        token = subject.client._connection.management.call(request, tokens_pb2.AccessToken, None)
        yield key, token.access_token
    finally:
        keys.revoke(key.id)


def _session(subject: Subject, token: str, box: Sandbox, **target: Any) -> sessions_pb2.Session:
    """Opens a session on `target`, or else on a new process."""
    target = target or {"process_id": box.start(["cat"]).id}
    request = sessions_pb2.CreateSessionRequest(sandbox_id=box.id, **target)
    management = subject.client._connection.management
    return management.attempt(request, sessions_pb2.Session, token, probes.CALL_SECONDS)


@contextlib.contextmanager
def _credentials(subject: Subject) -> Iterator[Credentials]:
    box = subject.create()
    with _key(subject, ["read", "exec"]) as (key, service):
        session = _session(subject, service, box)
        user = subject.client._connection.credential.token()
        kinds = {NONE: "", KEY: key.secret, SERVICE: service, USER: user, ATTACHMENT: session.token}
        yield Credentials(box, key, session, kinds)


def _expect_guarded(
    probe: probes.Probe | probes.E2bFileProbe,
    right: str,
    wrong: Mapping[str, str],
    refusals: set[str] = REFUSALS,
) -> None:
    """Checks that the probe is accepted with `right`, and refused with each of `wrong`."""
    answers = probe.send(right)
    control(set(answers.values()) == {probes.ACCEPTED}, f"the right credential got {answers}")
    faults = [
        f"{name} got {answer} over {protocol}"
        for name, credential in wrong.items()
        for protocol, answer in probe.send(credential).items()
        if answer not in refusals
    ]
    expect(not faults, f"at {probe.method} {probe.path}, {'; '.join(faults)}")


@check(
    "management",
    "Neither an API key nor an attachment token is a management token",
    control="a service token and a user's token make the same calls",
)
def management(subject: Subject) -> None:
    with _credentials(subject) as held:
        wrong = held.besides(SERVICE, USER)
        for right in (SERVICE, USER):
            _expect_guarded(
                probes.read_sandbox(subject.client, held.box.id), held.kinds[right], wrong
            )
        _expect_guarded(
            probes.renew_session(subject.client, held.session), held.kinds[SERVICE], wrong
        )


@check(
    "data-plane",
    "Only a session's own attachment token opens it",
    control="that token makes the same call",
)
def data_plane(subject: Subject) -> None:
    with _credentials(subject) as held:
        service = held.kinds[SERVICE]
        wrong = held.besides(ATTACHMENT) | {
            "another process's token": _session(subject, service, held.box).token,
            "a token for files": _session(subject, service, held.box, files=True).token,
        }
        _expect_guarded(probes.write_input(subject.client, held.session), held.session.token, wrong)


@check(
    "commands",
    "No token for a process, for files or for a port starts a command",
    control="a sandbox session's token does",
)
def commands(subject: Subject) -> None:
    client = subject.client
    with _credentials(subject) as held:
        service = held.kinds[SERVICE]
        whole = _session(subject, service, held.box, sandbox=True)
        _expect_guarded(probes.run_command(client, whole), whole.token, held.kinds)
        for name, session in (
            ("a process", held.session),
            ("files", _session(subject, service, held.box, files=True)),
            ("a port", _session(subject, service, held.box, port=80)),
        ):
            answers = probes.run_command(client, session).send(session.token)
            expect(set(answers.values()) <= REFUSALS, f"the token for {name} got {answers}")
        management = probes.read_sandbox(client, held.box.id)
        _expect_guarded(management, service, {"a sandbox session's token": whole.token})


@check(
    "accounts",
    "Only a user's token manages keys, and only an API key is exchanged for a token",
    control="each of those makes its call",
)
def accounts(subject: Subject) -> None:
    with _credentials(subject) as held:
        _expect_guarded(probes.list_keys(subject.client), held.kinds[USER], held.besides(USER))
        _expect_guarded(probes.exchange(subject.client), held.kinds[KEY], held.besides(KEY, NONE))


@check(
    "e2b-token",
    "An E2B sandbox token opens only its own sandbox, and nothing stands in for it",
    control="it reads a file in that sandbox",
)
def e2b_token(subject: Subject) -> None:
    client = subject.client
    with _credentials(subject) as held, _key(subject, ["read", "write", "exec"]) as (key, _):
        own, other = (
            probes.e2b_sandbox_token(client, key.secret, box.id)
            for box in (held.box, subject.create())
        )
        wrong = held.kinds | {"another sandbox's token": other}
        _expect_guarded(probes.E2bFileProbe(client, held.box.id, held.session), own, wrong)
        for probe, kind in (
            (probes.read_sandbox(client, held.box.id), SERVICE),
            (probes.write_input(client, held.session), ATTACHMENT),
            (probes.exchange(client), KEY),
        ):
            _expect_guarded(probe, held.kinds[kind], {"a sandbox token": own})


def _forgeries(token: str) -> dict[str, str]:
    claims = jwt.decode(token, options={"verify_signature": False})
    header = {"kid": jwt.get_unverified_header(token)["kid"]}
    key = Ed25519PrivateKey.generate()
    longer = jwt.encode(claims | {"exp": claims["exp"] + 1}, key, "EdDSA", header)
    return {
        "another signer's token": jwt.encode(claims, key, "EdDSA", header),
        "an unsigned token": jwt.encode(claims, "", "none", header),
        "an edited token": f"{longer.rpartition('.')[0]}.{token.rpartition('.')[2]}",
    }


@check(
    "forgery",
    "A token that is unsigned, edited or signed by another key opens nothing",
    control="the token that it was copied from does",
)
def forgery(subject: Subject) -> None:
    with _credentials(subject) as held:
        for probe, kind in (
            (probes.read_sandbox(subject.client, held.box.id), SERVICE),
            (probes.list_keys(subject.client), USER),
            (probes.write_input(subject.client, held.session), ATTACHMENT),
        ):
            _expect_guarded(probe, held.kinds[kind], _forgeries(held.kinds[kind]))


@check(
    "scopes-and-labels",
    "A key does nothing outside its scopes, or to a sandbox without its labels",
    control="a key with that scope and those labels does",
)
def scopes_and_labels(subject: Subject) -> None:
    other_labels = dict.fromkeys(subject.labels, "another")
    with (
        _credentials(subject) as held,
        _key(subject, ["write", "exec", "policy", "templates"]) as (_, unscoped),
        _key(subject, ["read"], other_labels) as (_, unlabelled),
    ):
        for read in (probes.read_sandbox, probes.read_report):
            probe, right = read(subject.client, held.box.id), held.kinds[SERVICE]
            _expect_guarded(probe, right, {"a key with every other scope": unscoped})
            _expect_guarded(probe, right, {"a key for other labels": unlabelled}, {"NOT_FOUND"})


@check(
    "revocation",
    f"A revoked key and the tokens from it end within {REVOCATION_SECONDS} seconds",
    control="each worked just before",
)
def revocation(subject: Subject) -> None:
    with _credentials(subject) as held:
        by_credential = {
            KEY: probes.exchange(subject.client),
            SERVICE: probes.read_sandbox(subject.client, held.box.id),
            ATTACHMENT: probes.write_input(subject.client, held.session),
        }
        for kind, probe in by_credential.items():
            _expect_guarded(probe, held.kinds[kind], {})
        subject.client.keys.revoke(held.key.id)

        def all_refused() -> bool:
            answers = (probe.send(held.kinds[kind]) for kind, probe in by_credential.items())
            return all({*each.values()} <= {"TOKEN_REVOKED", "UNAUTHENTICATED"} for each in answers)

        wait_until(all_refused, "a revoked key's tokens to end", timeout=REVOCATION_SECONDS)


@check(
    "projects",
    "Another project's admin finds neither a sandbox nor its session",
    control="the owner makes the same calls, and that admin's token works in their own project",
)
def projects(subject: Subject) -> None:
    if subject.stack is None:
        raise NotTested("it needs a second project, and a project cannot be removed again")
    client, name, password = subject.client, f"other-{secrets.token_hex(4)}", secrets.token_hex(16)
    client.projects.create(name, admin_username="admin", admin_password=password)
    token = client.login("admin", password, project=name).access_token
    with Client(client.url, access_token=token) as stranger:
        control(stranger.identity().project.name == name, "the other admin cannot log in")
        with _credentials(subject) as held:
            expect(not stranger.list(), "another project lists our sandbox")
            for probe in (
                probes.read_sandbox(client, held.box.id),
                probes.read_report(client, held.box.id),
                probes.renew_session(client, held.session),
            ):
                _expect_guarded(
                    probe, held.kinds[SERVICE], {"another project's admin": token}, {"NOT_FOUND"}
                )


CHECKS = [
    management,
    data_plane,
    commands,
    accounts,
    e2b_token,
    forgery,
    scopes_and_labels,
    revocation,
    projects,
]
