"""Makes calls idempotent: a retry with the same `request_id` gets the first response.

A response may hold a new API key or a token, so it is stored encrypted. The key comes from the
request id, which is not stored, and from a secret that only the key file opens.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from google.protobuf.message import Message

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import MAX_REQUEST_ID_LENGTH
from sandmesh_tokens import limits
from sandmesh_tokens.db.sealed_rows import SealedRow

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class IdempotencyKey(Generic[M]):
    """One caller's request id and request. Without an id, it finds and saves nothing."""

    _row: SealedRow | None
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
        row = SealedRow(secret, f"{subject}/{request_id}") if request_id else None
        body = request.SerializeToString(deterministic=True)
        name = request.DESCRIPTOR.full_name.encode()
        return IdempotencyKey(row, name + b"/" + body, response_type)

    def find(self, sql: sa.Connection) -> M | None:
        """Returns the saved response, if any. Raises if the id was used for another request."""
        try:
            # The request is the associated data, so only the same request can decrypt it.
            response = self._row.read(sql, self._request) if self._row else None
        except InvalidTag:
            raise ServiceError(
                Reason.REQUEST_ID_REUSED,
                "this request_id was used for a different request; use a new one",
                field="request_id",
            ) from None
        return None if response is None else self._response_type.FromString(response)

    def save(
        self,
        sql: sa.Connection,
        project_id: str,
        response: M,
        seconds: float = limits.REQUEST_RETENTION_SECONDS,
    ) -> M:
        """Encrypts and saves the response, and returns it."""
        if self._row:
            self._row.save(sql, project_id, response.SerializeToString(), self._request, seconds)
        return response
