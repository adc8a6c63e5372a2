"""One HTTP request from Envoy, and its response. The body of either may be a stream."""

from collections.abc import AsyncIterator, Iterable

from aiohttp import web

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.limits import MAX_REQUEST_BYTES


def too_large() -> ServiceError:
    return ServiceError(
        Reason.LIMIT_EXCEEDED, f"a request may be at most {MAX_REQUEST_BYTES >> 20} MiB"
    )


class Exchange:
    """Reads a request, and streams a response that looks whole only once `end` is called."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.verb = request.method
        # Still escaped, and ASCII: the parser refuses any other byte.
        self.target = request.raw_path
        self.path, _, self.query = self.target.partition("?")
        # As Latin-1. aiohttp's own text may have surrogates, which no message can carry.
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in request.raw_headers:
            name, value = raw_name.decode().lower(), raw_value.decode("latin-1")
            if name == "cookie" and name in self.headers:
                value = f"{self.headers[name]}; {value}"
            self.headers[name] = value
        self.media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        self.response = web.StreamResponse()
        self._request = request
        # What is left of the response's `Content-Length`, if it has one.
        self._missing_bytes: int | None = None
        self._last_chunk = b""

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body, and raises if it is cut off."""
        try:
            async for chunk in self._request.content.iter_any():
                yield chunk
        except (OSError, web.RequestPayloadError):
            raise ServiceError(Reason.MALFORMED_REQUEST, "the request was cut off") from None

    async def body(self) -> bytes:
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large()
        return bytes(body)

    async def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.response.set_status(status)
        self.response.headers.extend(headers)
        self._missing_bytes = None if self.verb == "HEAD" else self.response.content_length
        await self.response.prepare(self._request)

    async def write(self, data: bytes) -> None:
        """Sends part of the body, and waits while the client is behind."""
        if self._missing_bytes is not None:
            self._missing_bytes -= len(data)
            if self._missing_bytes < 0:
                raise ServiceError(Reason.GUEST_FAILED, "the body is longer than was announced")
            if not self._missing_bytes:
                # A client with all its bytes takes that for success, so the last ones wait.
                self._last_chunk += data
                return
        await self.response.write(data)

    async def end(self) -> None:
        if self._missing_bytes:
            raise ServiceError(Reason.GUEST_FAILED, "the body is shorter than was announced")
        await self.response.write_eof(self._last_chunk)
