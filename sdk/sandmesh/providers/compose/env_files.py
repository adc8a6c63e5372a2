"""Reads `.env` and `env_file` files, by Compose's rules.

python-dotenv has no `NAME: value` and no escaped `$`, and does not say how a value was quoted.
"""

import codecs
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from sandmesh._text import decode_saved
from sandmesh.providers.compose.interpolation import interpolate

_BETWEEN = re.compile(r"(?:\s|#.*)*")
_ENTRY = re.compile(
    r"""
    (?:export[^\S\n]+)? (?P<name>[\w.\[\]-]+) [^\S\n]*
    (?:
        [=:] [^\S\n]*
        (?:
            (?: '(?P<single>(?:\\.|[^'\\])*)' | "(?P<double>(?:\\.|[^"\\])*)" ) (?![^\s#])
            | (?!['"]|[^\S\n]) (?P<plain>[^\n]*)
        )
        | (?![^\n])
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:0([0-3][0-7]{2})|.)", re.DOTALL)


def read_variables(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Reads a file, whose values may refer to `variables` and to its earlier lines."""
    try:
        return _parse(decode_saved(path.read_bytes()), variables)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    known, position = ChainMap(dict(variables), found), 0
    while (between := _BETWEEN.match(text, position)) and between.end() < len(text):
        try:
            if not (entry := _ENTRY.match(text, between.end())):
                raise ValueError("it is not NAME=VALUE, or its quotes do not match")
            if (value := _value(entry, known)) is not None:
                found[entry["name"]] = value
        except ValueError as error:
            line = text.count("\n", 0, between.end()) + 1
            raise ValueError(f"line {line}: {error}") from None
        position = entry.end()
    return found


def _value(entry: re.Match[str], known: Mapping[str, str]) -> str | None:
    """A name alone has the value of its variable, if that is set."""
    if entry["single"] is not None:
        return entry["single"].replace("\\'", "'")
    if entry["double"] is not None:
        return interpolate(_ESCAPE.sub(_unescaped, entry["double"]), known)
    if entry["plain"] is not None:
        return interpolate(entry["plain"].partition(" #")[0].rstrip(), known)
    return known.get(entry["name"])


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:
        return chr(int(escape[1], 8))
    if escape[0][1] in 'abfnrtv"\\':
        return codecs.decode(escape[0], "unicode-escape")
    return "$$" if escape[0] == "\\$" else escape[0]
