"""A service that is a container, under the Docker in a sandbox.

Everything goes through Docker, so that a container's limits hold, and its links stay inside it.
"""

import contextlib
import errno
import json
import posixpath
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from sandmesh._async import runtime
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import SandmeshError, StateError
from sandmesh.providers import docker_exec, limits
from sandmesh.providers.services import (
    CANNOT_RUN,
    LOGIN_SHELL,
    NOT_FOUND,
    ROOT,
    Command,
    Finished,
    Service,
    UnknownUserError,
    code_in,
    os_error,
    require,
    run_in,
    scratch_path,
)

_PROGRAM = "/srv/docker_exec.py"
_DOCKER_EXEC = ("/usr/bin/python3", "-I", "-S", "-X", "utf8", _PROGRAM)
# Not the image's PATH, on which its user could put a program for root to run.
_PRELUDE = "export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin; "
_READ = """
[ -d "$1" ] && { echo Is a directory >&2; exit 1; }
[ -e "$1" ] && [ ! -f "$1" ] && { echo It is not a regular file >&2; exit 1; }
exec cat -- "$1"
"""
_WRITE = 'mkdir -p -- "$2" && exec tee -- "$1" > /dev/null'


async def run_as_root(
    box: AsyncSandbox, *argv: str, timeout: float = limits.STEP_SECONDS
) -> Finished:
    """Runs one of the provider's own steps in the VM."""
    return await run_in(box, Command(argv, cwd="/", user=ROOT, timeout=timeout))


def as_values(prefix: str, env: Mapping[str, str]) -> dict[str, str]:
    """Makes each `NAME=value` the value of a numbered variable, for a program that passes it on.

    It then has no effect on that program, and is not kept in the sandbox's report as arguments are.
    """
    return {f"{prefix}{index}": "=".join(pair) for index, pair in enumerate(env.items())}


async def install_docker_exec(box: AsyncSandbox) -> None:
    """Copies the program that a `Container` runs its commands with into the VM."""
    source = resources.files(__package__).joinpath("docker_exec.py").read_bytes()
    await box.files.write(_PROGRAM, source, user=ROOT)


