"""Decides which paths a caller has asked about."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

# The names along a path, from the root.
Names = tuple[bytes, ...]


def names_of(path: str | bytes) -> Names:
    return tuple(name for name in os.fsencode(path).split(b"/") if name not in (b"", b"."))


class Selection:
    """The paths to look in, less those that a pattern matches."""

    def __init__(self, paths: Iterable[Names], exclude: Iterable[str]) -> None:
        self._paths = set(paths) or {()}
        self._patterns = [
            (pattern.startswith("/"), [os.fsdecode(name) for name in names_of(pattern)])
            for pattern in exclude
        ]

    def includes(self, path: Names) -> bool:
        """Whether it is one of the paths, or below one."""
        return any(path[: len(each)] == each for each in self._paths)

    def excludes_any_of(self, path: Names) -> bool:
        """Whether a pattern matches it, or one of its folders."""
        return any(self.excludes(path[: depth + 1]) for depth in range(len(path)))

    def ways_on(self, folder: Names) -> set[bytes]:
        """The names in a folder that lead to one of the paths."""
        depth = len(folder)
        return {each[depth] for each in self._paths if each[:depth] == folder != each}

    def excludes(self, path: Names) -> bool:
        """Whether a pattern matches it."""
        for whole, pattern in self._patterns:
            fits = len(path) == len(pattern) if whole else len(path) >= len(pattern)
            if fits and all(map(fnmatchcase, map(os.fsdecode, path[-len(pattern) :]), pattern)):
                return True
        return False
