"""Runs Python cells on ipykernel, with the agent's pipes in place of ZeroMQ.

The image's own Python runs this file, so it must suit Python 3.8 and import nothing of ours.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import ctypes
import functools
import gc
import json
import os
import random
import re
import signal
import site
import sys
import threading
import time
import types
from collections.abc import Iterator
from importlib import machinery
from typing import Any

_AS_E2B = os.environ.get("SANDMESH_CELL_RESULTS") == "e2b"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_IN_BASE64 = re.compile(r"image/(?!svg)|application/pdf")


class Interrupts:
    """Turns the agent's signals into `KeyboardInterrupt`: only in a cell, never in mid-record.

    The agent sends `SIGINT`, and then a second signal, since `os.system` ignores the first.
    """

    def __init__(self) -> None:
        self.allowed = False
        self._missed = False
        self._last_time = 0.0
        self._count = 0
        for number in (signal.SIGINT, signal.SIGRTMAX):
            signal.signal(number, self._raise)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        # Only the main thread is ever interrupted.
        defers = self.allowed and threading.current_thread() is threading.main_thread()
        if defers:
            self.allowed = self._missed = False
        try:
            yield
        finally:
            if defers:
                self.allowed = True
        if defers and self._missed:
            raise KeyboardInterrupt

    def passing_through(self, function: Any) -> Any:
        """Wraps a function that would swallow an interrupt, and let the cell go on."""

        def wrapped(*arguments: object, **options: object) -> object:
            before = self._count
            result = function(*arguments, **options)
            if self._count != before:
                raise KeyboardInterrupt
            return result

        return wrapped

    def _raise(self, number: int, _: object) -> None:
        if number != signal.SIGINT and time.monotonic() - self._last_time < 1:
            return
        self._last_time = time.monotonic() if number == signal.SIGINT else 0
        if self.allowed:
            self._count += 1
            raise KeyboardInterrupt
        self._missed = True


class Records:
    """Turns the kernel's messages into one cell's records, within the limits."""

    def __init__(self, path: str, limits: dict[str, int]) -> None:
        # Each error that was shown, by its name. Not all end the cell: one may be a chart's.
        self._tracebacks: list[tuple[str, str]] = []
        self._last_dropped: dict[str, Any] = {}
        self._file = open(path, "wb")  # noqa: SIM115
        self._limits = limits
        self._displays = self._displayed_bytes = self._dropped = 0

    def take(self, kind: str, content: Any) -> None:
        if self._file.closed:
            # A thread has outlived its cell.
            return
        if kind == "error":
            frames = (each.rstrip() for each in content["traceback"] if __file__ not in each)
            self._tracebacks.append((content["ename"], _COLOURS.sub("", "\n".join(frames))))
        elif kind == "execute_result":
            self._write("value", self._fields(content["data"]))
        elif kind in ("display_data", "update_display_data"):
            limits = self._limits
            if self._displays >= limits["displays"] or self._displayed_bytes >= limits["displayed"]:
                self._dropped += 1
                self._last_dropped = content["data"]
                return
            fields = self._fields(content["data"])
            self._displays += 1
            self._displayed_bytes += sum(map(len, fields))
            self._write("display", fields)
            self._file.flush()

    def take_traceback(self, error: BaseException | None) -> str:
        """Returns the traceback of the cell's own error, and prints any others."""
        names = [name for name, _ in self._tracebacks]
        own = type(error).__name__
        # A cancelled cell's traceback says where it was interrupted.
        own = "CancelledError" if own == "KeyboardInterrupt" and own not in names else own
        traceback = self._tracebacks.pop(names.index(own))[1] if own in names else ""
        for _, other in self._tracebacks:
            with contextlib.suppress(Exception):
                print(other, file=sys.stderr)
        return traceback

    def end(self, count: int, error: BaseException | None, traceback: str) -> None:
        if self._dropped > 1:
            self._write("display", [b"%d results were left out here" % (self._dropped - 1)])
        if self._dropped:
            # The last frame of an animation or a progress bar is the one that counts.
            with contextlib.suppress(Exception):
                self._write("display", self._fields(self._last_dropped))
        fields = [b"%d" % count]
        if error is not None:
            try:
                value = str(error)
            except Exception:
                value = "<str() failed>"
            most = self._limits["text"]
            fields.append(_shorten(type(error).__name__, most))
            fields.append(_shorten(value, self._limits["long_value"] if _AS_E2B else most))
            fields.append(_shorten(traceback, most))
        self._write("end", fields)
        self._file.close()

    def _fields(self, bundle: dict[str, Any]) -> list[bytes]:
        """A note, and each MIME type that fits with its data. Only plain text is of use cut."""
        notes, fields, room = [], [], self._limits["result"]
        for mime in sorted(bundle, key="text/plain".__ne__)[: self._limits["types"]]:
            data = _encode(mime, bundle[mime])
            if mime == "text/plain" and len(data) > self._limits["text"]:
                notes.append(f"text/plain was cut from {len(data):,} bytes")
                data = data[: self._limits["text"]].decode(errors="ignore").encode()
            if len(data) > room:
                notes.append(f"{mime} was left out: {len(data):,} bytes is too large")
            else:
                room -= len(data)
                fields += [mime.encode(), data]
        return ["; ".join(notes).encode(), *fields]

    def _write(self, kind: str, fields: list[bytes]) -> None:
        self._file.write(b"\t".join([kind.encode(), *map(base64.b64encode, fields)]) + b"\n")