@dataclass(frozen=True)
class Container(Service):
    """A running container. Reading and writing its files needs `/bin/sh` in its image."""

    id: str

    async def run(self, command: Command) -> Finished:
        return await self._exec(command)

    async def read(self, path: str, user: str | None, most: int) -> bytes:
        # Through a file, since a command's output is kept only up to a limit.
        async with self._staging() as staged:
            command = _script(_READ, user, self.resolve(path))
            _check(await self._exec(command, stdout=staged, most=most), path)
            return await self.box.files.read(staged, length=most, max_bytes=most, user=ROOT)

    async def write(self, path: str, data: bytes | str, user: str | None) -> None:
        whole = self.resolve(path)
        command = _script(_WRITE, user, whole, posixpath.dirname(whole))
        _check(await self.run(replace(command, stdin=data)), path)

    async def upload(self, local: Path, path: str) -> None:
        whole = posixpath.normpath(self.resolve(path))
        parent = posixpath.dirname(whole)
        async with self._staging() as staged:
            await self.box.files.upload(local, staged, user=ROOT)
            source = f"{staged}/." if local.is_dir() else staged
            copy = ("docker", "cp", source, f"{self.id}:{whole}")
            if (await run_as_root(self.box, *copy)).status:
                # Docker makes no folder above its destination.
                _check(await self.run(_script('mkdir -p -- "$1"', ROOT, parent)), path)
                _check(await run_as_root(self.box, *copy), path)

    async def download(self, path: str, local: Path) -> None:
        async with self._staging() as staged:
            source = f"{self.id}:{self.resolve(path)}"
            _check(await run_as_root(self.box, "docker", "cp", "-L", source, staged), path)
            # The file became a link while Docker copied it. That would lead out of the container.
            if (await self.box.files.stat(staged, follow_symlinks=False, user=ROOT)).link_target:
                raise os_error(errno.ELOOP, path)
            await self._fetch(staged, local)

    async def stop(self) -> None:
        require(await run_as_root(self.box, "docker", "stop", self.id), "stopping a container")

    def shell_command(self, user: str | None) -> list[str]:
        inner = ["docker", "exec", "-it", *(["--user", user] if user else []), self.id]
        return ["sandmesh", "exec", "-it", self.box.id, "--", *inner, *LOGIN_SHELL]

    async def _exec(self, command: Command, **output: object) -> Finished:
        name, timeout = secrets.token_hex(12), command.timeout
        options = {
            "name": name,
            "container": self.id,
            "cwd": self.resolve(command.cwd),
            "user": command.user,
            "stdin": command.stdin is not None,
            "timeout": timeout,
            **output,
        }
        outer = replace(
            command,
            argv=[*_DOCKER_EXEC, "run", json.dumps(options), *command.argv],
            cwd="/",
            env=as_values(docker_exec.VARIABLE_PREFIX, command.env),
            user=ROOT,
            timeout=timeout and timeout + limits.DOCKER_EXEC_SECONDS,
        )

        async def kill() -> None:
            with contextlib.suppress(SandmeshError):
                killing = (*_DOCKER_EXEC, "kill", name)
                await run_as_root(self.box, *killing, timeout=limits.DOCKER_EXEC_SECONDS)

        try:
            finished = await run_in(self.box, outer)
        except SandmeshError:
            raise
        except BaseException:
            await runtime.run_shielded(kill)
            raise
        match finished.signal:
            case docker_exec.TIMED_OUT:
                return replace(finished, timed_out=True)
            case docker_exec.NOT_STARTED:
                return _as_a_shell_would(finished.stderr)
            case docker_exec.UNAVAILABLE:
                reason = finished.stderr.strip().rpartition("\n")[2]
                raise StateError(f"cannot reach a container of sandbox {self.box.id}: {reason!a}")
        if finished.signal or finished.timed_out:
            await runtime.run_shielded(kill)
        return finished

    @contextlib.asynccontextmanager
    async def _staging(self) -> AsyncIterator[str]:
        """Yields a path in the VM, and removes it. After a cancellation it goes with the VM."""
        path = scratch_path()
        try:
            yield path
        except Exception:
            with contextlib.suppress(SandmeshError):
                await self.box.files.remove(path, recursive=True, missing_ok=True, user=ROOT)
            raise
        await self.box.files.remove(path, recursive=True, missing_ok=True, user=ROOT)


def _script(text: str, user: str | None, *arguments: str) -> Command:
    argv = ["/bin/sh", "-c", _PRELUDE + text, "sh", *arguments]
    return Command(argv, cwd="/", user=user, timeout=limits.STEP_SECONDS)


def _as_a_shell_would(said: str) -> Finished:
    """Turns Docker's reason why a command did not start into a failed command."""
    code = code_in(said.rpartition('":')[2]) if 'exec: "' in said else None
    missing = code == errno.ENOENT or "executable file not found" in said
    return Finished(NOT_FOUND if missing else CANNOT_RUN, "", said, denied=code == errno.EACCES)


def _check(finished: Finished, path: str) -> None:
    """Raises the error that a failed step on a file printed."""
    if finished.timed_out:
        raise os_error(errno.ETIMEDOUT, path)
    if finished.stderr.startswith("unable to find user"):
        raise UnknownUserError(finished.stderr.strip())
    if finished.stderr.startswith("OCI runtime"):
        raise StateError(
            f"files cannot be reached in an image without /bin/sh: {finished.stderr!a}"
        )
    if finished.status:
        if code := code_in(finished.stderr.rpartition(": ")[2]):
            raise os_error(code, path)
        raise OSError(errno.EIO, ascii(finished.stderr[-limits.ERROR_TAIL_BYTES :].strip()), path)
