"""What the commands print."""

import contextlib
import sys


def printable(text: str) -> str:
    """Escapes control characters, since paths, settings and logs are others' text.

    The result is one line that cannot steer a terminal.
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    """Reports progress on standard error. A closed terminal must not interrupt the work."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints a line of a command's result."""
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)
