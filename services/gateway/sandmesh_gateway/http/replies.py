"""HTTP responses that the gateway makes itself."""

import json
import math
from dataclasses import dataclass

from sandmesh_common.errors import ServiceError
from sandmesh_gateway.http import errors


@dataclass(frozen=True)
class Reply:
    """A whole HTTP response, held in memory."""

    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()
    content_type: str = "application/json"

    @classmethod
    def of(cls, error: ServiceError) -> "Reply":
        status = errors.HTTP_STATUSES[error.code]
        headers = []
        if status == 401:
            headers.append(("www-authenticate", "Bearer"))
        if error.retry_after is not None:
            headers.append(("retry-after", str(math.ceil(error.retry_after))))
        return cls(status, json.dumps(errors.to_json(error)).encode() + b"\n", tuple(headers))

    @property
    def all_headers(self) -> list[tuple[str, str]]:
        length = str(len(self.body))
        return [("content-type", self.content_type), ("content-length", length), *self.headers]


def json_reply(status: int, body: object, *headers: tuple[str, str]) -> Reply:
    return Reply(status, json.dumps(body).encode(), headers)
