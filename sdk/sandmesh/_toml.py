"""Parses the TOML that users write: settings and profiles."""

import re
import tomllib
import unicodedata
from typing import Any

# Before Python 3.14, only the error's message has its position.
_POSITION = re.compile(r"\(at line (\d+), column (\d+)\)$")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError` with the place of a mistake.

    Text pasted from a page may have a no-break space or a curly quote there. It looks right in an
    editor, so the error names it.
    """
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = f"it is not valid TOML: {error}"
    if position := _POSITION.search(problem):
        character = text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1]
        if not character.isascii():
            problem += f"; replace the {unicodedata.name(character, 'character').lower()} there"
    raise ValueError(problem)
