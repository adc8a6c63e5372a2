"""Stores secrets for a while, each under a key that is derived from something else and not kept."""

import hmac
import os
import time

import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandmesh_tokens.db.schema import requests

_NONCE_BYTES = 12


class SealedRow:
    """The row that `name` finds and decrypts, together with a `secret` from the key file."""

    def __init__(self, secret: bytes, name: str) -> None:
        seed = hmac.digest(secret, name.encode(), "sha256")
        self._id = hmac.digest(seed, b"row", "sha256")
        self._cipher = AESGCM(hmac.digest(seed, b"key", "sha256"))

    def save(
        self, sql: sa.Connection, project_id: str, content: bytes, context: bytes, seconds: float
    ) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        sql.execute(
            requests.insert().values(
                id=self._id,
                project_id=project_id,
                sealed_response=nonce + self._cipher.encrypt(nonce, content, context),
                forget_time=time.time() + seconds,
            )
        )

    def read(self, sql: sa.Connection, context: bytes) -> bytes | None:
        """Returns the content, if any. Raises `InvalidTag` if it was saved with another context."""
        query = sa.select(requests.c.sealed_response).where(requests.c.id == self._id)
        return self._open(sql.scalar(query), context)

    def take(self, sql: sa.Connection, context: bytes) -> bytes | None:
        """Deletes the row and returns its content, unless its time is up."""
        live = (requests.c.id == self._id, requests.c.forget_time > time.time())
        query = requests.delete().where(*live).returning(requests.c.sealed_response)
        return self._open(sql.scalar(query), context)

    def _open(self, sealed: bytes | None, context: bytes) -> bytes | None:
        if sealed is None:
            return None
        return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
