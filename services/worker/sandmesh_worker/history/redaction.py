"""Cuts a command to size, and masks what is secret in it, before a report stores it."""

import re
from collections.abc import Iterable

from sandmesh.v1.processes_pb2 import Process
from sandmesh.v1.reports_pb2 import ReportedCommand
from sandmesh_common import stays
from sandmesh_worker.guest.masking import MASK, Masker, patterns_of

# Masking `1` or `false` would make commands unreadable, and hide nothing.
_MIN_MASKED_LENGTH = 6
# Less than the egress log keeps of a path, so that a value which it cut in two is still masked.
_MAX_TEXT_BYTES = 250
# Each has two groups: what stays, and what is masked. A NUL parts the arguments.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        # A URL's query. It matches a URL without one too, so that nothing is searched twice.
        rb"(://[^\s\0?'\"]*\??)([^\s\0'\"]*)",
        # A URL's password.
        rb"(://[^\s\0/:@'\"]*+:)([^\s\0/@'\"]++)(?=@)",
        # The value of a header that is given as to curl or wget.
        rb"((?<![\w-])(?:-H|--header)[\0 =]?['\"]?[\w-]++: ?)([^\0\n'\"]+)",
    )
]


def patterns(values: Iterable[str]) -> tuple[bytes, ...]:
    """What to search for, in order to mask these values."""
    return patterns_of(
        value.encode() for value in values if len(value.strip()) >= _MIN_MASKED_LENGTH
    )


def mask(text: str, hidden: tuple[bytes, ...], most_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Cuts `text` and masks it. The cut leaves no beginning of a hidden value."""
    data, masker = text[: most_bytes + 1].encode(), Masker(hidden)
    if len(data) > most_bytes:
        data = masker.feed(data[:most_bytes])
    elif any(pattern in data for pattern in hidden):
        data = masker.feed(data) + masker.flush()
    for pattern in _CREDENTIALS:
        data = pattern.sub(lambda found: found[1] + (found[2] and MASK), data)
    return data.decode(errors="ignore")


def describe(process: Process, hidden: tuple[bytes, ...], *, only_program: bool) -> ReportedCommand:
    """Makes the command that a report keeps, without its id and times."""
    argv = process.argv[: 1 if only_program else stays.MAX_ARGV_BYTES]
    line = "\0".join(argv)
    return ReportedCommand(
        argv=mask(line, hidden, stays.MAX_ARGV_BYTES).split("\0"),
        argv_truncated=len(argv) < len(process.argv) or len(line.encode()) > stays.MAX_ARGV_BYTES,
        cwd=process.cwd and mask(process.cwd, hidden),
        user=process.user and mask(process.user, hidden),
        shell=process.shell,
        context=process.context,
    )
