"""Matches paths against wildcard patterns and `.dockerignore` files."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sandmesh._text import decode_saved

IGNORE_FILE = ".dockerignore"
# Every pattern is tried on every file.
MAX_IGNORE_BYTES = 64 << 10


def clean(path: str) -> str:
    """Normalizes a path to be relative to the root, and never above it. The root is `""`."""
    return posixpath.normpath(f"/{path}").lstrip("/")


def has_wildcards(path: str) -> bool:
    return any(char in path for char in "*?[")


class Pattern:
    """A path pattern. `*`, `?` and `[a-z]` stay within one name; `**` is any number of folders."""

    def __init__(self, text: str) -> None:
        unescaped = re.sub(
            r"\\(.)|\[\^",
            lambda found: "[!" if not found[1] else re.sub(r"[*?[]", r"[\g<0>]", found[1]),
            clean(text),
        )
        self._parts: list[str] = []
        for part in unescaped.split("/"):
            self._parts += ["**", part[1:]] if re.match(r"\*\*.", part) else [part]
        if self._parts[-1] == "**":
            self._parts.append("*")

    def matches(self, path: str) -> bool:
        return len(self._parts) in self._walk(path.split("/"))[-1]

    def covers(self, path: str) -> bool:
        """Whether it matches the path or a folder above it."""
        return bool(self.matching_depths(path.split("/")))

    def matching_depths(self, names: Sequence[str]) -> list[int]:
        """Returns each number of a path's first names that it matches."""
        steps = enumerate(self._walk(names), start=1)
        return [depth for depth, positions in steps if len(self._parts) in positions]

    def may_match_under(self, folder: str) -> bool:
        """Whether it could cover some path inside `folder`."""
        return bool(self._walk(folder.split("/"))[-1]) or self.covers(folder)

    def _walk(self, names: Sequence[str]) -> list[set[int]]:
        """Returns, after each name, the positions in the pattern that it can reach.

        It tracks them as sets, so it never backtracks.
        """
        parts, positions, steps = self._parts, {0}, []
        for name in names:
            following = set()
            for position in positions:
                while position < len(parts) and parts[position] == "**":
                    following.add(position)
                    position += 1
                if position < len(parts) and fnmatchcase(name, parts[position]):
                    following.add(position + 1)
            steps.append(positions := following)
            if not positions:
                break
        return steps


class Ignore:
    """A parsed `.dockerignore`. The last line that matches a path decides; `!` re-includes it."""

    def __init__(self, data: bytes = b"") -> None:
        if len(data) > MAX_IGNORE_BYTES:
            raise ValueError(f"{IGNORE_FILE} is larger than {MAX_IGNORE_BYTES >> 10} KiB")
        try:
            text = decode_saved(data)
        except ValueError as error:
            raise ValueError(f"{IGNORE_FILE}: {error}") from None
        lines = (line.strip() for line in text.splitlines() if not line.startswith("#"))
        self._rules = [
            (Pattern(line.removeprefix("!").strip()), not line.startswith("!"))
            for line in lines
            if line
        ][::-1]

    def excludes(self, path: str) -> bool:
        return next((excluded for rule, excluded in self._rules if rule.covers(path)), False)

    def may_reinclude(self, folder: str) -> bool:
        """Whether a `!` line could re-include something inside an excluded folder."""
        return any(rule.may_match_under(folder) for rule, excluded in self._rules if not excluded)
