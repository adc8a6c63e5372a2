"""Decodes gzip and multipart uploads as streams. A stream raises if its file is cut off."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits

_GZIP = 16 + zlib.MAX_WBITS


def _malformed(problem: str) -> ServiceError:
    return ServiceError(Reason.MALFORMED_REQUEST, f"the upload {problem}")


async def gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    member = zlib.decompressobj(_GZIP)
    async for chunk in chunks:
        while True:
            if member.eof and chunk:
                member = zlib.decompressobj(_GZIP)
            try:
                data = member.decompress(chunk, limits.CHUNK_BYTES)
            except zlib.error:
                raise _malformed("is not valid gzip") from None
            chunk = member.unused_data if member.eof else member.unconsumed_tail
            if data:
                yield data
            if not chunk and (member.eof or not data):
                break
            await asyncio.sleep(0)
    if not member.eof:
        raise _malformed("ends in the middle of its gzip stream")


class Form:
    """A `multipart/form-data` body. Read each file's `content` to its end before the next."""

    def __init__(self, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise _malformed("has no boundary in its content type")
        self._chunks = chunks
        # A part's headers, chunks of its content, and `None` for its end.
        self._found: deque[bytearray | bytes | None] = deque()
        self._headers = bytearray()
        self._ended = False
        self._other_fields = 0
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._take_header,
                    "on_header_value": self._take_value,
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._end_headers,
                    "on_part_data": lambda data, start, end: self._found.append(
                        bytes(data[start:end])
                    ),
                    "on_part_end": lambda: self._found.append(None),
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise _malformed("has a boundary that is too long") from None
        self._in_value = False

    async def next_name(self) -> str | None:
        """The next file's name, which may be empty, or `None` after the last.

        As on E2B, fields that are not named `file` are passed over, so that an HTML form works.
        """
        while await self._fill():
            headers = self._found.popleft()
            assert isinstance(headers, bytearray)
            try:
                options = parse_options_header(_disposition(headers))[1]
                name = options.get(b"filename", b"").decode()
            except UnicodeError:
                raise _malformed("has a file name that is not UTF-8") from None
            if options.get(b"name") == b"file":
                # The escapes that HTML forms use. They leave a `%` as it is.
                return name.replace("%22", '"').replace("%0D", "\r").replace("%0A", "\n")
            self._other_fields += 1
            if self._other_fields > limits.MAX_OTHER_FIELDS:
                raise _malformed("has too many fields that are not named `file`")
            async for _ in self.content():
                pass
        return None

    async def content(self) -> AsyncIterator[bytes]:
        while await self._fill() and self._found[0] is not None:
            chunks = []
            while self._found and isinstance(chunk := self._found[0], bytes):
                chunks.append(chunk)
                self._found.popleft()
            yield b"".join(chunks)
        self._found.popleft()

    async def _fill(self) -> bool:
        while not self._found and not self._ended:
            if (chunk := await anext(self._chunks, None)) is None:
                raise _malformed("ends before its last boundary")
            try:
                self._parser.write(chunk)
            except FormParserError:
                raise _malformed("is not valid multipart/form-data") from None
        return bool(self._found)

    def _take_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > limits.MAX_PART_HEADER_BYTES:
            raise _malformed("has a part whose headers are too long")

    def _take_value(self, data: bytes, start: int, end: int) -> None:
        if not self._in_value:
            self._headers += b":"
        self._in_value = True
        self._take_header(data, start, end)

    def _end_header(self) -> None:
        self._headers += b"\n"
        self._in_value = False

    def _end_headers(self) -> None:
        self._found.append(self._headers)
        self._headers = bytearray()

    def _end(self) -> None:
        self._ended = True


def _disposition(headers: bytearray) -> bytes:
    for line in bytes(headers).split(b"\n"):
        name, _, value = line.partition(b":")
        if name.lower() == b"content-disposition":
            return value
    return b""
