"""Decodes users' text files, and escapes untrusted text for printing."""

import codecs

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_saved(raw: bytes) -> str:
    """Decodes a text file, with plain newlines and no byte order mark. Raises `ValueError`."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it has NUL bytes; save it as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def escape_unprintable(text: str) -> str:
    """Escapes what is not printable, so text cannot move a cursor, set a colour or reorder.

    Newlines are escaped too, so the result is one line.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