def _encode(mime: str, data: object) -> bytes:
    if isinstance(data, bytes):
        return data
    if mime.endswith("json") or not isinstance(data, str):
        from jupyter_client.jsonutil import json_default

        data = json.dumps(data, default=json_default)
    elif _IN_BASE64.match(mime):
        return base64.b64decode(data)
    return data.encode(errors="replace")


def _shorten(text: str, most: int) -> bytes:
    """Cuts the middle out, since a traceback's end says most."""
    data = text.encode(errors="replace")
    half = most // 2 - 32
    if len(data) <= most:
        return data
    return b"%b\n[%d bytes were cut]\n%b" % (data[:half], len(data) - 2 * half, data[-half:])


def _as_json(value: object) -> object:
    """A list or a dict as JSON, if it is nothing but JSON."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None
    return value


class Randomness:
    """Reseeds the global generators in each new sandbox, except one that a cell has seeded."""

    def __init__(self) -> None:
        self._seed = random.seed
        self._seeded = False
        for name in ("seed", "setstate"):
            setattr(random, name, self._noting(getattr(random, name)))

    def _noting(self, function: Any) -> Any:
        @functools.wraps(function)
        def noted(*arguments: object, **options: object) -> None:
            function(*arguments, **options)
            self._seeded = any(each is not None for each in (*arguments, *options.values()))

        return noted

    def reseed(self, *, even_if_seeded: bool) -> None:
        if even_if_seeded or not self._seeded:
            self._seed()
            self._seeded = False
        numpy: Any = sys.modules.get("numpy.random")
        if hasattr(numpy, "set_bit_generator"):
            # `numpy.random.seed` clears it.
            if even_if_seeded or numpy.get_bit_generator()._seed_seq is not None:
                numpy.set_bit_generator(numpy.MT19937())
        elif numpy and even_if_seeded:
            numpy.seed()
        if ssl := sys.modules.get("_ssl"):
            ssl.RAND_add(os.urandom(32), 32.0)


class Kernel:
    """An `IPythonKernel`, and what it takes to run one cell on it."""

    def __init__(self, folder: str) -> None:
        from ipykernel import zmqshell
        from ipykernel.ipkernel import IPythonKernel
        from IPython.core import interactiveshell
        from jupyter_client.session import Session
        from traitlets.config import Application, Config

        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        config = Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.update(xmode="Plain", colors="nocolor", display_page=True)
        session = Session()
        session.send = self._send
        # So that it leaves nothing in the user's home.
        earlier = _set_variables({"IPYTHONDIR": folder})
        kernel = IPythonKernel.instance(session=session, config=config)
        _set_variables(earlier)
        # Where `%matplotlib` looks for it.
        Application.instance().kernel = kernel
        self._shell = shell = kernel.shell
        shell.ask_exit = sys.exit
        for kind in (dict, list):
            shell.display_formatter.formatters["application/json"].for_type(kind, _as_json)
        if _AS_E2B:
            _load("e2b_results").install(shell, _load("e2b_charts").describe)
        self._records: Records | None = None
        self._interrupts = Interrupts()
        # What `!command` and `x = !command` call.
        zmqshell.system = self._interrupts.passing_through(zmqshell.system)
        interactiveshell.getoutput = self._interrupts.passing_through(interactiveshell.getoutput)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        shell.loop_runner = self._run_async
        self._randomness = Randomness()
        self._sandbox = ""
        self._warmed = False
        self._pid = os.getpid()
        self._flush_c_streams = functools.partial(ctypes.CDLL(None).fflush, None)

    def run(self, path: str) -> int:
        """Runs the cell that `path` describes, and returns its status."""
        with open(path, "rb") as file:
            cell = json.load(file)
        for number in (0, 1):
            descriptor = os.open(f"{path}.{number}", os.O_WRONLY)
            os.dup2(descriptor, number + 1)
            os.close(descriptor)
        self._records = records = Records(f"{path}.2", cell["limits"])
        if cell["sandbox"] != self._sandbox:
            self._randomness.reseed(even_if_seeded=self._warmed)
        self._sandbox, self._warmed = cell["sandbox"], cell["warm_up"]
        _set_variables(cell["changed_env"])
        earlier = _set_variables(cell["env"])
        count = self._shell.execution_count
        error = self._execute(cell["code"])
        _set_variables(earlier)
        traceback = records.take_traceback(error)
        self._flush()
        if os.getpid() != self._pid:
            # The cell forked, and this is its child.
            os._exit(0)
        if cell["warm_up"]:
            self._shell.reset(new_session=True)
            # A collection would touch, and so unshare, every page of the boot snapshot.
            gc.collect()
            gc.freeze()
        records.end(count, error, traceback)
        return int(error is not None)

    def _execute(self, code: str) -> BaseException | None:
        try:
            try:
                self._interrupts.allowed = True
                result = self._shell.run_cell(code, store_history=True)
            finally:
                self._interrupts.allowed = False
        except BaseException as error:
            return error
        errors = (result.error_before_exec, result.error_in_exec)
        return next((each for each in errors if each is not None), None)

    def _run_async(self, cell: Any) -> object:
        """Runs a cell that has `await`. An interrupt cancels it, or it would go on in the next."""
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(cell)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
            self._loop.run_until_complete(asyncio.wait([task]))
            raise

    def _flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            # A cell may have closed or replaced it.
            with contextlib.suppress(Exception):
                stream.flush()
        self._flush_c_streams()

    def _send(self, _: object, message: Any, content: Any = None, *__: Any, **___: Any) -> None:
        """Stands in for `Session.send`, through which ipykernel publishes all but streams."""
        if not isinstance(message, str):
            message, content = message["header"]["msg_type"], message["content"]
        if self._records and os.getpid() == self._pid:
            with self._interrupts.deferred():
                self._records.take(message, content)


def _load(name: str) -> Any:
    """Loads a file beside this one, under a name that hides none of a cell's own imports."""
    path = os.path.join(os.path.dirname(__file__), f"{name}.py")
    module = types.ModuleType(f"sandmesh_{name}")
    machinery.SourceFileLoader(module.__name__, path).exec_module(module)
    return module


