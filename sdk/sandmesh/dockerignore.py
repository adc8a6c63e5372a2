"""Wildcards in paths, and the `.dockerignore` files that are made of them."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sandmesh._text import decode_saved

IGNORE_FILE = ".dockerignore"
# Every pattern is tried on every file.
MAX_IGNORE_BYTES = 64 << 10


def clean(path: str) -> str:
    """Relative to the root, and never above it. The root itself is the empty string."""
    return posixpath.normpath(f"/{path}").lstrip("/")


def has_wildcards(path: str) -> bool:
    return any(char in path for char in "*?[")


class Pattern:
    """`*`, `?` and `[a-z]` stay within one name, and `**` is any number of folders."""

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
        return any(len(self._parts) in places for places in self._walk(path.split("/")))

    def reaches_into(self, folder: str) -> bool:
        return bool(self._walk(folder.split("/"))[-1]) or self.covers(folder)

    def _walk(self, names: Sequence[str]) -> list[set[int]]:
        """How far into the pattern each name may lead. Nothing is tried twice."""
        parts, places, trail = self._parts, {0}, []
        for name in names:
            following = set()
            for place in places:
                while place < len(parts) and parts[place] == "**":
                    following.add(place)
                    place += 1
                if place < len(parts) and fnmatchcase(name, parts[place]):
                    following.add(place + 1)
            trail.append(places := following)
            if not places:
                break
        return trail


class Ignore:
    """A `.dockerignore`. The last line that matches a path decides, and `!` brings it back."""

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

    def may_bring_back(self, folder: str) -> bool:
        """Whether an excluded folder is still worth looking into."""
        return any(rule.reaches_into(folder) for rule, excluded in self._rules if not excluded)
