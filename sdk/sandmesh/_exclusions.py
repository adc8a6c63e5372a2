"""Decides what a directory's copy leaves out, by patterns as in `.gitignore`."""

import re
import sys
from collections.abc import Iterable, Sequence

from sandmesh.dockerignore import Pattern
from sandmesh.errors import InvalidArgumentError

Patterns = str | Iterable[str]

# A `**` that is not a whole name is an ordinary `*`.
_STARS_IN_A_NAME = re.compile(r"(?<=[^/\\*])\*{2,}|(?<!\\)\*{2,}(?=[^/*])")
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$")
# Their filesystems take `.GIT` for `.git`, so a guest could write there by that name.
IGNORES_CASE = sys.platform in ("darwin", "win32")


def _folded(text: str) -> str:
    return text.casefold() if IGNORES_CASE else text


class Exclusions:
    """Parsed patterns. The last that matches a path decides, and `!` re-includes it.

    Unlike in a `.dockerignore`, a name without `/` matches at any depth, a final `/` matches only a
    directory, and nothing inside an excluded directory can be re-included.
    """

    def __init__(self, patterns: Patterns = ()) -> None:
        """Each string is one pattern, or the lines of a file of them."""
        self._rules: list[tuple[Pattern, bool, bool]] = []
        for text in [patterns] if isinstance(patterns, str) else patterns:
            if not isinstance(text, str):
                message = f"exclude: expected strings, not {type(text).__name__}"
                raise InvalidArgumentError(message, field="exclude")
            for line in re.split(r"\r?\n", text.removeprefix("\ufeff")):
                self._add(_TRAILING_SPACES.sub("", line))

    def _add(self, line: str) -> None:
        body = line.removeprefix("!").removesuffix("/")
        if not body or line.startswith("#"):
            return
        if re.search(r"\[:[a-z]+:\]", body):
            message = f"exclude: {line!r} has a named class; write a range such as [0-9]"
            raise InvalidArgumentError(message, field="exclude")
        body = _STARS_IN_A_NAME.sub("*", _folded(body))
        pattern = Pattern(body if "/" in body else f"**/{body}")
        self._rules.append((pattern, line.endswith("/"), not line.startswith("!")))

    def depth(self, names: Sequence[str], is_directory: bool) -> int:
        """How many of a path's names lead to the first thing that is excluded. 0 if nothing is."""
        names = [*map(_folded, names)]
        verdicts = {
            depth: excludes
            for pattern, only_directories, excludes in self._rules
            for depth in pattern.matching_depths(names)
            if is_directory or depth < len(names) or not only_directories
        }
        return min((depth for depth, excludes in verdicts.items() if excludes), default=0)
