"""Creates, checks and revokes API keys.

A secret has 256 random bits, so a fast hash is enough to store.
"""

import hashlib
import json
import secrets
import time

import sqlalchemy as sa

from sandmesh.v1 import api_keys_pb2
from sandmesh.v1.api_keys_pb2 import ApiKey
from sandmesh.v1.permissions_pb2 import Scope
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.labels import LABEL_KEY, LABEL_KEY_RULE, MAX_LABEL_VALUE_LENGTH
from sandmesh_common.paging import Page
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import Row, api_keys, count, timestamp
from sandmesh_tokens.roles import ALL_SCOPES
from sandmesh_tokens.signing import revocations

_ACTIVE = api_keys.c.revoke_time.is_(None)
# The last second that a protobuf timestamp can hold, in the year 9999.
_END_OF_TIME = 253_402_300_799


def to_message(row: Row) -> ApiKey:
    return ApiKey(
        id=row.id,
        display_name=row.display_name,
        scopes=row.scopes,
        sandbox_labels=row.sandbox_labels,
        expire_time=timestamp(row.expire_time),
        creator_id=row.creator_id,
        create_time=timestamp(row.create_time),
        revoke_time=timestamp(row.revoke_time),
    )


def new_secret() -> str:
    return f"smk_{secrets.token_hex(32)}"


def replace_first(sql: sa.Connection, project_id: str, secret: str) -> None:
    """Makes `secret` the one key that no user created."""
    if count(sql, api_keys, api_keys.c.secret_hash == _hash(secret)):
        raise ServiceError(Reason.ALREADY_EXISTS, "this API key has been used; give a new one")
    revoke_where(sql, api_keys.c.creator_id == "")
    create(sql, project_id, "", ApiKey(display_name="First key", scopes=ALL_SCOPES), secret)


def create(
    sql: sa.Connection, project_id: str, creator_id: str, key: ApiKey, secret: str = ""
) -> ApiKey:
    """Adds a key, and returns it with its secret, which is not stored."""
    _validate(key)
    held = count(sql, api_keys, api_keys.c.project_id == project_id, _ACTIVE)
    if held >= limits.MAX_API_KEYS_PER_PROJECT:
        raise ServiceError(
            Reason.QUOTA_EXCEEDED,
            f"a project has at most {limits.MAX_API_KEYS_PER_PROJECT} API keys; revoke some",
        )
    now = time.time()
    secret = secret or new_secret()
    values = {
        "id": new_id("key"),
        "project_id": project_id,
        "secret_hash": _hash(secret),
        "display_name": key.display_name,
        "scopes": [Scope.Name(scope) for scope in sorted(set(key.scopes))],
        "sandbox_labels": dict(key.sandbox_labels),
        "creator_id": creator_id,
        "create_time": now,
        "expire_time": _expiry(key, now),
    }
    created = to_message(sql.execute(api_keys.insert().values(values).returning(api_keys)).one())
    created.secret = secret
    return created


def authenticate(sql: sa.Connection, secret: str) -> Row:
    """Returns the key with this secret. Raises if it is unknown, expired or revoked."""
    # A key that was read from a file may have a byte-order mark and a line ending.
    secret = secret.strip("\ufeff \t\r\n")
    if not secret:
        raise ServiceError(Reason.INVALID_FIELD, "api_key is required", field="api_key")
    return _get_valid(sql, api_keys.c.secret_hash == _hash(secret))


def get_valid(sql: sa.Connection, key_id: str) -> Row:
    """Returns the key with this id. Raises if it is unknown, expired or revoked."""
    return _get_valid(sql, api_keys.c.id == key_id)


def _get_valid(sql: sa.Connection, which: sa.ColumnElement[bool]) -> Row:
    row = sql.execute(api_keys.select().where(which)).first()
    if row is None:
        raise ServiceError(Reason.UNAUTHENTICATED, "the API key is not valid", field="api_key")
    if row.expire_time is not None and row.expire_time <= time.time():
        raise ServiceError(Reason.UNAUTHENTICATED, "the API key has expired", field="api_key")
    if row.revoke_time is not None:
        raise ServiceError(Reason.UNAUTHENTICATED, "the API key was revoked", field="api_key")
    return row


