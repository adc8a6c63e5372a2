"""Decides how a Compose project runs: as the VM itself, or under Docker in it, and at what size."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from sandmesh._build_inputs import DOCKERFILE, read_dockerfile, read_own_rules
from sandmesh.providers import limits
from sandmesh.providers.compose import support
from sandmesh.providers.compose.long_forms import Table
from sandmesh.providers.compose.project import Project, naming
from sandmesh.providers.compose.syntax import as_text, is_true, mebibytes
from sandmesh.providers.options import Options
from sandmesh.records import NetworkPolicy

NO_NETWORK = NetworkPolicy()
PUBLIC = NetworkPolicy(allow_public=True)


@dataclass(frozen=True)
class Size:
    """A VM's size. What is `None` is the template's."""

    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None


@dataclass(frozen=True)
class Build:
    """What an image is built from."""

    context: Path
    dockerfile: str
    """Its text."""
    path: Path | None
    """The Dockerfile's, unless it is written in the Compose file."""
    ignore_rules: str | None
    """Those beside the Dockerfile, which replace the context's."""
    args: Mapping[str, str]
    target: str | None


@dataclass(frozen=True)
class Plan:
    """All that is needed to start a task's sandbox."""

    project: Project
    main: str
    """The service that the agent works in."""
    docker: bool
    builds: Mapping[str, Build]
    """By service. The others name an image."""
    size: Size
    build_size: Size
    policy: NetworkPolicy
    options: Options
    guest_folders: Collection[str]
    rebuild: bool
    """Whether images that an earlier run left must be built or pulled again."""

    @property
    def build_policy(self) -> NetworkPolicy:
        rules = self.options.build_allow
        return PUBLIC if rules is None else NetworkPolicy(allow=rules)

    @property
    def images_key(self) -> str:
        """The same for plans that need the same images, as long as no file changes."""
        named = {
            name: (service.get("image"), is_template(service))
            for name, service in self.project.services.items()
        }
        return digest(named, self.builds, self.docker and self.size, self.rebuild)

    @property
    def key(self) -> str:
        """The same for plans whose sandboxes start alike."""
        document, variables = self.project.document, self.project.variables
        mounted = (*document["secrets"].values(), *document["configs"].values())
        values = [variables.get(as_text(each.get("environment"))) for each in mounted]
        start = (document, values, self.main, self.size, self.policy, self.options)
        return digest(self.images_key, start)


def digest(*values: object) -> str:
    """A short name for values whose `repr` is the same in every run."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def make_plan(
    project: Project,
    main: str,
    policy: NetworkPolicy,
    options: Options,
    *,
    disk_mib: int | None = None,
    guest_folders: Collection[str] = (),
    rebuild: bool = False,
) -> Plan:
    """Plans a project, or raises `InvalidArgumentError` with what cannot be honoured.

    `policy` applies only if some service has a way out. `disk_mib` is what the task asks for.
    """
    with naming(project.name):
        support.check(project, guest_folders)
        docker = support.needs_docker(project, guest_folders)
        services = project.services
        builds = {name: _build(each["build"]) for name, each in services.items() if "build" in each}
        for name, service in services.items():
            if docker and is_template(service) and not _is_built(service["image"], project):
                raise ValueError(
                    f"services.{name}.x-local: Docker in a sandbox has none of this machine's"
                    " images; give the service a build, or push the image to a registry"
                )
        asked = _size(project, main, docker, disk_mib)
        # Docker applies no limit of a service to its build.
        roomy = max(asked.memory_mib or 0, limits.DEFAULT_MEMORY_MIB)
        return Plan(
            project,
            main,
            docker,
            builds,
            size=_overridden(asked, options),
            build_size=_overridden(Size(asked.vcpus, roomy, asked.disk_mib), options),
            policy=policy if support.reaches_out(project) else NO_NETWORK,
            options=options,
            guest_folders=guest_folders,
            rebuild=rebuild or any(map(_wants_newest, services.values())),
        )


def is_template(service: Table) -> bool:
    """Whether the service's image is in no registry, so that its name is a template's."""
    return "build" not in service and is_true(service.get("x-local"))


def images_to_pull(project: Project) -> list[str]:
    """The images that services name, and that none of them builds."""
    named = {service["image"] for service in project.services.values() if "image" in service}
    return sorted(image for image in named if not _is_built(image, project))


def _is_built(image: str, project: Project) -> bool:
    built = (each.get("image") for each in project.services.values() if "build" in each)
    return image.removesuffix(":latest") in (str(name).removesuffix(":latest") for name in built)


def _wants_newest(service: Table) -> bool:
    build = service.get("build", {})
    flags = (build.get("no_cache"), build.get("pull"), service.get("pull_policy") == "always")
    return any(map(is_true, flags))


def _build(build: Table) -> Build:
    context = Path(build["context"])
    if not context.is_dir():
        raise ValueError(f"the build context {context} is not a folder")
    if "dockerfile_inline" in build:
        path, text, rules = None, as_text(build["dockerfile_inline"]), None
    else:
        path = context / as_text(build.get("dockerfile") or DOCKERFILE)
        text, rules = read_dockerfile(path), read_own_rules(path)
    target = as_text(build["target"]) if build.get("target") else None
    return Build(context, text, path, rules, build.get("args", {}), target)


def _size(project: Project, main: str, docker: bool, disk_mib: int | None) -> Size:
    """The services' sizes together. One that states none gets a default."""
    cpus = memory = 0.0
    for name, service in project.services.items():
        limit = support.section(service, "deploy", "resources", "limits")
        reserved = support.section(service, "deploy", "resources", "reservations")
        stated = service.get("cpus") or limit.get("cpus") or reserved.get("cpus") or 0
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", as_text(stated)):
            raise ValueError(f"services.{name}.cpus: {stated!r} is not a number")
        cpus += float(stated)
        default = limits.DEFAULT_MEMORY_MIB if name == main else limits.SIDECAR_MEMORY_MIB
        least = mebibytes(service.get("mem_reservation") or reserved.get("memory") or 0)
        most = mebibytes(service.get("mem_limit") or limit.get("memory") or 0)
        if not docker and is_template(service):
            return Size(math.ceil(cpus) or None, math.ceil(most or least) or None, disk_mib)
        memory += most or max(least, default)
    return Size(
        max(math.ceil(cpus), 1),
        max(math.ceil(memory) + docker * limits.DOCKER_MEMORY_MIB, limits.MIN_MEMORY_MIB),
        (disk_mib or limits.DEFAULT_DISK_MIB) + docker * limits.DOCKER_DISK_MIB,
    )


def _overridden(size: Size, options: Options) -> Size:
    return Size(
        options.vcpus or size.vcpus,
        options.memory_mib or size.memory_mib,
        options.disk_mib or size.disk_mib,
    )
