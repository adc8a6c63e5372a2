"""Loads a Compose project: its variables, `include`, `extends`, merged files and profiles."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandmesh._text import decode_saved
from sandmesh.errors import InvalidArgumentError
from sandmesh.providers import limits
from sandmesh.providers.compose.env_files import read_variables
from sandmesh.providers.compose.interpolation import interpolate
from sandmesh.providers.compose.long_forms import Table, absolute, expect, long_service
from sandmesh.providers.compose.syntax import Override, as_text, parse

SECTIONS = ("services", "networks", "volumes", "secrets", "configs")
_REPLACED = ("command", "entrypoint", "test")
# The extensions that hold network rules, by what those are for.
_RULES = {
    "samples": (("x-sandmesh", "allow"), ("x-inspect_k8s_sandbox", "allow_domains")),
    "builds": (("x-sandmesh", "build_allow"),),
}


@dataclass(frozen=True)
class Project:
    """A project in long forms, with absolute paths and no variable left."""

    name: str
    """What errors call it."""
    folder: Path
    document: Table
    variables: Mapping[str, str]

    @property
    def services(self) -> dict[str, Table]:
        services: dict[str, Table] = self.document["services"]
        return services


@contextlib.contextmanager
def naming(name: object) -> Iterator[None]:
    """Turns a mistake in a task's files into an `InvalidArgumentError` that begins with `name`."""
    try:
        yield
    except OSError as error:
        message = f"{name}: cannot read {error.filename}: {error.strerror}"
        raise InvalidArgumentError(message) from None
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    except RecursionError:
        raise InvalidArgumentError(f"{name}: it nests too deeply, or contains itself") from None


def load(layers: Sequence[Path | Table], folder: Path, variables: Mapping[str, str]) -> Project:
    """Merges files and documents, the later over the earlier. Relative paths start in `folder`.

    Only files have variables substituted, from `variables` or else from the folder's `.env`.
    """
    files = [str(each) for each in layers if isinstance(each, Path)]
    name = ", ".join(files) or str(folder)
    with naming(name):
        if files and (folder / ".env").is_file():
            variables = _with_files(variables, [folder / ".env"])
        document = _merged(layers, folder, variables, 0)
        active = set(variables.get("COMPOSE_PROFILES", "").split(","))
        services = {}
        for key, service in document["services"].items():
            profiles = expect(service.pop("profiles", None), list, f"services.{key}.profiles")
            if not profiles or "*" in active or active.intersection(map(as_text, profiles)):
                services[key] = _finished(service, key)
        if not services:
            raise ValueError("it has no services; they go under `services:`")
    return Project(name, folder, document | {"services": services}, variables)


def substitute(document: object, variables: Mapping[str, str]) -> Table:
    """Returns a copy of a document, with the variables in its values replaced."""
    return expect(_substituted(document, variables, itertools.count()), dict, "its top level")


def _with_files(variables: Mapping[str, str], paths: Sequence[Path]) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in paths:
        found |= read_variables(path, {**found, **variables})
    return {**found, **variables}


def _finished(service: Table, name: str) -> Table:
    if environment := service.pop("env_file", {}) | service.get("environment", {}):
        service["environment"] = environment
    if build := service.get("build"):
        build.setdefault("context", build.pop("x-folder", None))
    elif not expect(service.get("image"), str, f"services.{name}.image"):
        raise ValueError(f"services.{name} has neither an image nor a build")
    return service


def _merged(
    layers: Sequence[Path | Table], folder: Path, variables: Mapping[str, str], depth: int
) -> Table:
    result: Table = {section: {} for section in SECTIONS}
    for layer in layers:
        document = _read(layer, folder, variables, depth)
        document["services"] = {
            name: _extended(name, document, folder, variables, depth)
            for name in document["services"]
        }
        for entry in expect(document.pop("include", None), list, "include"):
            included = _included(entry, folder, variables, depth + 1)
            for section in SECTIONS:
                for name, value in included[section].items():
                    if document[section].setdefault(name, value) != value:
                        raise ValueError(f"{section}.{name} is also in an included file")
            for other in (result, document):
                _require_one_set_of_rules(other, included)
            # Extensions hold network rules, which must not get lost on the way.
            result = _merge(result, {k: v for k, v in included.items() if k.startswith("x-")})
        result = _merge(result, document)
    return result


