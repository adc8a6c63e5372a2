"""Encodes and decodes the frames between worker and agent.

The byte stream can be cut anywhere, and may begin with another stream's end.

A frame is a zero, a 3-byte length, a zero, the payload and a zero. A conversation begins with
`MARKER`, which payloads are escaped never to contain, so a reader finds it even in mid-frame.
The marker has no zero byte, so it can neither span frames nor pass for the end of a cut one.
"""

VERSION = 2
# The peer chooses the frame length, so it must not choose our allocation.
MAX_FRAME_BYTES = 2 << 20
# The most output or input in one frame, so that no stream holds up the others for long.
MAX_CHUNK_BYTES = 64 << 10

_PREFIX = b"\xf5sandmesh-sync\xfe"
_ESCAPED = _PREFIX + b"\x02"
MARKER = _PREFIX + b"\x01"
_HEADER_BYTES = 5


class FramingError(Exception):
    """The bytes are not a frame. The decoder now waits for a marker."""


def encode(payload: bytes) -> bytes:
    payload = payload.replace(_PREFIX, _ESCAPED)
    return b"\0%b\0%b\0" % (len(payload).to_bytes(3, "big"), payload)


class Decoder:
    """Yields the frames that follow the latest marker."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._synchronised = False

    def feed(self, data: bytes | memoryview) -> bool:
        """Takes more bytes, and says whether a new conversation began in them."""
        unsearched = max(0, len(self._buffer) - len(MARKER) + 1)
        self._buffer += data
        found = self._buffer.rfind(MARKER, unsearched)
        if found >= 0:
            del self._buffer[: found + len(MARKER)]
            self._synchronised = True
        elif not self._synchronised:
            del self._buffer[: -len(MARKER)]
        return found >= 0

    def take(self) -> bytes | None:
        """The next whole payload, if there is one."""
        buffer = self._buffer
        if not self._synchronised or len(buffer) < _HEADER_BYTES:
            return None
        length = int.from_bytes(buffer[:4], "big")
        end = _HEADER_BYTES + length
        if length > MAX_FRAME_BYTES or buffer[4] or (len(buffer) > end and buffer[end]):
            self._synchronised = False
            raise FramingError("bytes that are not a frame")
        if len(buffer) <= end:
            return None
        payload = bytes(memoryview(buffer)[_HEADER_BYTES:end])
        del buffer[: end + 1]
        return payload.replace(_ESCAPED, _PREFIX)
