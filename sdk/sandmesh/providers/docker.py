"""Runs a project under Docker Compose, in a sandbox of the `docker` template.

Images are pulled and built in a sandbox of their own, under the build's policy, and kept as its
snapshot. The services start in a copy that has only ever had the task's policy.
"""

import asyncio
import contextlib
import copy
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandmesh._async import runtime
from sandmesh._async.client import AsyncClient
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import ConflictError, InvalidArgumentError, NotFoundError
from sandmesh.providers import limits
from sandmesh.providers.compose.long_forms import Table
from sandmesh.providers.compose.project import SECTIONS
from sandmesh.providers.compose.support import is_the_guests
from sandmesh.providers.containers import Container, as_values, install_docker_exec, run_as_root
from sandmesh.providers.contexts import open_context
from sandmesh.providers.leases import Lease
from sandmesh.providers.plans import Plan, images_to_pull
from sandmesh.providers.services import ROOT, Command, Service, failure, require, run_in

FOLDER = "/srv/compose"
_BUILDS = "/srv/builds"
_PROJECT = "task"
_PROBLEMS = {
    "starting": "did not become healthy",
    "unhealthy": "is unhealthy",
    "failed": "failed",
    "ended": "has ended; give it a command that waits, such as `sleep infinity`",
}
_STATES = (
    "docker inspect $(docker ps --all --quiet --filter label=com.docker.compose.project=$1)"
    ' --format \'{"service": {{json (index .Config.Labels "com.docker.compose.service")}},'
    ' "id": {{json .Id}}, "cwd": {{json .Config.WorkingDir}}, "state": {{json .State}}}\''
)


@dataclass(frozen=True)
class Layout:
    """A project as the guest gets it."""

    document: Table
    copies: dict[str, str]
    """The guest's path for each path of this machine."""
    texts: dict[str, str]
    """The content of other files, by the guest's path."""


async def prepare_images(client: AsyncClient, plan: Plan, alias: str, lease: Lease) -> str:
    """Returns the id of a snapshot with the project's images, which later runs find by `alias`."""
    services = plan.project.services
    if not plan.rebuild:
        with contextlib.suppress(NotFoundError):
            return (await client.snapshots.get(alias)).id
    box = await lease.create(plan.build_policy, plan.size, template="docker")
    for image in images_to_pull(plan.project):
        pull = Command(["docker", "pull", "--quiet", "--", image], user=ROOT)
        await _fetching_step(box, f"pulling {image}", pull)
    # A service's image may be built on that of one that it depends on.
    for name in sorted(plan.builds, key=lambda each: _depth(each, services)):
        await _build(box, plan, name, _image(name, services[name]))
    if plan.rebuild:
        with contextlib.suppress(NotFoundError):
            await client.snapshots.delete(alias)
    try:
        return (await box.snapshot(alias, ttl=limits.IMAGES_SNAPSHOT_SECONDS)).id
    except ConflictError:
        # Another run has made the same meanwhile.
        return (await client.snapshots.get(alias)).id


def _image(name: str, service: Table) -> str:
    return str(service.get("image") or f"{_PROJECT}-{name}".lower())


def _depth(name: str, services: dict[str, Table]) -> int:
    """How long the longest chain of a service's dependencies is."""
    depth, level = 0, {name}
    while level and depth <= len(services):
        level = {other for each in level for other in services.get(each, {}).get("depends_on", ())}
        depth += 1
    return depth


async def _build(box: AsyncSandbox, plan: Plan, name: str, image: str) -> None:
    build, dockerfile = plan.builds[name], f"{_BUILDS}/Dockerfile"
    with await runtime.run_blocking(open_context, build) as packed:
        await box.files.upload_archive(packed, f"{_BUILDS}/context", parents=True, user=ROOT)
    await box.files.write(dockerfile, build.dockerfile, user=ROOT)
    if build.ignore_rules is not None:
        await box.files.write(f"{dockerfile}.dockerignore", build.ignore_rules, user=ROOT)
    argv = ["--progress=plain", f"--tag={image}", f"--file={dockerfile}", f"{_BUILDS}/context"]
    argv += [f"--target={build.target}"] if build.target else []
    env = as_values("ARGUMENT_", build.args)
    script = " ".join(["exec docker build", *(f'--build-arg "${each}"' for each in env), '"$@"'])
    command = Command(["/bin/sh", "-c", script, "sh", *argv], cwd="/", env=env, user=ROOT)
    await _fetching_step(box, f"building the service {name}", command)
    await box.files.remove(_BUILDS, recursive=True, user=ROOT)


