"""Turns a guest's bytes into bounded text, with invisible characters escaped."""

import base64
import codecs
import re
from collections.abc import Sequence
from typing import Literal

from sandmesh.mcp import limits

Encoding = Literal["text", "base64"]

# Controls other than tabs and line ends, marks that reorder text, and invisible characters. The
# joiners and the first variation selectors stay, since emoji and several scripts need them.
_HIDDEN = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e"
    r"\u2060-\u2069\ufeff\U000e0000-\U000e01ef]"
)
_LONGEST_CHARACTER = 4


def render(data: bytes, encoding: Encoding = "text") -> str:
    """Returns bytes as base64, or as text with invalid and invisible characters escaped."""
    if encoding == "base64":
        return base64.b64encode(data).decode()
    text = data.decode(errors="backslashreplace")
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)


def is_plain(data: bytes) -> bool:
    """Whether `render` gives it unchanged."""
    return render(data).encode() == data


def first(data: bytes, limit: int) -> bytes:
    """Returns at most the first `limit` bytes, splitting neither a character nor a CRLF."""
    if len(data) <= limit:
        return data
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[:limit])
    unfinished, _ = decoder.getstate()
    return data[: limit - len(unfinished)].removesuffix(b"\r")


def last(data: bytes, limit: int) -> bytes:
    """Returns at most the last `limit` bytes, from the start of a character."""
    tail = data[max(len(data) - limit, 0) :]
    continuing = re.match(rb"[\x80-\xbf]{0,%d}" % (_LONGEST_CHARACTER - 1), tail)
    return tail[continuing.end() :] if continuing else tail


def shortened(data: bytes, limit: int) -> str:
    """Renders at most `limit` bytes: the start and the end, and between them what is left out."""
    if len(data) <= limit:
        return render(data)
    start, end = first(data, limit // 2), last(data, limit // 2)
    return f"{render(start)}\n[{len(data) - len(start) - len(end)} bytes left out]\n{render(end)}"


def shares(texts: Sequence[bytes], room: int) -> list[int]:
    """Divides `room` evenly, but gives what short texts do not need to the longer ones."""
    sizes = [0] * len(texts)
    for done, index in enumerate(sorted(range(len(texts)), key=lambda each: len(texts[each]))):
        sizes[index] = min(len(texts[index]), room // (len(texts) - done))
        room -= sizes[index]
    return sizes


def quoted(words: str, limit: int = limits.MAX_ERROR_CHARACTERS) -> str:
    """Renders a name or a message that a guest chose, within `limit` bytes."""
    return shortened(words.encode(errors="backslashreplace"), limit)


class Excerpt:
    """Keeps the start and the end of a command's output, however long that is."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._start = b""
        self._end = b""

    def add(self, offset: int, data: bytes) -> None:
        """Appends a chunk. `offset` is past `size` where the server has already dropped bytes."""
        if offset == len(self._start):
            self._start += data[: self._limit - offset]
        self._end = ((self._end if offset == self.size else b"") + data)[-self._limit :]
        self.size = offset + len(data)

    def parts(self) -> tuple[bytes, bytes]:
        """Returns the start and the end. If the whole output fits, the end is empty."""
        if self.size == len(self._start):
            return self._start, b""
        return first(self._start, self._limit // 2), last(self._end, self._limit // 2)
