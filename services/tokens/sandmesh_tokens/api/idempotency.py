"""Makes calls idempotent: a retry with the same `request_id` gets the first response.

A response may hold a new API key or a token, so it is stored encrypted. The key comes from the
request id, which is not stored, and from a secret that only the key file opens.
"""

import hmac
import os
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import Message

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import MAX_REQUEST_ID_LENGTH
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import requests

M = TypeVar("M", bound=Message)

_NONCE_BYTES = 12


@dataclass(frozen=True)
class IdempotencyKey(Generic[M]):
    """One caller's request id and request. Without an id, it finds and saves nothing."""

    _seed: bytes | None
    _request: bytes
    _response_type: type[M]

    @staticmethod
    def of(
        secret: bytes, subject: str, request: Message, response_type: type[M]
    ) -> "IdempotencyKey[M]":
        request_id: str = getattr(request, "request_id")  # noqa: B009
        if len(request_id) > MAX_REQUEST_ID_LENGTH:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"request_id is longer than {MAX_REQUEST_ID_LENGTH} characters",
                field="request_id",
            )
        seed = hmac.digest(secret, f"{subject}/{request_id}".encode(), "sha256")
        body = request.SerializeToString(deterministic=True)
        name = request.DESCRIPTOR.full_name.encode()
        return IdempotencyKey(seed if request_id else None, name + b"/" + body, response_type)

    def find(self, sql: sa.Connection) -> M | None:
        """Returns the saved response, if any. Raises if the id was used for another request."""
        if self._seed is None:
            return None
        row_id, cipher = _derive(self._seed)
        encrypted = sql.scalar(sa.select(requests.c.sealed_response).where(requests.c.id == row_id))
        if encrypted is None:
            return None
        try:
            # The request is the associated data, so only the same request can decrypt it.
            response = cipher.decrypt(
                encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], self._request
            )
        except InvalidTag:
            raise ServiceError(
                Reason.REQUEST_ID_REUSED,
                "this request_id was used for a different request; use a new one",
                field="request_id",
            ) from None
        return self._response_type.FromString(response)

    def save(self, sql: sa.Connection, project_id: str, response: M) -> M:
        """Encrypts and saves the response, and returns it."""
        if self._seed is not None:
            row_id, cipher = _derive(self._seed)
            nonce = os.urandom(_NONCE_BYTES)
            encrypted = nonce + cipher.encrypt(nonce, response.SerializeToString(), self._request)
            forget_time = time.time() + limits.REQUEST_RETENTION_SECONDS
            sql.execute(
                requests.insert().values(
                    id=row_id,
                    project_id=project_id,
                    sealed_response=encrypted,
                    forget_time=forget_time,
                )
            )
        return response


def _derive(seed: bytes) -> tuple[bytes, AESGCM]:
    return hmac.digest(seed, b"row", "sha256"), AESGCM(hmac.digest(seed, b"key", "sha256"))
