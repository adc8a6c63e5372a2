"""Quotes, escapes and `$VARIABLE` in an instruction's arguments. Mistakes are `ValueError`."""

import re
from collections.abc import Mapping

# A variable can double with each instruction, so a short file must not choose our memory.
MAX_EXPANDED_LENGTH = 128 << 10
MAX_NESTING = 16

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_OPERATOR = re.compile(r":?[-+?]")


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


def expand(word: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    """Removes quotes and escapes, and substitutes variables."""
    return _Scanner(word, variables, escape).until("", 0)


class _Scanner:
    """Expands one word, a character at a time."""

    def __init__(self, text: str, variables: Mapping[str, str], escape: str) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._position = 0

    def until(self, end: str, depth: int) -> str:
        if depth > MAX_NESTING:
            raise ValueError("quotes and variables are nested too deeply")
        pieces, length = [], 0
        while (char := self._take()) != end:
            if not char:
                raise ValueError(f"a closing {end} is missing")
            pieces.append(self._piece(char, end == '"', depth))
            length += len(pieces[-1])
            if length > MAX_EXPANDED_LENGTH:
                raise ValueError(f"a value is longer than {MAX_EXPANDED_LENGTH} characters")
        return "".join(pieces)

    def _piece(self, char: str, quoted: bool, depth: int) -> str:
        if char == "$":
            return self._variable(depth)
        if char == self._escape:
            following = self._take()
            return char + following if quoted and following not in f'"${char}' else following
        if char == '"':
            return self.until('"', depth + 1)
        if char == "'" and not quoted:
            end = self._text.find("'", self._position)
            if end < 0:
                raise ValueError("a ' is never closed")
            literal, self._position = self._text[self._position : end], end + 1
            return literal
        return char

    def _variable(self, depth: int) -> str:
        if not self._text.startswith("{", self._position):
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not name or (not operator and self._take() != "}"):
            raise ValueError("only ${NAME}, ${NAME:-x}, ${NAME:+x} and ${NAME:?x} are supported")
        value = self._variables.get(name, "")
        if not operator:
            return value
        other = self.until("}", depth + 1)
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        if operator.endswith("+"):
            return other if is_set else ""
        if operator.endswith("?") and not is_set:
            raise ValueError(f"{name}: {other or 'is not set'}")
        return value if is_set else other

    def _take(self) -> str:
        self._position += 1
        return self._text[self._position - 1 : self._position]

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        self._position = match.end() if match else self._position
        return match[0] if match else ""
