"""Inspect AI's sandbox provider `sandmesh`, which Inspect finds by its entry point."""

import asyncio
import contextlib
import errno
import os
import shlex
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandmesh._async import runtime
from sandmesh._async.client import AsyncClient
from sandmesh.errors import InvalidArgumentError, NotFoundError, StateError, UnavailableError
from sandmesh.providers.inspect_config import CONFIG_FILES, SandmeshConfig, plan_for, uses_metadata
from sandmesh.providers.launcher import HARNESS, Launcher
from sandmesh.providers.leases import Lease
from sandmesh.providers.services import Command, Service, UnknownUserError

__all__ = ["SandmeshConfig", "SandmeshSandboxEnvironment"]

_HARNESS = "inspect"
# Samples beyond a deployment's capacity wait there, so this need not know its size.
_DEFAULT_CONCURRENCY = 32


@sandboxenv(name="sandmesh")
class SandmeshSandboxEnvironment(SandboxEnvironment):
    """One service of a sample's sandbox."""

    def __init__(self, lease: Lease, service: Service) -> None:
        super().__init__()
        self._lease = lease
        self._service = service
        self.sandbox = service.box
        """The SDK's handle on the sample's VM, as for its `egress_log`."""

    @classmethod
    def config_files(cls) -> list[str]:
        return [*CONFIG_FILES]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandmeshConfig:
        return SandmeshConfig.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int | None:
        return _DEFAULT_CONCURRENCY

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # Otherwise only a sample can say which images it needs.
        if not uses_metadata(own := _own_config(config)):
            plan = await runtime.run_blocking(plan_for, own, {})
            await Launcher.current(_HARNESS).prepare(plan)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        plan = await runtime.run_blocking(plan_for, _own_config(config), metadata)
        sample = str(metadata.get("__sample_id__", ""))
        running = await Launcher.current(_HARNESS).launch(plan, task_name, sample)
        # With `--no-sandbox-cleanup`, only its task's end says that a sample has ended.
        if task := asyncio.current_task():
            running.lease.suspend_after(task)
        return {name: cls(running.lease, service) for name, service in running.services.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._lease.release()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        # Inspect calls this only when the whole run has ended, once for each configuration.
        if kept := await Launcher.current(_HARNESS).close(keep=not cleanup):
            print(
                "These sandboxes were kept. Enter one with `sandmesh shell ID`:", *kept, sep="\n  "
            )
            print("Delete them with `inspect sandbox cleanup sandmesh [ID]`.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            if id is None:
                deleted = await client.purge(labels={HARNESS: _HARNESS})
            else:
                box = await client.get(id)
                if box.info.labels.get(HARNESS) != _HARNESS:
                    raise InvalidArgumentError(f"Inspect did not make {id}; use `sandmesh rm`")
                await box.delete()
                deleted = [box.id]
        print(f"Sandboxes deleted: {len(deleted)}", *deleted, sep="\n  ")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _as_inspects_errors():
            done = await self._service.run(
                Command(cmd, cwd, env or {}, user, input, timeout or None, most)
            )
        if done.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, done.stdout + done.stderr or None, reason="command")
        if done.denied:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(not done.status, done.status, done.stdout, done.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspects_errors():
            await self._service.write(file, contents, _file_user(user))

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _as_inspects_errors():
            data = await self._service.read(file, _file_user(user), most + 1)
        if len(data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if (state := await self.sandbox.state) in ("deleted", "failed"):
            raise ConnectionError(f"sandbox {self.sandbox.id} is {state}")
        command = shlex.join(self._service.shell_command(user))
        return SandboxConnection(type="sandmesh", command=command)

    def default_polling_interval(self) -> float:
        return 0.5


def _own_config(config: SandboxEnvironmentConfigType | None) -> SandmeshConfig | dict[str, Any]:
    """Returns our own kind of configuration, or a Compose document."""
    if isinstance(config, ComposeConfig):
        return config.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(config, SandmeshConfig):
        return config
    if config is None or isinstance(config, str):
        return SandmeshConfig.from_text(config)
    kinds = "a path, an image, a ComposeConfig or a SandmeshConfig"
    raise InvalidArgumentError(f"the sandbox's config is a {type(config).__name__}; give {kinds}")


def _file_user(user: str | None) -> str | None:
    if user == "":
        raise SandboxUserUnsupportedError("the user is empty; give None for the default")
    return user


@contextlib.contextmanager
def _as_inspects_errors() -> Iterator[None]:
    try:
        yield
    except UnknownUserError as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except (NotFoundError, StateError, UnavailableError) as error:
        raise SandboxUnavailableError(str(error)) from error
