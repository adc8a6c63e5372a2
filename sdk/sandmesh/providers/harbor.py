"""Harbor's environment: `harbor run --env sandmesh.providers.harbor:SandmeshEnvironment`."""

import os
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import field_validator

from sandmesh import records
from sandmesh._async import runtime
from sandmesh._config import resolve_config
from sandmesh.errors import ConfigurationError, StateError
from sandmesh.providers.compose.long_forms import Table
from sandmesh.providers.compose.project import load
from sandmesh.providers.compose.support import reaches_out
from sandmesh.providers.compose.syntax import Override
from sandmesh.providers.launcher import Launcher, Running
from sandmesh.providers.links import remove_links_out_of
from sandmesh.providers.options import Options
from sandmesh.providers.plans import NO_NETWORK, PUBLIC, Plan, make_plan
from sandmesh.providers.services import ROOT, Command, Service, require


class SandmeshOptions(EnvironmentOptions, Options):
    """What `--ek NAME=VALUE` may set."""

    @field_validator("build_allow", mode="before")
    @classmethod
    def _one_rule_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class SandmeshEnvironment(BaseEnvironment):
    """A trial's sandbox, from its task's image, Dockerfile or Compose file."""

    options_model = SandmeshOptions
    options: SandmeshOptions
    _running: Running | None = None
    # A Compose file that gives its services no network holds in every phase.
    _reaches_out = False

    @staticmethod
    def type() -> str:
        return "sandmesh"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            resolve_config(None, None)
        except ConfigurationError as error:
            raise SystemExit(f"sandmesh: {error}") from None

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        # No addresses: Harbor's stand for all of their ports, which a policy cannot list.
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True
        )

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            target = self._host_mounts[0]["target"]
            raise ValueError(f"a sandbox cannot mount this machine's files, as at {target}")

    async def start(self, force_build: bool) -> None:
        plan = await runtime.run_blocking(self._plan, force_build)
        self._reaches_out = reaches_out(plan.project)
        launcher = Launcher.current("harbor")
        self._running = await launcher.launch(plan, self.environment_name, self.session_id)
        async with self._running.lease.released_on_error():
            script = 'mkdir -p -- "$@" && shift && for each; do chmod 777 -- "$each"; done'
            folders = [
                self.task_env_config.workdir or "/",
                *self._mount_targets(writable_only=True),
            ]
            making = Command(["/bin/sh", "-c", script, "sh", *folders], cwd="/", user=ROOT)
            require(await self._service().run(making), "making the folders for logs")
            await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if running := self._running:
            self._running = None
            await running.lease.release(keep=not delete)
            if not delete:
                self.logger.info("Kept the sandbox %s", running.lease.box.id)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env = cwd or self.task_env_config.workdir, self._merge_env(env)
        argv = ["bash", "-c", command]
        return await self._run(None, argv, cwd, env, timeout_sec, self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        # A sidecar gets none of the agent's defaults, and may have no bash.
        return await self._run(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._service().upload(Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._service().upload(Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        target = Path(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            await self._service(service).download(source_path, target)
        finally:
            for link in remove_links_out_of(target):
                self.logger.warning("Left out %a, a link that leads out of its folder", str(link))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    async def stop_service(self, service: str) -> None:
        await self._service(service).stop()

    async def attach(self) -> None:
        argv = self._service().shell_command(None)
        os.execvp(argv[0], argv)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        policy = _native_policy(network_policy) if self._reaches_out else NO_NETWORK
        await self._service().box.set_policy(policy)

    def _service(self, name: str | None = None) -> Service:
        if self._running is None:
            raise StateError("the environment has not started, or has stopped")
        services = self._running.services
        if (name := name or MAIN_SERVICE_NAME) not in services:
            raise ValueError(f"no service {name!r} is running; there are {', '.join(services)}")
        return services[name]

    async def _run(
        self,
        service: str | None,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        name = None if user is None else str(user)
        command = Command(
            argv, cwd, env or {}, name, timeout=timeout or None, on_output=self._output_callback()
        )
        done = await self._service(service).run(command)
        if done.timed_out:
            # As Harbor's Docker environment does.
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.status)

    def _plan(self, force_build: bool) -> Plan:
        """Lays the task's Compose files between Harbor's defaults for `main` and its variables."""
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        prebuilt = should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        )
        cpus, memory = self._effective_cpus, self._effective_memory_mb
        memory_limit = f"{memory}M" if memory else None
        below: Table = {
            "command": "sh -c 'sleep infinity'",
            "cpus": cpus,
            "mem_limit": memory_limit,
        }
        above: Table = {"environment": self._startup_env()}
        if prebuilt:
            below["image"], above["build"] = image, Override(None)
        elif (folder / DOCKERFILE_NAME).exists():
            below["build"] = str(folder)
        own = [path for path in [folder / COMPOSE_FILE_NAME] if path.exists()]
        layers = [_for_main(below), *own, *self.extra_docker_compose_paths, _for_main(above)]
        harbors = ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=str(folder),
            prebuilt_image_name=image if prebuilt else None,
            cpus=cpus,
            memory=memory_limit,
        )
        logs = legacy_log_mount_env_vars(self._mounts, host_value="target")
        variables = {**os.environ, **self._startup_env(), **harbors.to_env_dict(), **logs}
        return make_plan(
            load(layers, folder, variables),
            MAIN_SERVICE_NAME,
            _native_policy(self.network_policy),
            self.options,
            disk_mib=self._effective_storage_mb,
            guest_folders=sorted(set(logs.values())),
            rebuild=force_build,
        )


def _for_main(service: Table) -> Path | Table:
    return {"services": {MAIN_SERVICE_NAME: service}}


def _native_policy(policy: NetworkPolicy) -> records.NetworkPolicy:
    if policy.network_mode == NetworkMode.PUBLIC:
        return PUBLIC
    return records.NetworkPolicy(allow=tuple(policy.allowed_hosts))
