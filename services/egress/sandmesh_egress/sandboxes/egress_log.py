"""One sandbox's decisions: bounded, printable, and kept until the sandbox is forgotten."""

import base64
import heapq
import time
from collections import deque
from collections.abc import Iterable
from copy import copy
from operator import attrgetter
from pathlib import Path

from google.protobuf.message import DecodeError

from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh_egress import limits
from sandmesh_egress.sandboxes.journal import Journal

_TEXT_FIELDS = ("host", "method", "path", "rule", "reason")
_MAX_COUNT = 2**31 - 1
_identity = attrgetter("kind", "allowed", "port", *_TEXT_FIELDS)
_texts = attrgetter(*_TEXT_FIELDS)
_sequence = attrgetter("sequence")


def printable(text: str) -> str:
    """Escapes and truncates a guest's text."""
    text = text[: limits.MAX_LOG_TEXT + 1]
    if not (text.isascii() and text.isprintable()):
        text = text.encode("unicode_escape").decode()
    return text if len(text) <= limits.MAX_LOG_TEXT else text[: limits.MAX_LOG_TEXT - 3] + "..."


def _make_printable(entry: EgressLogEntry) -> None:
    # Most entries are short and printable already, and one test of them whole is cheaper.
    whole = "".join(_texts(entry))
    if len(whole) <= limits.MAX_LOG_TEXT and whole.isascii() and whole.isprintable():
        return
    for name in _TEXT_FIELDS:
        setattr(entry, name, printable(getattr(entry, name)))


def _encode(entry: EgressLogEntry) -> str:
    return base64.b64encode(entry.SerializeToString()).decode()


def _decode(records: Iterable[object]) -> list[EgressLogEntry]:
    """A later record of the same entry has its later count."""
    entries = {}
    for record in records:
        try:
            entry = EgressLogEntry.FromString(base64.b64decode(str(record)))
        except (DecodeError, ValueError):
            continue
        _make_printable(entry)
        entries[entry.sequence] = entry
    return sorted(entries.values(), key=_sequence)


class EgressLog:
    """A sandbox's log, in memory and in a journal. Repeats are counted in one entry."""

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path)
        self._by_verdict: dict[bool, deque[EgressLogEntry]] = {}
        self._last = 0
        # Entries that a repeat may still be counted in, oldest first, each with its deadline.
        self._mergeable: dict[object, tuple[EgressLogEntry, float]] = {}
        # When each of the latest repeats of a denial came, with its entry's sequence.
        self._repeats: deque[tuple[int, int]] = deque(maxlen=limits.MAX_LOG_ENTRIES)
        self._load(_decode(self._journal.read()))

    @property
    def dropped(self) -> int:
        return self._last - self._size

    @property
    def _size(self) -> int:
        return len(self._by_verdict[False]) + len(self._by_verdict[True])

    def add(self, entry: EgressLogEntry) -> None:
        _make_printable(entry)
        now, identity = time.monotonic(), _identity(entry)
        earlier, deadline = self._mergeable.get(identity, (None, 0.0))
        if earlier is not None and now < deadline:
            entry = earlier
            entry.count = min(entry.count + 1, _MAX_COUNT)
            if not entry.allowed:
                self._repeats.append((time.time_ns(), entry.sequence))
        else:
            self._last += 1
            entry.sequence, entry.count = self._last, 1
            stamp = entry.time
            stamp.seconds, stamp.nanos = divmod(time.time_ns(), 10**9)
            self._by_verdict[entry.allowed].append(entry)
            self._mergeable.pop(identity, None)
            self._mergeable[identity] = entry, now + limits.LOG_MERGE_SECONDS
            if len(self._mergeable) > limits.MAX_LOG_ENTRIES:
                del self._mergeable[next(iter(self._mergeable))]
        if self._journal.needs_rewrite(self._size):
            self._journal.rewrite(self.export())
        else:
            self._journal.append(_encode(entry))

    def read(self, after_sequence: int, limit: int, denied_only: bool) -> list[EgressLogEntry]:
        # A reader goes on from the last sequence that it saw, and would miss a count that rose.
        self._mergeable.clear()
        entries = self._by_verdict[False] if denied_only else self._entries()
        found = [entry for entry in entries if entry.sequence > after_sequence]
        return found[:limit] if limit > 0 else found

    def denied_since(self, nanos: int) -> list[EgressLogEntry]:
        """The denials from a time on. An older entry counts only its repeats since then."""
        repeats: dict[int, list[int]] = {}
        for when, sequence in self._repeats:
            if when >= nanos:
                repeats.setdefault(sequence, []).append(when)
        found = []
        for entry in self._by_verdict[False]:
            if entry.time.ToNanoseconds() >= nanos:
                found.append(entry)
            elif times := repeats.get(entry.sequence):
                found.append(part := copy(entry))
                part.time.FromNanoseconds(times[0])
                part.count = len(times)
        return sorted(found, key=lambda entry: entry.time.ToNanoseconds())

    def export(self) -> list[str]:
        return [_encode(entry) for entry in self._entries()]

    def restore(self, records: Iterable[object]) -> None:
        """Takes an exported log, unless this one has got further."""
        entries = _decode(records)
        if entries and entries[-1].sequence > self._last:
            self._load(entries)
            self._journal.rewrite(self.export())

    def _entries(self) -> Iterable[EgressLogEntry]:
        return heapq.merge(*self._by_verdict.values(), key=_sequence)

    def _load(self, entries: list[EgressLogEntry]) -> None:
        self._by_verdict = {
            allowed: deque((e for e in entries if e.allowed == allowed), limits.MAX_LOG_ENTRIES)
            for allowed in (False, True)
        }
        self._last = entries[-1].sequence if entries else 0
        self._mergeable.clear()
