"""Replaces secrets in a command's output with `***`, however that is cut into chunks."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import islice

MASK = b"***"
# A longer secret is masked piece by piece, which bounds what is held back and searched again.
_PIECE_BYTES = 1024
# A secret's lines are masked one by one too, since `echo $KEY` changes what is between them.
_MAX_LINES = 256
_MIN_LINE_BYTES = 8


def patterns_of(secrets: Iterable[bytes]) -> tuple[bytes, ...]:
    """What to search for, in sorted order."""
    values = [secret.strip() for secret in secrets]
    lines = (line.strip() for value in values for line in value.splitlines())
    values += list(islice((line for line in lines if len(line) >= _MIN_LINE_BYTES), _MAX_LINES))
    return tuple(sorted({piece for value in values if value for piece in _pieces(value)}))


def _pieces(value: bytes) -> list[bytes]:
    """Cuts a value up. The last piece takes the remainder, so that none is short."""
    starts = range(0, max(1, len(value) - _PIECE_BYTES + 1), _PIECE_BYTES)
    return [*(value[start : start + _PIECE_BYTES] for start in starts[:-1]), value[starts[-1] :]]


class Masker:
    """Masks one stream. It holds back an ending that could be the start of a secret."""

    def __init__(self, patterns: tuple[bytes, ...]) -> None:
        self._sorted = patterns
        self._longest_first = sorted(patterns, key=len, reverse=True)
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        cut = self._safe_end(data) if self._sorted else len(data)
        self._held = data[cut:]
        return self._masked(data[:cut])

    def flush(self) -> bytes:
        data, self._held = self._held, b""
        return self._masked(data)

    def _safe_end(self, data: bytes) -> int:
        first = max(0, len(data) - len(self._longest_first[0]))
        open_ends = (index for index in range(first, len(data)) if self._begins(data[index:]))
        cut = next(open_ends, len(data))
        # A whole secret that lies across the cut goes out now, masked.
        for pattern in self._longest_first:
            reach = len(pattern) - 1
            if (start := data.find(pattern, max(0, cut - reach), cut + reach)) >= 0:
                return start + len(pattern)
        return cut

    def _begins(self, ending: bytes) -> bool:
        index = bisect_right(self._sorted, ending)
        return index < len(self._sorted) and self._sorted[index].startswith(ending)

    def _masked(self, data: bytes) -> bytes:
        for pattern in self._longest_first:
            data = data.replace(pattern, MASK)
        return data
