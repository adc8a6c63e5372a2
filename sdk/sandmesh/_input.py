"""Turns what a caller gives as a command's input into pieces of bytes."""

import io
import os
import select
from collections.abc import Iterator
from typing import IO, Any

from sandmesh import _limits
from sandmesh.errors import InvalidArgumentError

Stdin = bytes | str | IO[bytes] | IO[str]


def input_bytes(data: object, name: str) -> bytes:
    """Converts a command's input, or raises at once if it is neither bytes nor valid text."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        problem = f"expected bytes or text, not {type(data).__name__}"
        raise InvalidArgumentError(f"{name}: {problem}", field=name)
    try:
        return data.encode()
    except UnicodeError:
        raise InvalidArgumentError(f"{name}: it is not valid Unicode", field=name) from None


def checked_stdin(stdin: Stdin | None) -> bytes | Iterator[bytes] | None:
    """Checks a command's whole input, and returns its bytes, a file's pieces, or `None` if empty.

    While a pipe has nothing to give, empty pieces come, so that its reader can stop.
    """
    if stdin is None:
        return None
    if isinstance(stdin, bytes | str) or not hasattr(stdin, "read"):
        return input_bytes(stdin, "stdin") or None
    if isinstance(stdin, io.IOBase) and (stdin.closed or not stdin.readable()):
        raise InvalidArgumentError("stdin: the file is not open for reading", field="stdin")
    return _from_pipe(stdin) if _is_pipe(stdin) else _from_file(stdin)


def _is_pipe(file: IO[Any]) -> bool:
    """Whether reading it may wait for ever, and `poll` can say when it would not."""
    if os.name != "posix" or not isinstance(file, io.FileIO | io.BufferedReader | io.TextIOWrapper):
        return False
    try:
        return not file.seekable() and file.fileno() >= 0
    except io.UnsupportedOperation:
        return False


def _from_file(file: IO[Any]) -> Iterator[bytes]:
    while piece := file.read(_limits.INPUT_CHUNK_BYTES):
        yield input_bytes(piece, "stdin")


def _from_pipe(file: IO[Any]) -> Iterator[bytes]:
    """Yields what a pipe has, by polling: a blocked read would keep the program from ending."""
    is_text = isinstance(file, io.TextIOWrapper)
    read = file.readline if is_text else getattr(file, "read1", file.read)
    poller = select.poll()
    poller.register(file, select.POLLIN)
    while True:
        taken, wait = bytearray(), _limits.INPUT_POLL_SECONDS * 1000
        while len(taken) < _limits.INPUT_CHUNK_BYTES and poller.poll(0 if taken else wait):
            if not (piece := read(_limits.INPUT_CHUNK_BYTES)):
                yield bytes(taken)
                return
            taken += input_bytes(piece, "stdin")
        yield bytes(taken)
