"""Quotes a step's text for a Dockerfile or a shell. A mistake is a `ValueError`.

E2B substitutes variables in values and paths, with a shell's operators, and runs nothing in them.
"""

import json
import re
from collections.abc import Mapping
from functools import partial

from sandmesh_common.dockerfile.words import Variables

# A Dockerfile's word cannot hold these, so they arrive as build arguments.
LINE_BREAKS = {"\n": "E2B_LINE_FEED", "\r": "E2B_CARRIAGE_RETURN"}
# Within `${NAME#...}` bash obeys these even inside double quotes, and so would run `<(command)`.
_SHELL_SYNTAX = {"(": "E2B_PARENTHESIS", "'": "E2B_APOSTROPHE", "~": "E2B_TILDE"}
# What a script must begin with to use `in_shell`.
SHELL_PRELUDE = "".join(f'{name}="{character}"\n' for character, name in _SHELL_SYNTAX.items())
# From bash 5.2, an `&` in a replacement would stand for what it replaces.
SHELL_PRELUDE += "shopt -u patsub_replacement 2>/dev/null || :\n"

_NO_VARIABLE = r"\$(?![A-Za-z_{])"
_IN_WORD = re.compile(rf"[\s'\"\\]|{_NO_VARIABLE}")
_IN_LITERAL = re.compile(r"[\s'\"\\$]")
_IN_QUOTES = re.compile(rf"[\"\\`('~]|{_NO_VARIABLE}")


class _AllSet(Variables):
    """Gives every variable a value, so that only a word's form can be wrong."""

    def get(self, name: str) -> str:
        return "x"


def word(text: str) -> str:
    """One word of a Dockerfile, in which only variables are substituted."""
    written = _IN_WORD.sub(_escape, text)
    # Each is checked alone, or an open `${` could reach into the next word.
    _AllSet({}).expand(written)
    # The quotes keep a blank or a backslash from ending the line.
    return f'{written}""' if not text or written[-1].isspace() or text[-1] == "\\" else written


def literal(text: str) -> str:
    """One word of a Dockerfile that means exactly `text`."""
    return _IN_LITERAL.sub(_escape, text)


def json_list(*items: str) -> str:
    """An instruction's JSON form, in which nothing looks like a here-document or a line's end."""
    return json.dumps(items).replace("<<", "<\\u003c")


def in_shell(text: str) -> str:
    """One word of a shell, in which only variables are substituted."""
    return '"' + _IN_QUOTES.sub(partial(_escape, variables=_SHELL_SYNTAX), text) + '"'


def substitute(text: str, values: Mapping[str, str]) -> str:
    """Replaces the plain uses of these variables."""
    pattern = r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})"
    return re.sub(pattern, lambda use: values.get(use[1] or use[2], use[0]), text)


def _escape(found: re.Match[str], variables: Mapping[str, str] = LINE_BREAKS) -> str:
    return f"${{{variables[found[0]]}}}" if found[0] in variables else f"\\{found[0]}"
