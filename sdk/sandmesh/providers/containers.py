"""A service that is a container, under the Docker in a sandbox.

Everything goes through Docker, so that a container's limits hold, and its links stay inside it.
"""

import contextlib
import errno
import posixpath
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh._async import runtime
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import SandmeshError, StateError
from sandmesh.providers import limits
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

# `docker exec` leaves its command running when it is killed. This variable marks the command's
# processes, and their sessions have those that cleared their variables.
_MARK = "SANDMESH_COMMAND"
_KILL = """
for round in 1 2 3 4 5; do
    marked=$(grep -lszxF "$1" /proc/[0-9]*/environ | cut -d/ -f3 | paste -sd,)
    [ -n "$marked" ] || break
    pkill -KILL -s "$(ps -o sid= -p "$marked" | tr -d ' ' | paste -sd,)"
done
"""
# Not the image's PATH, on which its user could put a program for root to run.
_PRELUDE = "export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin; "
_READ = """
[ -d "$1" ] && { echo Is a directory >&2; exit 1; }
[ -e "$1" ] && [ ! -f "$1" ] && { echo It is not a regular file >&2; exit 1; }
exec head -c "$2" -- "$1"
"""
_WRITE = 'mkdir -p -- "$2" && exec tee -- "$1" > /dev/null'


async def run_as_root(
    box: AsyncSandbox, *argv: str, timeout: float = limits.STEP_SECONDS
) -> Finished:
    """Runs one of the provider's own steps in the VM."""
    return await run_in(box, Command(argv, cwd="/", user=ROOT, timeout=timeout))


def through_docker(start: str, option: str, command: Command) -> Command:
    """Has root run the shell's words `start`, `option` for each variable, and then the argv.

    The values travel as variables of other names, since arguments are kept in a sandbox's report.
    """
    env = {f"V{index}": "=".join(pair) for index, pair in enumerate(command.env.items())}
    options = "".join(f' {option} "${name}"' for name in env)
    argv = ["/bin/sh", "-c", f'exec {start}{options} "$@"', "sh", *command.argv]
    return replace(command, argv=argv, cwd="/", env=env, user=ROOT)


@dataclass(frozen=True)
class Container(Service):
    """A running container. Reading and writing its files needs `/bin/sh` in its image."""

    id: str

    async def run(self, command: Command) -> Finished:
        return await self._exec(command, "")

    async def read(self, path: str, user: str | None, most: int) -> bytes:
        # Through a file, since a command's output is kept only up to a limit.
        async with self._staging() as staged:
            command = _script(_READ, user, self.resolve(path), str(most))
            finished = await self._exec(command, f"> {staged}")
            if finished.status in (CANNOT_RUN, NOT_FOUND):
                # Docker gave its reason as the command's output.
                said = await self.box.files.read(staged, length=limits.ERROR_TAIL_BYTES, user=ROOT)
                finished = _as_a_shell_would(
                    replace(finished, stdout=said.decode(errors="replace"))
                )
            _check(finished, path)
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
            await self._fetch(staged, local, follow_symlinks=False)

    async def stop(self) -> None:
        require(await run_as_root(self.box, "docker", "stop", self.id), "stopping a container")

    def shell_command(self, user: str | None) -> list[str]:
        inner = ["docker", "exec", "-it", *(["--user", user] if user else []), self.id]
        return ["sandmesh", "exec", "-it", self.box.id, "--", *inner, *LOGIN_SHELL]

    async def _exec(self, command: Command, redirection: str) -> Finished:
        mark = f"{_MARK}={secrets.token_hex(12)}"
        argv = ["--env", mark, "--workdir", self.resolve(command.cwd)]
        argv += ["--user", command.user] if command.user else []
        argv += ["--interactive"] if command.stdin is not None else []
        inner = replace(command, argv=[*argv, self.id, *command.argv])
        outer = through_docker(f"{redirection} docker exec", "--env", inner)

        async def kill() -> None:
            with contextlib.suppress(SandmeshError):
                await run_as_root(self.box, "/bin/sh", "-c", _KILL, "sh", mark)

        try:
            finished = await run_in(self.box, outer)
        except SandmeshError:
            raise
        except BaseException:
            await runtime.run_shielded(kill)
            raise
        if finished.timed_out:
            await runtime.run_shielded(kill)
        elif finished.status == 1 and finished.stderr.startswith("Error response from daemon"):
            await self._require_running()
        return _as_a_shell_would(finished)

    async def _require_running(self) -> None:
        state = await run_as_root(self.box, "docker", "inspect", "-f", "{{.State.Status}}", self.id)
        if state.stdout.strip() != "running":
            raise StateError(f"the container {self.id} of sandbox {self.box.id} has stopped")

    @contextlib.asynccontextmanager
    async def _staging(self) -> AsyncIterator[str]:
        """Yields a path in the VM, and removes it. After a cancellation it goes with the VM."""
        path = scratch_path()
        try:
            yield path
        except OSError:
            await self.box.files.remove(path, recursive=True, missing_ok=True, user=ROOT)
            raise
        await self.box.files.remove(path, recursive=True, missing_ok=True, user=ROOT)


def _script(text: str, user: str | None, *arguments: str) -> Command:
    argv = ["/bin/sh", "-c", _PRELUDE + text, "sh", *arguments]
    return Command(argv, cwd="/", user=user, timeout=limits.STEP_SECONDS)


def _as_a_shell_would(finished: Finished) -> Finished:
    """Moves Docker's reason why a command did not start from its output to its errors."""
    said = finished.stdout.strip()
    if finished.status not in (CANNOT_RUN, NOT_FOUND) or "\n" in said:
        return finished
    if not said.startswith(("OCI runtime exec failed", "unable to find user")):
        return finished
    code = code_in(said.rpartition('":')[2]) if 'exec: "' in said else None
    missing = code == errno.ENOENT or "executable file not found" in said
    return Finished(
        NOT_FOUND if missing else CANNOT_RUN, "", f"{said}\n", denied=code == errno.EACCES
    )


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
