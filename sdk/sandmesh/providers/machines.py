"""Runs a project's one service as the VM itself, with no Docker."""

import asyncio
import re
import time
from dataclasses import dataclass

from sandmesh._async.client import AsyncClient
from sandmesh._async.process import AsyncProcess
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import CapacityError, NotFoundError
from sandmesh.providers import limits
from sandmesh.providers.compose.long_forms import Table, expect
from sandmesh.providers.compose.project import naming
from sandmesh.providers.compose.support import section
from sandmesh.providers.compose.syntax import as_text, is_true, seconds
from sandmesh.providers.plans import Plan, is_template
from sandmesh.providers.services import ROOT, Command, Machine, failure
from sandmesh.records import Template

# Commands that only keep a container from ending, which a VM does not need.
_IDLE = re.compile(r"((/bin/)?(ba)?sh -c )?(tail -f /dev/null|sleep infinity)|(/bin/)?(ba)?sh|")
# Docker's defaults.
_HEALTH_SECONDS = {"interval": 30.0, "timeout": 30.0, "start_period": 0.0}
_HEALTH_RETRIES = 3


@dataclass(frozen=True)
class Probe:
    """A health check, and how long it may go on failing."""

    command: Command
    patience: float


async def prepare_template(client: AsyncClient, plan: Plan, name: str) -> Template:
    """Returns the service's template, and builds it as `name` unless an earlier run has."""
    service = plan.project.services[plan.main]
    if is_template(service):
        # Preparing one that is built would boot it, and in a size that the task may not have.
        template = await client.templates.get(service["image"])
        return template if template.digest else await client.templates.prepare(service["image"])
    if (build := plan.builds.get(plan.main)) is None:
        return await client.templates.prepare(image=service["image"], refresh=plan.rebuild)
    if not plan.rebuild:
        try:
            return await client.templates.get(name)
        except NotFoundError:
            pass
    deadline = time.monotonic() + limits.CAPACITY_SECONDS
    while True:
        try:
            return await client.templates.build(
                name,
                context=build.context,
                dockerfile=build.path or build.dockerfile,
                build_args=build.args,
                target=build.target,
                policy=plan.build_policy,
                no_cache=plan.rebuild,
                **vars(plan.build_size),
            )
        except CapacityError as error:
            # Unlike a create, a build does not wait for room.
            if error.retry_after is None or time.monotonic() > deadline:
                raise
            await asyncio.sleep(max(error.retry_after, limits.CAPACITY_RETRY_SECONDS))


def main_command(service: Table, template: Template) -> list[str]:
    """What Docker would start in the container, or nothing if that would only wait."""
    if "entrypoint" in service:
        argv = [*service["entrypoint"], *service.get("command", ())]
    else:
        argv = [*template.entrypoint, *service.get("command", template.cmd)]
    return [] if _IDLE.fullmatch(" ".join(argv)) else argv


def health_probe(service: Table, template: Template) -> Probe | None:
    """The service's health check, whose settings are over those of its image."""
    own, image = section(service, "healthcheck"), template.health_check
    test = own.get("test") or (list(image.test) if image else ["NONE"])
    kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else expect(test, list, "test")
    if kind == "NONE" or is_true(own.get("disable")):
        return None
    if kind not in ("CMD", "CMD-SHELL") or not words:
        raise ValueError("healthcheck.test must be text, or a list after CMD or CMD-SHELL")
    argv = [*map(as_text, words)]
    interval, timeout, start_period = (
        seconds(own.get(key) or 0) or getattr(image, key, None) or default
        for key, default in _HEALTH_SECONDS.items()
    )
    retries = (
        int(as_text(own.get("retries") or 0)) or getattr(image, "retries", 0) or _HEALTH_RETRIES
    )
    command = Command(argv if kind == "CMD" else ["/bin/sh", "-c", " ".join(argv)], timeout=timeout)
    return Probe(command, start_period + retries * (interval + timeout))


async def start(box: AsyncSandbox, plan: Plan, template: Template) -> Machine:
    """Starts the service's command, and waits until it is healthy."""
    service = plan.project.services[plan.main]
    with naming(plan.project.name):
        probe = health_probe(service, template)
    user = as_text(service["user"]) if "user" in service else None
    cwd = as_text(service.get("working_dir") or template.cwd or "/")
    machine = Machine(box, cwd, user, service.get("environment", {}))
    if "working_dir" in service:
        await box.files.mkdir(cwd, parents=True, user=ROOT)
    process = None
    if argv := main_command(service, template):
        stdin, terminal = is_true(service.get("stdin_open")), is_true(service.get("tty"))
        env = machine.env
        process = await box.start(argv, cwd=cwd, env=env, user=user, stdin=stdin, pty=terminal)
    if probe:
        await _wait_until_healthy(machine, probe, process, plan.main)
    return machine


async def _wait_until_healthy(
    machine: Machine, probe: Probe, process: AsyncProcess | None, name: str
) -> None:
    deadline = time.monotonic() + min(probe.patience, limits.START_SECONDS)
    while (answer := await machine.run(probe.command)).status:
        if process and (outcome := (await process.refresh()).outcome) and outcome.exit_code != 0:
            result = await process.wait(max_output_bytes=limits.ERROR_TAIL_BYTES)
            output = result.text + result.stderr.decode(errors="replace")
            raise failure(f"the command of the service {name} failed", output)
        if time.monotonic() > deadline:
            raise failure(f"the service {name} is unhealthy", answer.stdout + answer.stderr)
        await asyncio.sleep(limits.HEALTH_POLL_SECONDS)
