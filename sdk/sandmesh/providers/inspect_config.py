"""Plans a sandbox from an Inspect task's configuration, by the rules of its Docker provider."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, ValidationError, model_validator

from sandmesh._build_inputs import DOCKERFILE
from sandmesh._text import decode_saved
from sandmesh.providers.compose.long_forms import Table, expect
from sandmesh.providers.compose.project import Project, load, naming, substitute
from sandmesh.providers.compose.support import reaches_out, section
from sandmesh.providers.compose.syntax import as_text, is_true
from sandmesh.providers.options import Options
from sandmesh.providers.plans import NO_NETWORK, PUBLIC, Plan, make_plan
from sandmesh.records import NetworkPolicy

CONFIG_FILES = (
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
    DOCKERFILE,
)
_METADATA = "SAMPLE_METADATA_"
_SOURCES = {"file", "image", "template"}
_RULES = ("allow", "build_allow")


class SandmeshConfig(Options):
    """A sandbox's source, network and options. With no source, it is the template `base`."""

    # Inspect keeps configurations in sets.
    model_config = ConfigDict(frozen=True)

    file: str | None = None
    """A Dockerfile or a Compose file. A relative path starts where Inspect was run."""
    image: str | None = None
    template: str | None = None
    allow: tuple[str, ...] | None = None
    """Network rules, which are then all that the sandbox may reach."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(getattr(self, name) is not None for name in _SOURCES) > 1:
            raise ValueError("give only one of file, image and template")
        return self

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Reads a path or an image. For `None`, it looks for a file in the working directory."""
        if text is None:
            return cls(file=next(filter(os.path.isfile, CONFIG_FILES), None))
        is_path = _is_dockerfile(Path(text)) or text.endswith((".yaml", ".yml"))
        return cls(file=text) if is_path or os.path.isfile(text) else cls(image=text)


def uses_metadata(config: SandmeshConfig | Table) -> bool:
    """Whether it is a Compose file that each sample's metadata fills in."""
    if isinstance(config, dict) or not config.file or _is_dockerfile(Path(config.file)):
        return False
    with naming(config.file):
        return _METADATA in decode_saved(Path(config.file).read_bytes())


def plan_for(config: SandmeshConfig | Table, metadata: Mapping[str, object]) -> Plan:
    """Plans a sample's sandbox, from a configuration or a Compose document."""
    variables, by_sample = dict(os.environ), uses_metadata(config)
    for key, value in metadata.items() if by_sample else ():
        variables[_METADATA + key.replace(" ", "_").upper()] = str(value)
    if isinstance(config, dict):
        with naming("the ComposeConfig"):
            config = substitute(config, variables)
    layer, folder = _source(config)
    project = load([layer], folder, variables)
    with naming(project.name):
        settings = dict(section(project.document, "x-sandmesh"))
        # A list whose last rule was removed allows nothing, where no list would allow any host.
        settings |= {key: () for key in _RULES if settings.get(key, ()) is None}
        if not isinstance(config, dict):
            settings |= config.model_dump(exclude_none=True, exclude=_SOURCES)
        if by_sample:
            # Each sample's services differ, so a parent would have only one fork.
            settings["fork"] = False
        options = _checked(settings)
        main, policy = _default_service(project), _policy(project, options.allow)
    return make_plan(project, main, policy, options)


def _is_dockerfile(path: Path) -> bool:
    return DOCKERFILE in (path.stem, path.suffix.removeprefix("."))


def _source(config: SandmeshConfig | Table) -> tuple[Path | Table, Path]:
    """Returns the Compose file or document, and its folder."""
    if isinstance(config, dict):
        return config, Path.cwd()
    service: Table = {"command": "tail -f /dev/null"}
    if not config.allow:
        service["network_mode"] = "none"
    if config.file is None:
        name = config.image or config.template or "base"
        service |= {"image": name, "x-local": not config.image}
        return {"services": {"default": service}}, Path.cwd()
    path = Path(config.file).resolve()
    if not _is_dockerfile(path):
        return path, path.parent
    return {"services": {"default": service | {"build": {"dockerfile": path.name}}}}, path.parent


def _checked(settings: Table) -> SandmeshConfig:
    try:
        if misplaced := _SOURCES & settings.keys():
            raise ValueError(f"x-sandmesh.{min(misplaced)}: the services say what to run")
        return SandmeshConfig.model_validate(settings)
    except ValidationError as error:
        problems = (f"x-sandmesh.{each['loc'][0]}: {each['msg']}" for each in error.errors())
        raise ValueError("; ".join(problems)) from None


def _default_service(project: Project) -> str:
    marked = [name for name, each in project.services.items() if is_true(each.get("x-default"))]
    if not marked and "default" not in project.services:
        raise ValueError("name a service `default`, or give one `x-default: true`")
    return marked[-1] if marked else "default"


def _policy(project: Project, allow: tuple[str, ...] | None) -> NetworkPolicy:
    if not reaches_out(project):
        if allow:
            raise ValueError("`allow` has rules, but no service has a network that leads out")
        return NO_NETWORK
    # Tasks state their allowlists for Inspect's Kubernetes provider, since Docker has none.
    kubernetes = section(project.document, "x-inspect_k8s_sandbox")
    if allow is None and "allow_domains" in kubernetes:
        allow = (*map(as_text, expect(kubernetes["allow_domains"], list, "allow_domains")),)
        if "*" in allow:
            return PUBLIC
    return PUBLIC if allow is None else NetworkPolicy(allow=allow)
