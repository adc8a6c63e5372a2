"""The patterns of `${NAME#x}`, `${NAME%x}` and `${NAME/x/y}`: `*`, `?` and literal text.

A pattern's positions are the bits of a number, so matching never backtracks.
"""

import re
from collections import defaultdict
from collections.abc import Callable

# What one character of matching costs, in characters of plain copying.
_STEP_COST = 16
# A pattern takes memory for each of its letters, in proportion to its length.
_MAX_PATTERN_LENGTH = 1024


class Glob:
    """A pattern, which charges its work to `spend`. `backwards` matches a reversed text."""

    def __init__(self, text: str, spend: Callable[[int], None], *, backwards: bool = False) -> None:
        if len(text) > _MAX_PATTERN_LENGTH:
            raise ValueError(f"a pattern is longer than {_MAX_PATTERN_LENGTH} characters")
        spend(_STEP_COST * len(text))
        tokens = re.findall(r"\\.|\*+|.", text, re.DOTALL)
        self._spend = spend
        self._end = 1 << len(tokens)
        self._stars = self._any = 0
        self._letters: dict[str, int] = defaultdict(int)
        for position, token in enumerate(tokens[::-1] if backwards else tokens):
            if token.startswith("*"):
                self._stars |= 1 << position
            elif token == "?":
                self._any |= 1 << position
            else:
                self._letters[token[-1]] |= 1 << position

    def match(self, value: str, start: int = 0, *, longest: bool) -> int | None:
        """Where the shortest or longest match from `start` ends, if there is one."""
        positions, found = 1, None
        for index in range(start, len(value) + 1):
            self._spend(_STEP_COST)
            positions |= (positions & self._stars) << 1
            if positions & self._end:
                found = index
            if not positions or (found is not None and not longest):
                break
            taking = self._any | self._letters.get(value[index : index + 1], 0)
            positions = (positions & taking) << 1 | positions & self._stars
        return found

    def replace(self, value: str, replacement: str, *, every: bool) -> str:
        pieces, kept, start = list[str](), 0, 0
        while start <= len(value) and (every or not pieces):
            end = self.match(value, start, longest=True)
            # An empty match right after another is none.
            if end is not None and (end > kept or not pieces):
                self._spend(len(replacement))
                pieces += [value[kept:start], replacement]
                kept = end
            start = max(start + 1, kept)
        return "".join(pieces) + value[kept:]
