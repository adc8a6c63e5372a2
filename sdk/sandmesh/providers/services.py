"""A task's service, as a harness uses it: commands and files, with Docker's conventions."""

import codecs
import contextlib
import errno
import os
import posixpath
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from sandmesh import _limits
from sandmesh._async import runtime
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh._text import escape_unprintable
from sandmesh.errors import ProcessStartError, SandmeshError, StateError
from sandmesh.providers import limits
from sandmesh.records import Result

OnOutput = Callable[[str, Literal["stdout", "stderr"]], Awaitable[None]]
# A shell's statuses for a program that cannot be run, and for one that is missing.
CANNOT_RUN, NOT_FOUND = 126, 127
# By number, since an image need not have the name.
ROOT = "0"
LOGIN_SHELL = ("/bin/sh", "-c", "command -v bash > /dev/null && exec bash -l; exec sh -l")
_SIGNALED, _SIGKILL = 128, 9
_MISSING = ("was not found", "was not found on the PATH")
_CODES = {
    "FILE_NOT_FOUND": errno.ENOENT,
    "FILE_ACCESS_DENIED": errno.EACCES,
    "DISK_FULL": errno.ENOSPC,
}
_WORDS = {
    "permission denied": errno.EACCES,
    "read-only file system": errno.EACCES,
    "is a directory": errno.EISDIR,
    "not a directory": errno.ENOTDIR,
    "no such file": errno.ENOENT,
    "could not find the file": errno.ENOENT,
    "no space left": errno.ENOSPC,
}


class UnknownUserError(LookupError):
    """A file was to be read or written as a user whom the image does not have."""


@dataclass(frozen=True)
class Command:
    """A program to run. What is `None` is the service's default."""

    argv: Sequence[str]
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str | None = None
    stdin: bytes | str | None = None
    timeout: float | None = None
    max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES
    on_output: OnOutput | None = None


@dataclass(frozen=True)
class Finished:
    """How a command ended, with the status that a shell would give."""

    status: int
    stdout: str
    stderr: str
    timed_out: bool = False
    denied: bool = False
    """Whether the user may not run the program."""
    signal: int | None = None
    """What killed the VM's own process."""


@dataclass(frozen=True)
class Service(ABC):
    """Where a harness runs commands. A file's errors are `OSError`s, as on a local disk."""

    box: AsyncSandbox
    cwd: str

    def resolve(self, path: str | None) -> str:
        """Makes a path absolute. A relative one starts in the working directory."""
        return posixpath.join(self.cwd, path) if path else self.cwd

    async def _fetch(self, path: str, local: Path) -> None:
        """Downloads at most the size of the VM's disk, since a sparse file can be of any size."""
        most = self.box.info.resources.disk_mib << 20
        # Links are followed in the VM, so `local` never becomes one that the guest has chosen.
        await self.box.files.download(path, local, user=ROOT, max_bytes=most)

    @abstractmethod
    async def run(self, command: Command) -> Finished:
        """Runs a command. A timeout or a cancellation kills it, with its children."""

    @abstractmethod
    async def read(self, path: str, user: str | None, most: int) -> bytes:
        """Returns the first `most` bytes of a regular file."""

    @abstractmethod
    async def write(self, path: str, data: bytes | str, user: str | None) -> None:
        """Writes a file, and makes the folders above it."""

    @abstractmethod
    async def upload(self, local: Path, path: str) -> None:
        """Copies a file to `path`, or a folder's content into it, as root."""

    @abstractmethod
    async def download(self, path: str, local: Path) -> None:
        """Copies a file to `local`, or a folder's content into it, as root."""

    @abstractmethod
    async def stop(self) -> None:
        """Ends its processes, and keeps its files."""

    @abstractmethod
    def shell_command(self, user: str | None) -> list[str]:
        """The command line that gives a person a shell in it."""


@dataclass(frozen=True)
class Machine(Service):
    """A service that is the VM itself."""

    user: str | None
    # Sent with each command, since a sandbox's own are stored and these may be secret.
    env: Mapping[str, str] = field(repr=False)

    async def run(self, command: Command) -> Finished:
        cwd, user = self.resolve(command.cwd), command.user or self.user
        env = {**self.env, **command.env}
        return await run_in(self.box, replace(command, cwd=cwd, user=user, env=env))

    async def read(self, path: str, user: str | None, most: int) -> bytes:
        with _as_os_errors(path):
            whole, user = self.resolve(path), user or self.user
            return await self.box.files.read(whole, length=most, max_bytes=most, user=user)

    async def write(self, path: str, data: bytes | str, user: str | None) -> None:
        with _as_os_errors(path):
            whole = self.resolve(path)
            await self.box.files.write(whole, data, parents=True, user=user or self.user)

    async def upload(self, local: Path, path: str) -> None:
        with _as_os_errors(path):
            await self.box.files.upload(local, self.resolve(path), parents=True, user=ROOT)

    async def download(self, path: str, local: Path) -> None:
        with _as_os_errors(path):
            await self._fetch(self.resolve(path), local)

    async def stop(self) -> None:
        # Also those that have ended, whose children may not have.
        for process in await self.box.processes():
            await process.kill()

    def shell_command(self, user: str | None) -> list[str]:
        as_user = ["-u", name] if (name := user or self.user) else []
        options = ["-it", *as_user, "-w", self.cwd]
        return ["sandmesh", "exec", *options, self.box.id, "--", *LOGIN_SHELL]


