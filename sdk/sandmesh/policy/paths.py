"""Normalizes and matches request paths, so no server can read one as a path we did not check."""

import re
import string
from functools import cached_property
from urllib.parse import quote, unquote

from sandmesh.policy.errors import RuleError
from sandmesh.policy.limits import MAX_PATH_PREFIX_CHARACTERS

_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")
_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")
_UNREADABLE = re.compile(r"[\x00-\x1f\x7f\ufffd]|%[0-9a-fA-F]{2}|%[uU]")
_SEPARATOR = re.compile(r"[/\\]")
_SEGMENT_END = re.compile(r"[;?#]")
# A path that is in normal form, and that every server reads alike.
_PLAIN_PATH = re.compile(r"(?:/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)+")
# One more than a proxy in front of an application would decode.
_DECODING_ROUNDS = 3


def normalize_path(path: str) -> str:
    """Returns the path without dot segments, repeated slashes and needless escapes."""
    parts = _ESCAPE.sub(_plain_escape, path).split("/")
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part not in ("", "."):
            kept.append(part)
    ends_in_slash = bool(kept) and parts[-1] in ("", ".", "..")
    return "/" + "/".join(kept) + ("/" if ends_in_slash else "")


def _plain_escape(match: re.Match[str]) -> str:
    character = chr(int(match[1], 16))
    return character if character in _UNRESERVED else match[0].upper()


def _decode(text: str) -> str:
    for _ in range(_DECODING_ROUNDS):
        text = unquote(text)
    return text


def lenient_segments(path: str) -> tuple[str, ...] | None:
    """Splits a path as the most lenient server would. Returns `None` if servers could differ."""
    decoded = _decode(path)
    # Overlong UTF-8, which old servers read as dots and slashes, decodes to U+FFFD.
    if _UNREADABLE.search(decoded):
        return None
    # In `/;%2Fa/b`, a servlet container drops all of `;%2Fa`, and others find a segment in it.
    if ";" in decoded and any(
        _SEPARATOR.search(_decode(part).partition(";")[2]) for part in path.split("/")
    ):
        return None
    segments = []
    for part in _SEPARATOR.split(decoded):
        part = _SEGMENT_END.split(part, maxsplit=1)[0]
        if part.startswith("..") and not part.strip(". "):
            return None
        if part := part.rstrip(". ").casefold():
            segments.append(part)
    return tuple(segments)


class RequestPath:
    """A request's path. The guest chooses its length, so it is read once for all rules."""

    def __init__(self, sent: str) -> None:
        self._sent = sent

    @cached_property
    def normalized(self) -> str:
        return normalize_path(self._sent)

    @cached_property
    def _segments(self) -> tuple[str, ...] | None:
        return lenient_segments(self.normalized)

    @property
    def is_ambiguous(self) -> bool:
        """Whether servers could differ on it even once normalized, as with `..%2F` or `..;`."""
        return self._segments is None

    def surely_under(self, prefix: str) -> bool:
        """Whether every server finds it at or below `prefix`. For allow rules."""
        if not prefix:
            return True
        return (
            self.normalized[: len(prefix) + 1] in (prefix, f"{prefix}/") and not self.is_ambiguous
        )

    def possibly_under(self, prefix: tuple[str, ...]) -> bool:
        """Whether some server might find it at or below these `lenient_segments`. For denies."""
        return not prefix or self._segments is None or self._segments[: len(prefix)] == prefix


def parse_path_prefix(text: str) -> str:
    """Validates a rule's path and normalizes it, without a final slash. Empty means any path."""
    if not text:
        return ""
    # The checks below take a step for each segment, and a policy may have 100,000 of those.
    if len(text) <= MAX_PATH_PREFIX_CHARACTERS and _PLAIN_PATH.fullmatch(text):
        return text
    if not text.startswith("/"):
        raise RuleError("a path starts with /")
    if "?" in text or "#" in text:
        raise RuleError("a rule cannot match a query or fragment; end it before the ? or #")
    if "*" in text:
        raise RuleError("a path already matches everything below it; leave out the *")
    escaped = quote(text, safe="/%!$&'()+,;=:@", errors="replace")
    if lenient_segments(escaped) is None or "\\" in text or "%" in _ESCAPE.sub("", escaped):
        raise RuleError("a path cannot hold .., a backslash, a control character or a bad % escape")
    prefix = normalize_path(escaped).rstrip("/")
    if len(prefix) > MAX_PATH_PREFIX_CHARACTERS:
        raise RuleError(f"a path has at most {MAX_PATH_PREFIX_CHARACTERS} characters")
    return prefix
