"""Quotes, escapes and `$VARIABLE` in an instruction's arguments. Mistakes are `ValueError`."""

import re
from dataclasses import dataclass, field

from sandmesh_common.dockerfile.globs import Glob

# A variable can double with each instruction, so a short file must not choose our memory.
MAX_EXPANDED_LENGTH = 128 << 10
# The same for all of a Dockerfile's values together, and for the time that they take.
MAX_WORK = 16 << 20
MAX_NESTING = 16
# What a copy of one entry of a dictionary or list costs, in characters.
_ENTRY_COST = 16

_NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")
_PLAIN = re.compile(r"[^$'\"\\`}/]*")


class WordError(ValueError):
    """A word is malformed, whatever the values of its variables."""


@dataclass
class Work:
    """What one Dockerfile may still spend on its variables, in characters."""

    remaining: int = MAX_WORK

    def spend(self, count: int) -> None:
        self.remaining -= count
        if self.remaining < 0:
            raise WordError(f"the variables add up to more than {MAX_WORK >> 20} MiB of text")

    def spend_on_entries(self, count: int) -> None:
        self.spend(_ENTRY_COST * count)


@dataclass
class Variables:
    """The `ARG` and `ENV` values at one point of a Dockerfile."""

    values: dict[str, str]
    work: Work = field(default_factory=Work)
    # False until the image that the stage starts from has been read, since it may set more.
    complete: bool = True
    # Something was read that the image may change, so what followed from it is only a guess.
    guessed: bool = False

    def get(self, name: str) -> str | None:
        self.guessed |= not self.complete and name not in self.values
        self.work.spend(len(self.values.get(name, "")))
        return self.values.get(name)

    def expand(self, word: str, escape: str = "\\", *, quotes: bool = True) -> str:
        """Substitutes variables and removes escapes, and quotes unless they are plain text."""
        return _Scanner(word, self, escape, quotes=quotes).until("", 0)


def split(text: str, escape: str) -> list[str]:
    """Splits at blanks outside quotes and `${...}`. The words keep their quotes and escapes."""
    words, start, quote, depth, escaped = [], 0, "", 0, False
    for index, char in enumerate(text):
        if escaped:
            escaped = False
        elif char == escape and quote != "'":
            escaped = True
        elif quote:
            quote = "" if char == quote else quote
        elif char in "'\"":
            quote = char
        elif text.startswith("${", index):
            depth += 1
        elif char == "}" and depth:
            depth -= 1
        elif char.isspace() and not depth:
            words.append(text[start:index])
            start = index + 1
    if quote:
        raise ValueError(f"a {quote} is never closed")
    return [word for word in (*words, text[start:]) if word]


class _Scanner:
    """Expands one word, from left to right."""

    def __init__(self, text: str, variables: Variables, escape: str, *, quotes: bool) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._quotes = quotes
        self._position = 0

    def until(self, end: str, depth: int, *, raw: bool = False) -> str:
        """Expands up to the character `end`. `raw` keeps escapes, for a pattern to read."""
        if depth > MAX_NESTING:
            raise WordError("quotes and variables are nested too deeply")
        pieces, room = [], max(MAX_EXPANDED_LENGTH, 2 * len(self._text))
        while (char := self._take()) != end:
            if not char:
                raise WordError(f"a closing {end} is missing")
            pieces.append(self._piece(char, depth, quoted=end == '"', raw=raw))
            if (room := room - len(pieces[-1])) < 0:
                raise WordError(f"a value is longer than {MAX_EXPANDED_LENGTH} characters")
        return "".join(pieces)

    def _piece(self, char: str, depth: int, *, quoted: bool, raw: bool) -> str:
        if char == "$":
            return self._variable(depth + 1)
        if char == self._escape:
            following = self._take()
            stays = raw or (quoted and following not in f'"${char}')
            return char + following if stays else following
        if char == '"' and self._quotes:
            return self.until('"', depth + 1, raw=raw)
        if char == "'" and self._quotes and not quoted:
            end = self._text.find("'", self._position)
            if end < 0:
                raise WordError("a ' is never closed")
            literal, self._position = self._text[self._position : end], end + 1
            return literal
        return char + self._match(_PLAIN)

    def _variable(self, depth: int) -> str:
        if not self._text.startswith("{", self._position):
            name = self._match(_NAME)
            return (self._variables.get(name) or "") if name else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not name or (not operator and self._take() != "}"):
            raise WordError("after ${NAME comes }, or one of :- - :+ + :? ? # ## % %% / //")
        value = self._variables.get(name)
        if not operator:
            return value or ""
        if operator[0] in "#%/":
            return self._edited(value or "", operator, depth)
        other = self.until("}", depth)
        if operator.startswith(":"):
            value = value or None
        if operator.endswith("+"):
            return "" if value is None else other
        if operator.endswith("?") and value is None:
            raise ValueError(f"{name}: {other or 'is not set'}")
        return other if value is None else value

    def _edited(self, value: str, operator: str, depth: int) -> str:
        spend, doubled = self._variables.work.spend, len(operator) == 2
        if operator[0] == "/":
            pattern = Glob(self.until("/", depth, raw=True), spend)
            return pattern.replace(value, self.until("}", depth, raw=True), every=doubled)
        step = -1 if operator[0] == "%" else 1
        pattern = Glob(self.until("}", depth, raw=True), spend, backwards=step < 0)
        return value[::step][pattern.match(value[::step], longest=doubled) :][::step]

    def _take(self) -> str:
        self._position += 1
        return self._text[self._position - 1 : self._position]

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        self._position = match.end() if match else self._position
        return match[0] if match else ""
