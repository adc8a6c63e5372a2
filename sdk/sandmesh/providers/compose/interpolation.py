"""Substitutes variables in a Compose file's values: `$V`, `${V}`, `${V:-default}` and the like."""

import functools
import logging
import re
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{(?:({_NAME})(\}}|:?[-+?]))?|[{{}}]")


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Logs a warning about a file, which is read again for each sample."""
    logging.getLogger(__package__).warning(message)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Returns `text` with its variables replaced. Raises `ValueError` for a mistake."""
    return _read(text, 0, variables, inner=False, used=True)[0]


def _read(
    text: str, position: int, variables: Mapping[str, str], *, inner: bool, used: bool
) -> tuple[str, int]:
    """Reads to the end, or if `inner`, to the closing brace. What is not `used` is only checked."""
    pieces, depth = [], 0
    while found := _TOKEN.search(text, position):
        pieces.append(text[position : found.start()])
        token, name, operator, position = found[0], found[1] or found[2], found[3], found.end()
        if token == "${":
            raise ValueError(f"{text!r} has a malformed ${{...}}; write $$ for a dollar sign")
        if token == "}" and inner and not depth:
            return "".join(pieces), position
        if not name:
            depth += {"{": 1, "}": -1}.get(token, 0)
            pieces.append(token[0])
        elif operator in (None, "}"):
            if used and name not in variables:
                warn_once(f"the Compose variable {name} is not set, so it is empty")
            pieces.append(variables.get(name, ""))
        else:
            is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
            chosen = is_set == (operator[-1] == "+")
            other, position = _read(text, position, variables, inner=True, used=used and chosen)
            if used and chosen and operator[-1] == "?":
                raise ValueError(f"the variable {name} needs a value: {other}".removesuffix(": "))
            pieces.append(other if chosen else variables.get(name, ""))
    if inner:
        raise ValueError(f"{text!r} has a ${{ that is never closed")
    return "".join(pieces) + text[position:], len(text)
