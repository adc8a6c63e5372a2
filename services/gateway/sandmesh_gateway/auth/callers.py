"""Parses a token into a `Caller`, and checks a caller against a method's permission."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sandmesh.v1.permissions_pb2 import (
    SESSION_KIND_FILES,
    SESSION_KIND_PROCESS,
    SESSION_KIND_SANDBOX,
    Permission,
    Scope,
)
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.rpc import ATTACHMENT_KEY, PRINCIPAL_KEY


class Kind(StrEnum):
    """The kind of a token."""

    USER = "user"
    SERVICE = "service"
    ATTACHMENT = "attachment"


_AUDIENCES = {
    Kind.USER: "sandmesh:management",
    Kind.SERVICE: "sandmesh:management",
    Kind.ATTACHMENT: "sandmesh:attach",
}
# Any other kind of session opens only the methods of its own kind.
_COVERS = {SESSION_KIND_SANDBOX: (SESSION_KIND_SANDBOX, SESSION_KIND_PROCESS, SESSION_KIND_FILES)}
_NAMES = {
    Kind.USER: "a user-session token",
    Kind.SERVICE: "a service token",
    Kind.ATTACHMENT: "an attachment token",
}


@dataclass(frozen=True)
class Caller:
    """The holder of a verified token."""

    kind: Kind
    identity: Principal | Attachment
    # The gRPC header that passes the identity to the service behind the gateway.
    metadata: tuple[str, bytes]
    key_id: str
    expire_time: float
    # Revoking any of these ends the token and its open calls.
    depends_on: frozenset[str]


def invalid_token() -> ServiceError:
    return ServiceError(Reason.UNAUTHENTICATED, "the token is not valid")


def bearer_token(authorization: str) -> str:
    """Extracts the token from an `Authorization` header."""
    scheme, _, token = authorization.strip().partition(" ")
    token = token.strip()
    if scheme.startswith("smk_") or token.startswith("smk_"):
        raise ServiceError(
            Reason.UNAUTHENTICATED,
            "that is an API key; exchange it for a token at POST /v1/tokens:exchange",
        )
    if scheme.lower() != "bearer" or not token:
        raise ServiceError(Reason.UNAUTHENTICATED, "send a token as `Authorization: Bearer TOKEN`")
    return token


def signing_key_id(token: str) -> str:
    """The id of the key that a token claims to be signed with. Nothing is verified."""
    try:
        return str(jwt.get_unverified_header(token)["kid"])
    except (jwt.PyJWTError, KeyError, ValueError, RecursionError):
        raise invalid_token() from None


def verify(token: str, key_id: str, key: Ed25519PublicKey) -> Caller:
    """Checks a token's signature and claims, which cannot change, so the result may be cached.

    `Verifier` checks expiry and revocation on each use.
    """
    try:
        claims = jwt.decode(
            token,
            key,
            algorithms=["EdDSA"],
            issuer="sandmesh",
            options={"verify_exp": False, "verify_iat": False, "verify_aud": False},
        )
        kind = Kind(claims["kind"])
        if claims["aud"] != _AUDIENCES[kind]:
            raise invalid_token()
        identity = _identity(kind, claims, key_id)
        expire_time = float(claims["exp"])
    except (jwt.PyJWTError, KeyError, TypeError, ValueError):
        raise invalid_token() from None
    depends_on = {key_id, identity.credential_id}
    header = PRINCIPAL_KEY
    if isinstance(identity, Attachment):
        depends_on.add(identity.session_id)
        header = ATTACHMENT_KEY
    metadata = (header, identity.SerializeToString())
    return Caller(kind, identity, metadata, key_id, expire_time, frozenset(depends_on))


def _identity(kind: Kind, claims: Mapping[str, Any], key_id: str) -> Principal | Attachment:
    common = {
        "project_id": claims["project_id"],
        "subject": claims["sub"],
        "credential_id": claims["credential_id"],
    }
    if kind is Kind.ATTACHMENT:
        return Attachment(
            **common,
            session_id=claims["session_id"],
            kind=claims["session_kind"],
            sandbox_id=claims["sandbox_id"],
            process_id=claims["process_id"],
            port=claims.get("port", 0),
            worker_address=claims.get("worker_address", ""),
            route_time=claims.get("route_time", 0),
        )
    # A newer token service may grant a scope that no method here asks for.
    scopes = [name for name in claims["scopes"] if name in Scope.DESCRIPTOR.values_by_name]
    common |= {"expire_time": claims["exp"], "signing_key_id": key_id}
    if kind is Kind.SERVICE:
        return Principal(**common, scopes=scopes, sandbox_labels=claims["sandbox_labels"])
    return Principal(**common, scopes=scopes, admin=claims["admin"], operator=claims["operator"])


def authorize(permission: Permission, caller: Caller) -> None:
    """Raises unless the caller has the permission."""
    identity = caller.identity
    match permission.WhichOneof("kind"), identity:
        case "session", Attachment() as attachment:
            if permission.session not in _COVERS.get(attachment.kind, (attachment.kind,)):
                raise ServiceError(Reason.PERMISSION_DENIED, "this is another kind of session")
        case "session", _:
            raise _wrong_kind(caller, "the attachment token of its session")
        case "authenticated", Principal():
            pass
        case "scope", Principal() as principal:
            if permission.scope not in principal.scopes:
                name = Scope.Name(permission.scope).removeprefix("SCOPE_").lower()
                raise ServiceError(Reason.MISSING_SCOPE, f"this call needs the `{name}` scope")
        case "authenticated" | "scope", _:
            raise _wrong_kind(caller, "a management token")
        case "user", _ if caller.kind is Kind.USER:
            pass
        case ("admin" | "operator") as title, _ if caller.kind is Kind.USER:
            if not getattr(identity, title):
                raise ServiceError(Reason.PERMISSION_DENIED, f"only an {title} can do this")
        case _:
            raise _wrong_kind(caller, "a user-session token, from POST /v1/tokens:login")


def _wrong_kind(caller: Caller, needed: str) -> ServiceError:
    return ServiceError(
        Reason.WRONG_TOKEN_KIND, f"this call needs {needed}, and was given {_NAMES[caller.kind]}"
    )