def get(sql: sa.Connection, project_id: str, key_id: str) -> Row:
    query = api_keys.select().where(api_keys.c.project_id == project_id, api_keys.c.id == key_id)
    if row := sql.execute(query).one_or_none():
        return row
    # Not quoted: someone may have passed the secret in place of the id.
    raise ServiceError(Reason.NOT_FOUND, "no API key has this id", field="api_key_id")


def list_page(
    sql: sa.Connection, project_id: str, request: api_keys_pb2.ListApiKeysRequest
) -> api_keys_pb2.ListApiKeysResponse:
    page = Page.of(request.page_size, request.page_token, "keys", project_id, request.show_revoked)
    query = api_keys.select().where(api_keys.c.project_id == project_id, api_keys.c.id > page.after)
    if not request.show_revoked:
        query = query.where(_ACTIVE)
    found = sql.execute(query.order_by(api_keys.c.id).limit(page.fetch)).all()
    rows, token = page.cut(found, key=lambda row: row.id)
    return api_keys_pb2.ListApiKeysResponse(api_keys=map(to_message, rows), next_page_token=token)


def revoke(sql: sa.Connection, project_id: str, key_id: str) -> ApiKey:
    revoke_where(sql, api_keys.c.project_id == project_id, api_keys.c.id == key_id)
    return to_message(get(sql, project_id, key_id))


def revoke_where(sql: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    statement = api_keys.update().where(_ACTIVE, *conditions).values(revoke_time=time.time())
    revoked = sql.execute(statement.returning(api_keys.c.id, api_keys.c.project_id))
    revocations.revoke_of_projects(sql, revoked.all())


def count_expired(sql: sa.Connection) -> int:
    """Counts the keys that have expired and are not yet revoked."""
    return count(sql, api_keys, _ACTIVE, api_keys.c.expire_time <= time.time())


def revoke_expired(sql: sa.Connection) -> None:
    revoke_where(sql, api_keys.c.expire_time <= time.time())


def _hash(secret: str) -> str:
    return f"sha256:{hashlib.sha256(secret.encode()).hexdigest()}"


def _invalid(name: str, problem: str, reason: Reason = Reason.INVALID_FIELD) -> ServiceError:
    return ServiceError(reason, f"api_key.{name} {problem}", field=f"api_key.{name}")


def _validate(key: ApiKey) -> None:
    if not key.scopes or not set(key.scopes) <= set(ALL_SCOPES):
        raise _invalid("scopes", f"needs one or more of {', '.join(map(Scope.Name, ALL_SCOPES))}")
    if key.secret:
        raise _invalid("secret", "is chosen by the server")
    if len(key.display_name) > limits.MAX_DISPLAY_NAME_LENGTH or not key.display_name.isprintable():
        raise _invalid(
            "display_name", f"must be at most {limits.MAX_DISPLAY_NAME_LENGTH} printable characters"
        )
    labels = dict(key.sandbox_labels)
    if len(labels) > limits.MAX_KEY_LABELS or len(json.dumps(labels)) > limits.MAX_KEY_LABEL_BYTES:
        raise _invalid(
            "sandbox_labels",
            f"holds at most {limits.MAX_KEY_LABELS} labels and {limits.MAX_KEY_LABEL_BYTES} bytes",
            Reason.LIMIT_EXCEEDED,
        )
    # A key limited to a label that no sandbox can have would see nothing, and create nothing.
    for name, value in labels.items():
        if not LABEL_KEY.fullmatch(name):
            raise _invalid("sandbox_labels", f"has the key {name[:80]!r}; {LABEL_KEY_RULE}")
        if len(value) > MAX_LABEL_VALUE_LENGTH or not value.isprintable():
            raise _invalid(
                "sandbox_labels",
                f"takes values of {MAX_LABEL_VALUE_LENGTH} printable characters at most",
            )


def _expiry(key: ApiKey, now: float) -> float | None:
    match key.WhichOneof("expiration"):
        case "ttl":
            name, expiry = "ttl", now + key.ttl.seconds + key.ttl.nanos / 1e9
        case "expire_time":
            name, expiry = "expire_time", key.expire_time.seconds + key.expire_time.nanos / 1e9
        case _:
            return None
    if not now < expiry <= _END_OF_TIME:
        raise _invalid(name, "must end in the future, and before the year 10000")
    return expiry
