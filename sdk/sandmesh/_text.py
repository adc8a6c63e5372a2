"""Decodes users' text files, and escapes untrusted text for printing."""

import json
import re

_LINE_END = re.compile(r"\r\n?|\n")


def decode_saved(raw: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with plain newlines and no byte order mark.

    Raises `ValueError` for anything else, since a legacy code page could only be guessed.
    """
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding)))
        raise ValueError(f"line {line} is not {error.encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it has NUL bytes; save it as UTF-8")
    return _LINE_END.sub("\n", text)


def escape_unprintable(text: str) -> str:
    """Escapes what is not printable, so text cannot move a cursor, set a colour or reorder.

    Newlines are escaped too, so the result is one line.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
