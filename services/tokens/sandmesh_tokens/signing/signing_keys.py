"""The stored signing keys: one that signs, and earlier ones whose tokens may be unexpired."""

import base64
import time

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sandmesh.v1.tokens_pb2 import JsonWebKey, JsonWebKeySet
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.keyring import Keyring
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import Row, count, signing_keys
from sandmesh_tokens.signing import revocations

_IS_CURRENT = signing_keys.c.sealed_private_key.is_not(None)


def current(sql: sa.Connection) -> Row:
    return sql.execute(signing_keys.select().where(_IS_CURRENT)).one()


def is_trusted(sql: sa.Connection, key_id: str) -> bool:
    """Whether what a key signed still counts."""
    return bool(count(sql, signing_keys, signing_keys.c.id == key_id))


def ensure(sql: sa.Connection, keyring: Keyring) -> Row:
    """Returns the current signing key, and makes one if there is none."""
    if not count(sql, signing_keys, _IS_CURRENT):
        rotate(sql, keyring, revoke_previous=False)
    return current(sql)


def rotate(sql: sa.Connection, keyring: Keyring, *, revoke_previous: bool) -> JsonWebKeySet:
    """Makes a new current key. Earlier keys still verify, unless `revoke_previous` is set."""
    if revoke_previous:
        withdrawn = sql.execute(signing_keys.delete().returning(signing_keys.c.id))
        revocations.revoke(sql, withdrawn.scalars().all())
    elif count(sql, signing_keys) >= limits.MAX_SIGNING_KEYS:
        raise ServiceError(
            Reason.QUOTA_EXCEEDED,
            f"{limits.MAX_SIGNING_KEYS} signing keys are still in use; wait a day, "
            "or rotate with revoke_previous",
        )
    forget_time = time.time() + limits.CREDENTIAL_REVOCATION_SECONDS
    sql.execute(
        signing_keys.update()
        .where(_IS_CURRENT)
        .values(sealed_private_key=None, forget_time=forget_time)
    )
    key_id, key = new_id("sig"), Ed25519PrivateKey.generate()
    sql.execute(
        signing_keys.insert().values(
            id=key_id,
            public_key=key.public_key().public_bytes_raw(),
            sealed_private_key=keyring.seal(key.private_bytes_raw(), key_id),
        )
    )
    return key_set(sql)


def key_set(sql: sa.Connection) -> JsonWebKeySet:
    """Returns the public keys, newest first."""
    rows = sql.execute(
        sa.select(signing_keys.c.id, signing_keys.c.public_key).order_by(
            signing_keys.c.forget_time.desc().nulls_first()
        )
    )
    return JsonWebKeySet(
        keys=[
            JsonWebKey(
                kty="OKP",
                crv="Ed25519",
                x=base64.urlsafe_b64encode(row.public_key).decode().rstrip("="),
                kid=row.id,
                use="sig",
                alg="EdDSA",
            )
            for row in rows
        ]
    )
