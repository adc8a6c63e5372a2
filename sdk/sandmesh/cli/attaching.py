"""Joins this process's standard streams and terminal to a command in a sandbox."""

import contextlib
import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import sandmesh
from sandmesh._limits import INPUT_CHUNK_BYTES
from sandmesh.cli import hints
from sandmesh.cli.dispatch import EXIT_OWN_FAILURE, EXIT_SIGNAL_OFFSET
from sandmesh.cli.options import Invocation
from sandmesh.cli.printing import complain
from sandmesh.errors import ProcessStartError, SandmeshError
from sandmesh.records import Chunk, Result

EXIT_TIMED_OUT = 124
EXIT_CANNOT_START = 126
EXIT_NOT_FOUND = 127
_SIGKILL = 9
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
# The terminal type that every image is likely to describe, and every terminal to support.
_TERM = "xterm-256color"


def start(
    box: "sandmesh.Sandbox", argv: Sequence[str], env: Mapping[str, str], invocation: Invocation
) -> "sandmesh.Process":
    """Starts a command as the options in `invocation` say."""
    return box.start(
        argv,
        cwd=invocation.cwd,
        env={"TERM": _TERM, **env} if invocation.tty else env,
        user=invocation.user,
        stdin=invocation.interactive,
        pty=invocation.tty and (_terminal_size() or True),
        timeout=invocation.timeout,
    )


def attach(process: "sandmesh.Process", invocation: Invocation) -> int:
    """Relays input and output until the command ends, and returns its exit status."""
    failures: list[Exception] = []
    with contextlib.ExitStack() as undo:
        if invocation.tty and os.name == "posix":
            undo.enter_context(_following_resizes(process))
            if invocation.interactive and os.isatty(0):
                undo.enter_context(_raw_terminal())
        if invocation.interactive:
            _in_background(lambda: _relay_input(process, failures))
        relay_output(process.output())
    result = process.wait(max_output_bytes=0)
    if failures and result.outcome == "signaled":
        raise failures[0]
    status, remark = status_of(result)
    if remark:
        complain(remark)
    if result.message and result.outcome != "lost":
        complain(result.message)
    return status


def status_of(result: Result) -> tuple[int, str]:
    """Returns the exit status for a result, and a message to print, which may be empty."""
    match result.outcome:
        case "exited":
            return result.exit_code or 0, ""
        case "signaled":
            return EXIT_SIGNAL_OFFSET + (result.signal or _SIGKILL), ""
        case "timed_out":
            return EXIT_TIMED_OUT, "the command timed out"
        case "out_of_memory":
            return EXIT_SIGNAL_OFFSET + _SIGKILL, "the command ran out of memory; see --memory"
    return EXIT_OWN_FAILURE, f"the command was lost: {result.message or 'its VM ended first'}"


def report_start_error(
    error: ProcessStartError, argv: Sequence[str], *, may_be_image: bool = False
) -> int:
    """Prints why a command did not start, and returns the status that a shell would."""
    complain(error.message)
    about_program = not (error.field or "").endswith(("cwd", "user"))
    missing = any(words in error.message.lower() for words in ("not found", "no such"))
    if not (about_program and missing):
        return EXIT_CANNOT_START
    if advice := hints.after_missing_program(argv, may_be_image=may_be_image):
        complain(advice)
    return EXIT_NOT_FOUND


def relay_output(chunks: Iterable[Chunk]) -> None:
    """Writes each chunk, unchanged, to standard output or standard error."""
    for chunk in chunks:
        if chunk.gap:
            complain(f"{chunk.gap} bytes of output passed the retention limit and are gone")
        descriptor, rest = _DESCRIPTORS[chunk.stream], memoryview(chunk.data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


def _relay_input(process: "sandmesh.Process", failures: list[Exception]) -> None:
    try:
        while data := _read_input():
            process.write(data)
        process.close_stdin()
    except (SandmeshError, OSError) as error:
        if getattr(error, "reason", "") not in ("INPUT_CLOSED", "CLIENT_CLOSED"):
            # With end-of-file instead, the command would take half of its input for all of it.
            failures.append(error)
            with contextlib.suppress(SandmeshError):
                process.kill()


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, INPUT_CHUNK_BYTES)
        except BlockingIOError:
            select.select([0], [], [])


def _in_background(work: Callable[[], None]) -> None:
    # A read of standard input cannot be cancelled, so the thread ends with the program.
    threading.Thread(target=work, daemon=True).start()


def _terminal_size() -> tuple[int, int] | None:
    for descriptor in (1, 2, 0):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return rows, columns
    return None


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        # Without a flush, so that what was typed ahead reaches the command.
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _following_resizes(process: "sandmesh.Process") -> Iterator[None]:
    # The handler may interrupt a call, so it must not make one; this queue is safe to use there.
    resized: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def follow() -> None:
        while resized.get():
            with contextlib.suppress(SandmeshError):
                if size := _terminal_size():
                    process.resize(*size)

    before = signal.signal(signal.SIGWINCH, lambda *_: resized.put(True))
    _in_background(follow)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)
        resized.put(False)