def scratch_path() -> str:
    """A new name for a temporary file in the guest."""
    return f"/tmp/.sandmesh-{secrets.token_hex(12)}"


async def run_in(box: AsyncSandbox, command: Command) -> Finished:
    """Runs a command in the VM. One that cannot start is a failed command, as under Docker."""
    if any("\0" in each for each in command.argv):
        # Python's own words, which harnesses look for.
        raise ValueError("embedded null byte")
    try:
        result = await _run(box, command, await _short_argv(box, command))
    except ProcessStartError as error:
        of_program = (error.field or "").endswith("argv")
        status = NOT_FOUND if of_program and error.message.endswith(_MISSING) else CANNOT_RUN
        denied = of_program and error.message.lower().endswith("permission denied")
        return Finished(status, "", f"{error.message}\n", denied=denied)
    if result.outcome == "lost":
        raise StateError(f"sandbox {box.id} ended during the command: {result.message}")
    code = result.exit_code
    return Finished(
        _SIGNALED + (result.signal or _SIGKILL) if code is None else code,
        result.text,
        result.stderr.decode(errors="replace"),
        timed_out=result.outcome == "timed_out",
        signal=result.signal,
    )


def require(finished: Finished, step: str) -> str:
    """Returns the output of one of the provider's own steps, or raises with the end of it."""
    if finished.status:
        ending = "timed out" if finished.timed_out else f"failed with status {finished.status}"
        raise failure(f"{step} {ending}", finished.stdout + finished.stderr)
    return finished.stdout


def failure(problem: str, output: str) -> SandmeshError:
    """An error that shows the end of a guest's output, made safe for a terminal."""
    lines = output[-limits.ERROR_TAIL_BYTES :].splitlines()
    return SandmeshError(
        "\n".join([problem, *map(escape_unprintable, lines)]), reason="START_FAILED"
    )


async def _short_argv(box: AsyncSandbox, command: Command) -> Sequence[str]:
    """Returns the argv, or if a request cannot carry it, that of a script that runs it."""
    argv = command.argv
    size = sum(len(each.encode()) for each in argv)
    if size <= limits.MAX_DIRECT_ARGV_BYTES and len(argv) <= limits.MAX_DIRECT_ARGUMENTS:
        return argv
    path = scratch_path()
    script = f"/bin/rm -f {path}\nexec {shlex.join(argv)}\n"
    await box.files.write(path, script, mode=0o600, exclusive=True, user=command.user)
    return ["/bin/sh", path]


async def _run(box: AsyncSandbox, command: Command, argv: Sequence[str]) -> Result:
    cwd, env, user, timeout = command.cwd, command.env, command.user, command.timeout
    most = command.max_output_bytes
    if not command.on_output or command.stdin is not None:
        return await box.run(
            argv,
            cwd=cwd,
            env=env,
            user=user,
            stdin=command.stdin,
            timeout=timeout,
            max_output_bytes=most,
        )
    process = await box.start(argv, cwd=cwd, env=env, user=user, stdin=False, timeout=timeout)
    decoder = codecs.getincrementaldecoder("utf-8")
    decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
    try:
        async with runtime.closing(process.output()) as chunks:
            async for chunk in chunks:
                await command.on_output(decoders[chunk.stream].decode(chunk.data), chunk.stream)
        return await process.wait(max_output_bytes=most)
    except BaseException:
        await runtime.run_shielded(process._kill_quietly)
        raise


def os_error(code: int, path: str) -> OSError:
    """The subclass of `OSError` that Python would raise for this `errno`."""
    return OSError(code, os.strerror(code), path)


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except SandmeshError as error:
        if error.field == "user":
            raise UnknownUserError(error.message) from error
        if error.reason == "WRONG_FILE_TYPE":
            raise os_error(code_in(error.message) or errno.EINVAL, path) from error
        if error.reason in _CODES:
            raise os_error(_CODES[error.reason], path) from error
        raise


def code_in(message: str) -> int | None:
    """The `errno` whose usual words a guest's message has."""
    return next((code for words, code in _WORDS.items() if words in message.lower()), None)