def _set_variables(values: dict[str, str | None]) -> dict[str, str | None]:
    """Sets or unsets environment variables, and returns what they were."""
    earlier = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in values:
        time.tzset()
    return earlier


def _extend_path() -> None:
    """Adds the working directory after the standard library, and a user's site that may come."""
    place = next((i for i, each in enumerate(sys.path) if "-packages" in each), len(sys.path))
    user_site = site.getusersitepackages()
    if site.ENABLE_USER_SITE and user_site not in sys.path:
        sys.path.insert(place, user_site)
        # Python would remember that the folder is missing, and never look again.
        sys.path_importer_cache[user_site] = machinery.FileFinder(
            user_site,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        )
    sys.path.insert(place, "")


def main() -> None:
    requests, statuses = os.fdopen(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder, sys.argv = sys.argv[1], [""]
    # This file's own folder, unless `PYTHONSAFEPATH` is set.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    try:
        kernel = Kernel(folder)
    except ModuleNotFoundError as error:
        sys.exit(
            f"{sys.executable} has no module {error.name}; use the template `interpreter`, "
            "or run `pip install ipykernel`"
        )
    _extend_path()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    os.write(statuses, b"done-0 0\n")
    for request in requests:
        number, path = request.split()
        os.write(statuses, f"done-{number} {kernel.run(path)}\n".encode())


if __name__ == "__main__":
    main()
