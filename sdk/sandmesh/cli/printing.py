"""Prints the command line's own output. Unprintable characters are escaped, whoever wrote them."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TextIO, TypeVar

from sandmesh._text import escape_unprintable

T = TypeVar("T")

_COLUMN_GAP = "   "


def say(*lines: str) -> None:
    """Prints lines to standard output."""
    _print(lines, sys.stdout)


def complain(*lines: str) -> None:
    """Prints lines to standard error, each after `sandmesh:`."""
    with contextlib.suppress(OSError):
        _print([f"sandmesh: {line}" for line in lines], sys.stderr)


def print_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(value, default=_plain, indent=None if one_line else 2), flush=True)


def show(value: object, as_json: bool, *lines: str) -> None:
    """Prints `value` as JSON if `as_json`, and otherwise `lines`."""
    if as_json:
        print_json(value)
    else:
        say(*lines)


def show_table(
    items: Sequence[T],
    as_json: bool,
    columns: Mapping[str, Callable[[T], object]],
    *,
    only_ids: bool = False,
) -> None:
    """Prints items as a table, as JSON, or only their ids.

    It never wraps or cuts a cell, so that an id can be copied and a pipe can split the line.
    """
    if only_ids:
        return say(*(_cell(columns["ID"](item)) for item in items))
    if as_json:
        return print_json(items)
    from rich.cells import cell_len

    rows = [list(columns), *([_cell(get(item)) for get in columns.values()] for item in items)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (
        (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
    return say(*(_COLUMN_GAP.join(cells).rstrip() for cells in padded))


def size(count: float) -> str:
    """Formats a number of bytes, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def age(time: datetime | None) -> str:
    """Formats how long ago a time was, such as `5m ago`."""
    if time is None:
        return ""
    seconds = max(0, (datetime.now(UTC) - time).total_seconds())
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return f"{seconds:.0f}s ago"


def format_time(time: datetime | None) -> str:
    """Formats a time as ISO 8601 in the local zone, to the second."""
    return time.astimezone().isoformat(timespec="seconds") if time else ""


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = ",".join(value)
    return "-" if value in (None, "") else escape_unprintable(str(value))


def _print(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "ascii"
    text = "".join(f"{escape_unprintable(line)}\n" for line in lines)
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def show_log(text: str, stream: TextIO | None = None) -> None:
    """Prints a build's log. Steps are untrusted code, so only line breaks and tabs go unescaped."""
    stream = stream or sys.stderr
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    safe = "\n".join("\t".join(map(escape_unprintable, line.split("\t"))) for line in lines)
    encoding = stream.encoding or "ascii"
    stream.write(safe.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