async def _fetching_step(box: AsyncSandbox, step: str, command: Command) -> None:
    finished = await run_in(box, replace(command, timeout=limits.BUILD_SECONDS))
    if finished.status:
        denials = await box.egress_log(denied_only=True)
        if lacking := sorted({each.suggested_rule for each in denials} - {""}):
            step += f", for which build_allow may lack {lacking!a},"
    require(finished, step)


def lay_out(plan: Plan) -> Layout:
    """Rewrites the project for the guest, where its images are built and its files are copies."""
    document = copy.deepcopy({kind: plan.project.document[kind] for kind in SECTIONS})
    layout = Layout(document, {}, {})
    binds = []
    for name, service in document["services"].items():
        service |= {"image": _image(name, service), "pull_policy": "never"}
        service.pop("build", None)
        for volume in service.get("volumes", ()):
            if volume.get("type") == "bind":
                del volume["x-relative"]
                volume.setdefault("bind", {}).setdefault("create_host_path", True)
                if not is_the_guests(volume["source"], plan.guest_folders):
                    binds.append((volume, "source"))
    for index, each in enumerate((*document["secrets"].values(), *document["configs"].values())):
        if "file" in each:
            binds.append((each, "file"))
        elif variable := each.pop("environment", None):
            if variable not in plan.project.variables:
                raise InvalidArgumentError(f"{plan.project.name}: {variable} is not set")
            each["file"] = f"{FOLDER}/values/{index}"
            layout.texts[each["file"]] = plan.project.variables[variable]
    # Outer ones first, so that a mount of a file in a mounted folder is that same file.
    for table, key in sorted(binds, key=lambda bind: len(bind[0][bind[1]])):
        source = Path(table[key])
        outer = next((each for each in layout.copies if source.is_relative_to(each)), str(source))
        place = layout.copies.setdefault(outer, f"{FOLDER}/files/{len(layout.copies)}")
        table[key] = "/".join([place, *source.relative_to(outer).parts])
    return layout


def _escaped(value: Any) -> Any:
    """Doubles each `$`, since Compose would substitute variables a second time."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


async def start(box: AsyncSandbox, plan: Plan) -> dict[str, Service]:
    """Starts the services, waits until they are healthy, and returns those that still run."""
    layout, file = lay_out(plan), f"{FOLDER}/compose.yaml"
    text = json.dumps(_escaped(layout.document), ensure_ascii=False)
    for path, content in (layout.texts | {file: text}).items():
        await box.files.write(path, content, parents=True, user=ROOT)
    await install_docker_exec(box)
    for local, path in layout.copies.items():
        # Docker makes a folder for a source that is missing.
        if Path(local).exists():
            await box.files.upload(local, path, parents=True, user=ROOT)
    if plan.guest_folders:
        folders = ("mkdir", "--parents", "--mode=777", "--", *plan.guest_folders)
        require(await run_as_root(box, *folders), "making the folders for logs")
    compose = ("docker", "compose", f"--project-name={_PROJECT}", f"--file={file}")
    # Not `--wait`, which takes a service that does its job and ends for a failure.
    up = await run_as_root(box, *compose, "up", "--detach", timeout=limits.START_SECONDS)
    require(up, f"starting {plan.project.name}")
    deadline = time.monotonic() + limits.START_SECONDS
    while True:
        listed = await run_as_root(box, "/bin/sh", "-c", _STATES, "sh", _PROJECT)
        found = [json.loads(line) for line in require(listed, "listing containers").splitlines()]
        states = {each["service"]: progress(each["state"]) for each in found}
        late = time.monotonic() > deadline
        for name, state in states.items():
            fine = ("ready", *(() if name == plan.main else ("ended",)))
            if state not in fine and (late or state != "starting"):
                logs = await run_as_root(box, *compose, "logs", "--tail=40", name)
                raise failure(f"the service {name} {_PROBLEMS[state]}", logs.stdout + logs.stderr)
        if "starting" not in states.values():
            running = (each for each in found if states[each["service"]] == "ready")
            return {e["service"]: Container(box, e["cwd"] or "/", e["id"][:12]) for e in running}
        await asyncio.sleep(limits.HEALTH_POLL_SECONDS)


def progress(state: Table) -> str:
    """Reads a container's state as `ready`, or as a key of `_PROBLEMS`."""
    if state["Status"] == "exited":
        return "failed" if state["ExitCode"] else "ended"
    if state["Status"] != "running":
        return "failed" if state["Status"] == "dead" else "starting"
    health: str = (state.get("Health") or {}).get("Status", "healthy")
    return "ready" if health == "healthy" else health
