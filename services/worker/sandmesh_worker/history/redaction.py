"""Cuts a command to size, and masks what is secret in it, before a report stores it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from sandmesh.v1.processes_pb2 import Process
from sandmesh.v1.reports_pb2 import ReportedCommand
from sandmesh_common import stays
from sandmesh_worker.guest.masking import MASK, patterns_of

# Masking `1` or `false` would make commands unreadable, and hide nothing.
_MIN_MASKED_LENGTH = 6
# Less than the egress log keeps of a path, so that a value which it cut in two is still masked.
_MAX_TEXT_BYTES = 250

# In all of these, a NUL parts the arguments. A quote that is never closed runs to the next NUL.
_QUOTED = (
    rb"(?:\"{3}[^\0]*?(?:\"{3}|(?=\0)|\Z)|'{3}[^\0]*?(?:'{3}|(?=\0)|\Z)"
    rb"|\\\"(?:(?!\\\")[^\0])*+(?:\\\")?|\"(?:\\[^\0]|[^\"\0])*+\"?|'[^'\0]*+'?|`[^`\0]*+`?)"
)
# Not the closing quote of a string that the match began in.
_OPENS = rb"(?![\"'`](?:[\s\0,)]|\Z))"
# A shell's word. It also ends where a string does in a list or a call.
_WORD = rb"%b?+(?:(?<![\"'`])[,)\]}]|%b%b|\\[^\0]|[^\s\0\"'`;&|,)\]}])*+" % (
    _QUOTED,
    _OPENS,
    _QUOTED,
)
_HEADER_FLAG = rb"(?<![\w-])(?:-[a-zA-Z#]{0,8}H|--(?:proxy-)?header)"
_HEADER_NAME = rb"[\w-]++: ?"
_CREDENTIAL_NAME = (
    rb"\b(?=\w*?(?i:key|token|secret|pass|credential|auth(?!or(?!i[sz]))))(?P<name>\w++)"
)
# What is masked runs from the group `value` to the end of the match.
_ASSIGNMENTS = [
    re.compile(pattern)
    for pattern in (
        # As in a shell. A bare `key=` is Python's, for sorting.
        rb"(?!key=)%b\+?=(?!=)(?P<value>)\$?%b" % (_CREDENTIAL_NAME, _WORD),
        # A string, as in Python, JavaScript or JSON.
        rb"%b['\"]?\]?[ \t]*+[=:][ \t]*+(?P<value>)[bfr]?%b%b"
        % (_CREDENTIAL_NAME, _OPENS, _QUOTED),
        # A whole argument, as to `env`. After `-c` it is a script.
        rb"\0(?<!-c\0)(?<!-[a-z]c\0)%b=(?P<value>)[^\0]*+" % _CREDENTIAL_NAME,
    )
]
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        # A URL's query. It matches a URL without one too, so that nothing is searched twice.
        rb"://[^\s\0?'\"]*+\??(?P<value>)[^\s\0'\"]*+",
        # A URL's password.
        rb"://[^\s\0/:@'\"]*+:(?P<value>)[^\s\0/'\"]+(?=@)",
        # A header's value, as given to curl or wget: in an argument, in quotes, or in neither.
        rb"\0%b[\0=]?%b(?P<value>)[^\0]*+" % (_HEADER_FLAG, _HEADER_NAME),
        rb"%b(?:['\"],)?(?:[\s=]|\\\n)*+(?=\\?(?P<quote>['\"])%b(?P<value>))%b"
        % (_HEADER_FLAG, _HEADER_NAME, _WORD),
        rb"%b[ \t=]*+%b(?P<value>)[^\0\n]*+" % (_HEADER_FLAG, _HEADER_NAME),
    )
]


def patterns(values: Iterable[str]) -> tuple[bytes, ...]:
    """What to search for, in order to mask these values."""
    return patterns_of(
        value.encode() for value in values if len(value.strip()) >= _MIN_MASKED_LENGTH
    )


def assigned_values(argv: Iterable[str]) -> list[str]:
    """The credentials that a command's own text puts in environment variables."""
    data = "\0".join(argv)[: stays.MAX_ARGV_BYTES].encode()
    return [
        data[found.start("value") : found.end()].strip(b"'\"`").decode(errors="ignore")
        for pattern in _ASSIGNMENTS
        for found in pattern.finditer(data)
        if found["name"].isupper()
    ]


def mask(text: str, hidden: tuple[bytes, ...], most_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Cuts `text` and masks it. The cut leaves no beginning of a hidden value.

    Every rule searches the original text, since one rule's mask could hide what another looks for.
    """
    data = text[: most_bytes + 1].encode()
    is_cut, data = len(data) > most_bytes, data[:most_bytes]
    # The `@` that ends a password may have been cut off.
    spans = [*_value_spans(data, hidden), *_credential_spans(data + b"@" * is_cut)]
    if is_cut:
        data = data[: _unfinished_value(data, hidden)]
    parts: list[bytes] = []
    shown_from = 0
    for start, end in sorted(spans):
        if start >= len(data):
            break
        if start > shown_from or not parts:
            parts += [data[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return b"".join([*parts, data[shown_from:]]).decode(errors="ignore")


def _value_spans(data: bytes, hidden: tuple[bytes, ...]) -> Iterator[tuple[int, int]]:
    for pattern in [each for each in hidden if each in data]:
        start = data.find(pattern)
        while start >= 0:
            yield start, (end := start + len(pattern))
            # The last that overlaps this one, so that a run of one letter takes few steps.
            overlapping = data.rfind(pattern, start + 1, end + len(pattern))
            start = overlapping if overlapping >= 0 else data.find(pattern, end)


def _credential_spans(data: bytes) -> Iterator[tuple[int, int]]:
    for pattern in (*_CREDENTIALS, *_ASSIGNMENTS):
        for found in pattern.finditer(data):
            quote = found.groupdict().get("quote")
            start, end = found.start("value"), found.end() - (found[0][-1:] == quote)
            if start < end:
                yield start, end


def _unfinished_value(data: bytes, hidden: tuple[bytes, ...]) -> int:
    """Where the longest ending that a hidden value begins with starts."""
    for start in range(max(0, len(data) - max(map(len, hidden), default=0)), len(data)):
        index = bisect_right(hidden, ending := data[start:])
        if index < len(hidden) and hidden[index].startswith(ending):
            return start
    return len(data)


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
