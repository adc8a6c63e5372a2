"""Keeps the end of a VMM's output, which its guest mostly chooses, and explains why it ended.

The output goes to a named pipe that the VMM also holds open for reading. So the kernel bounds it
while no worker reads, the VMM never sees a broken pipe, and the next worker carries on where this
one left.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandmesh_worker.drivers import limits

_HALT_SEARCH_BYTES = 2048
_STAMP = r"^\[ *\d+\.\d+\] "
# A halted kernel leaves its VMM running, and Firecracker's machine has no power switch at all.
_HALTED = re.compile(
    _STAMP + r"reboot: (Power down|(Power off not available: )?System halted)", re.MULTILINE
)
_PANIC = re.compile(_STAMP + r"Kernel panic - not syncing: (.*)", re.MULTILINE)
# After an oops the panic says only "Fatal exception". These lines have its kind and its function.
_OOPS = re.compile(_STAMP + r"(Oops: .*|RIP: 0010:.*)", re.MULTILINE)
# The agent's last words when it gives up a boot. The kernel then panics, for want of process 1.
_GAVE_UP = re.compile(r"^sandmesh: (.*)\n\[ *\d+\.\d+\] Kernel panic - ", re.MULTILINE)
# QEMU's last words when a signal ends it, after which its exit status is 0.
_SIGNALLED = re.compile(r"terminating on signal (\d{1,2})\b")
_REBOOTED = re.compile(_STAMP + r"reboot: Restarting system", re.MULTILINE)


def printable(raw: bytes) -> str:
    """Decodes output, and replaces the control characters that a terminal would obey."""
    text = raw.decode(errors="replace").replace("\r", "")
    return re.sub(r"[^ -~\n\t]", lambda odd: odd[0] if odd[0].isprintable() else "\ufffd", text)


def one_line(text: str) -> str:
    """Makes text into one printable line of bounded length."""
    return " ".join(printable(text.encode(errors="replace")).split())[
        : limits.MAX_REASON_CHARACTERS
    ]


def has_halted(console: bytes) -> bool:
    """Whether the guest's kernel has printed that it halted.

    It runs on every read, so it is cheap whatever the guest prints.
    """
    return _HALTED.search(console[-_HALT_SEARCH_BYTES:].decode("latin-1")) is not None


def explain_end(returncode: int | None, out_of_memory: bool, console: str, log: str) -> str:
    """Says why a VMM ended. The guest's console counts only where the host knows no better."""
    if out_of_memory:
        return "the VMM went over its memory limit and was killed"
    if returncode is not None and returncode > 0:
        return _with_last_lines(f"the VMM exited with status {returncode}", log)
    if signalled := _SIGNALLED.search(log):
        return f"the VMM was ended by signal {signalled[1]}, from the host"
    if _HALTED.search(console):
        return "the guest powered off"
    if returncode:
        return _with_last_lines(f"the VMM was ended by signal {-returncode}", log)
    if gave_up := _GAVE_UP.search(console):
        return one_line(f"the guest gave up its boot: {gave_up[1]}")
    if panics := _PANIC.findall(console):
        causes = dict.fromkeys([panics[-1], *_OOPS.findall(console)])
        return one_line(f"the guest kernel panicked: {'; '.join(causes)}")
    if _REBOOTED.search(console):
        return "the guest rebooted"
    return "the guest reset its machine" if returncode == 0 else "the VMM ended"


def _with_last_lines(summary: str, log: str) -> str:
    return one_line(": ".join([summary, *log.strip().splitlines()[-2:]]))


def open_pipe(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class Tail:
    """Keeps the last bytes from a pipe, which it owns and reads at a bounded rate."""

    def __init__(self, pipe: int, on_output: Callable[[bytes], None] | None = None) -> None:
        self._pipe: int | None = pipe
        self._on_output = on_output
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(pipe, self._read_throttled, pipe)

    def text(self) -> str:
        self._read()
        return printable(self._tail)

    def clear(self) -> None:
        self._read()
        self._tail = b""

    def close(self) -> None:
        if self._pipe is not None:
            self._read()
            if self._timer:
                self._timer.cancel()
            self._loop.remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None

    def _read_throttled(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        self._timer = self._loop.call_later(
            limits.CONSOLE_READ_INTERVAL_SECONDS,
            lambda: self._loop.add_reader(pipe, self._read_throttled, pipe),
        )
        self._read()

    def _read(self) -> None:
        if self._pipe is None:
            return
        with suppress(BlockingIOError):
            output = os.read(self._pipe, limits.CONSOLE_READ_BYTES)
            self._tail = (self._tail + output)[-limits.CONSOLE_TAIL_BYTES :]
            if self._on_output:
                self._on_output(self._tail)
