"""Judges a Compose project: what cannot be honoured, what needs Docker, and what it reaches."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sandmesh.providers.compose.interpolation import warn_once
from sandmesh.providers.compose.long_forms import Table, expect
from sandmesh.providers.compose.project import SECTIONS, Project
from sandmesh.providers.compose.syntax import as_text, is_true

_DOCKER_SOCKETS = ("/var/run/docker.sock", "/run/docker.sock")
_SYSTEM_FOLDERS = ("/dev", "/proc", "/run", "/sys", "/var/run")
_ABSENT_DEVICES = ("/dev/kvm", "/dev/nvidia", "/dev/dri", "/dev/kfd", "nvidia.com/")
_PLATFORM = re.compile(r"linux|(linux/)?(amd64|x86[_-]64)(/v\d)?")
_BUILD_KEYS = {"args", "context", "dockerfile", "dockerfile_inline", "target", "no_cache", "pull"}
# These change how fast an image is built, or are checked elsewhere.
_BUILD_KEYS |= {"cache_from", "cache_to", "platforms"}

# What a VM does by itself, or has no need of: root there has every capability.
_NATIVE_KEYS = {
    *("image", "build", "platform", "pull_policy", "runtime", "container_name", "labels"),
    *("command", "entrypoint", "environment", "user", "working_dir", "tty", "stdin_open", "init"),
    *("healthcheck", "stop_grace_period", "stop_signal", "privileged", "cap_add"),
    *("cpus", "mem_limit", "mem_reservation", "deploy", "network_mode", "expose", "ports"),
}


def section(table: Table, *keys: str) -> Table:
    """The mapping at a path of keys, or an empty one."""
    for depth, key in enumerate(keys, start=1):
        table = expect(table.get(key), dict, ".".join(keys[:depth]))
    return table


def check(project: Project, guest_folders: Collection[str]) -> None:
    """Raises `ValueError` with everything that a sandbox cannot honour.

    `guest_folders` are the absolute paths that mounts may take from the sandbox itself.
    """
    problems = [
        f"{kind}.{name}: it is external, and a new sandbox has nothing outside the project"
        for kind in SECTIONS[1:]
        for name, each in project.document[kind].items()
        if isinstance(each.get("external"), dict) or is_true(each.get("external"))
    ]
    for name, service in project.services.items():
        found = (*_problems(service), *_mount_problems(service, project.folder, guest_folders))
        problems += (f"services.{name}.{problem}" for problem in found)
        if service.get("ports"):
            warn_once(
                f"{project.name}: services.{name}.ports are in the sandbox, and not on this"
                " machine; reach them with `sandmesh port-forward`"
            )
    if problems:
        raise ValueError("; ".join(problems))


def _problems(service: Table) -> Iterator[str]:
    if "gpus" in service or section(service, "deploy", "resources", "reservations").get("devices"):
        yield f"{'gpus' if 'gpus' in service else 'deploy'}: a sandbox has no GPU"
    for device in expect(service.get("devices"), list, "devices"):
        if any(absent in str(device) for absent in _ABSENT_DEVICES):
            yield f"devices: a sandbox has no {device}"
    if service.get("runtime", "runc") != "runc":
        yield f"runtime: a sandbox has only runc, and not {service['runtime']}"
    build = service.get("build", {})
    platforms = expect(build.get("platforms"), list, "platforms") or ["linux/amd64"]
    for choices in ([service.get("platform") or "linux/amd64"], platforms):
        if not any(_PLATFORM.fullmatch(as_text(each)) for each in choices):
            yield f"platform: a sandbox is linux/amd64, and not {choices[0]}"
    for key in build:
        if key not in _BUILD_KEYS and not key.startswith("x-"):
            yield f"build.{key}: it is not supported; build the image beforehand, and name it"
    if as_text(section(service, "deploy").get("replicas", service.get("scale", 1))) != "1":
        yield "replicas: a harness addresses one container for each service"
    if "external_links" in service:
        yield "external_links: a new sandbox has no container outside the project"
    for key in ("network_mode", "pid", "ipc"):
        if as_text(service.get(key)).startswith("container:"):
            yield f"{key}: write service:NAME, since a sandbox has no other containers"


def is_the_guests(source: str, guest_folders: Collection[str]) -> bool:
    """Whether a mount's source means the sandbox's own path, and not this machine's."""
    return any(map(Path(source).is_relative_to, (*guest_folders, *_DOCKER_SOCKETS)))


def _mount_problems(service: Table, folder: Path, guest_folders: Collection[str]) -> Iterator[str]:
    for volume in service.get("volumes", ()):
        if volume.get("type") != "bind" or is_the_guests(volume["source"], guest_folders):
            continue
        source = Path(volume["source"])
        if source == source.parent or any(map(source.is_relative_to, _SYSTEM_FOLDERS)):
            yield f"volumes: {source} is this machine's own, and cannot be copied to a sandbox"
        elif not (
            volume["x-relative"]
            or source.is_relative_to(folder)
            or is_true(volume.get("read_only"))
        ):
            yield f"volumes: a sandbox cannot write to this machine's {source}; add :ro for a copy"


def needs_docker(project: Project, guest_folders: Collection[str]) -> bool:
    """Whether the project is more than one service that a VM can be by itself."""
    if len(project.services) > 1:
        return True
    (service,) = project.services.values()
    other = {key for key in service if key not in _NATIVE_KEYS and not key.startswith("x-")}
    mounts = service.get("volumes", ())
    if all(each["target"] == each.get("source") in guest_folders for each in mounts):
        other.discard("volumes")
    if not any(service.get("networks", {}).values()):
        other.discard("networks")
    if service.get("restart") == "no":
        other.discard("restart")
    deploy = section(service, "deploy")
    other |= deploy.keys() - {"resources", "replicas"}
    other |= section(deploy, "resources", "limits").keys() - {"cpus", "memory"}
    return bool(other) or service.get("network_mode", "none") not in ("none", "bridge", "host")


def reaches_out(project: Project) -> bool:
    """Whether Docker would let any of the services reach the internet."""
    networks = project.document["networks"]
    for name, service in project.services.items():
        if mode := as_text(service.get("network_mode")):
            if mode != "none" and not mode.startswith("service:"):
                return True
            continue
        for network in service.get("networks") or ["default"]:
            if network != "default" and network not in networks:
                raise ValueError(f"services.{name}.networks: {network!r} is not defined")
            if not is_true(networks.get(network, {}).get("internal")):
                return True
    return False