def _require_one_set_of_rules(including: Table, included: Table) -> None:
    """Refuses to merge two files' rules, since each file means that nothing else is allowed."""
    for purpose, places in _RULES.items():
        first, second = (
            {
                f"{name}.{key}": table[key]
                for name, key in places
                if isinstance(table := each.get(name), dict) and key in table
            }
            for each in (including, included)
        )
        if first and second and first != second:
            raise ValueError(
                f"an included file has {min(second)}, and another file has other network rules"
                f" for {purpose}; keep them in one file"
            )


def _read(layer: Path | Table, folder: Path, variables: Mapping[str, str], depth: int) -> Table:
    if depth > limits.MAX_COMPOSE_DEPTH:
        raise ValueError("`include` or `extends` goes round in a cycle")
    if isinstance(layer, Path):
        raw = substitute(parse(decode_saved(layer.read_bytes())), variables)
    else:
        raw = layer
    document = dict(raw)
    for key in document:
        if key not in (*SECTIONS, "include", "name", "version") and not key.startswith("x-"):
            raise ValueError(f"the top-level key {key!r} is not supported")
    for section in SECTIONS:
        document[section] = {
            name: dict(expect(value, dict, f"{section}.{name}"))
            for name, value in expect(document.get(section), dict, section).items()
        }
    for each in (*document["secrets"].values(), *document["configs"].values()):
        if "file" in each:
            each["file"] = absolute(each["file"], folder)
    document["services"] = {
        name: long_service(service, folder, variables, f"services.{name}")
        for name, service in document["services"].items()
    }
    return document


def _substituted(value: Any, variables: Mapping[str, str], count: Iterator[int]) -> Any:
    if next(count) > limits.MAX_COMPOSE_VALUES:
        raise ValueError(f"it has over {limits.MAX_COMPOSE_VALUES:,} values")
    if isinstance(value, dict):
        return {as_text(key): _substituted(each, variables, count) for key, each in value.items()}
    if isinstance(value, list):
        return [_substituted(each, variables, count) for each in value]
    if isinstance(value, Override):
        return Override(_substituted(value.value, variables, count))
    return interpolate(value, variables) if isinstance(value, str) else value


def _included(entry: object, folder: Path, variables: Mapping[str, str], depth: int) -> Table:
    options = entry if isinstance(entry, dict) else {"path": entry}

    def paths(key: str) -> list[Path]:
        value = options.get(key) or []
        return [
            Path(absolute(each, folder)) for each in (value if isinstance(value, list) else [value])
        ]

    if not (files := paths("path")):
        raise ValueError("an entry of `include` has no path")
    own = next(iter(paths("project_directory")), files[0].parent)
    env_files = paths("env_file") or [path for path in [own / ".env"] if path.is_file()]
    try:
        return _merged(files, own, _with_files(variables, env_files), depth)
    except ValueError as error:
        raise ValueError(f"{files[0]}: {error}" if depth == 1 else error) from None


def _extended(
    name: str, document: Table, folder: Path, variables: Mapping[str, str], depth: int
) -> Table:
    if depth > limits.MAX_COMPOSE_DEPTH:
        raise ValueError("`extends` goes round in a cycle")
    if name not in document["services"]:
        raise ValueError(f"`extends` names the missing service {name!r}")
    service: Table = dict(document["services"][name])
    if (base := service.pop("extends", None)) is None:
        return service
    base = base if isinstance(base, dict) else {"service": base}
    if "file" in base:
        path = Path(absolute(base["file"], folder))
        document, folder = _read(path, path.parent, variables, depth), path.parent
    inherited = _extended(as_text(base.get("service")), document, folder, variables, depth + 1)
    return _merge(inherited, service)


def _merge(earlier: Table, later: Table) -> Table:
    """Mappings merge and lists are joined, except that commands and mounts are replaced."""
    result = dict(earlier)
    for key, value in later.items():
        old = result.get(key)
        if isinstance(value, Override):
            result.pop(key, None)
            old, value = None, value.value
            if value is None:
                continue
        if isinstance(value, dict):
            value = _merge(old if isinstance(old, dict) else {}, value)
        elif isinstance(value, list) and isinstance(old, list) and key not in _REPLACED:
            value = [*{_identity(each): each for each in old + value}.values()]
        result[key] = value
    return result


def _identity(item: object) -> str:
    """What makes two entries of a list the same. For a mount, that is its target."""
    return repr(item.get("target") if isinstance(item, dict) and "type" in item else item)
