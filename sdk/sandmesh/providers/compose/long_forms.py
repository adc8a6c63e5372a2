"""Rewrites a service's short forms as long ones, with absolute paths, so that files can merge."""

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sandmesh.providers.compose.env_files import read_variables
from sandmesh.providers.compose.syntax import Override, as_text, is_true

T = TypeVar("T")
Table = dict[str, Any]


def expect(value: object, kind: type[T], where: str) -> T:
    """Returns `value`, or an empty one for `None`. Raises `ValueError` if it is of another kind."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        word = {"dict": "a mapping", "list": "a list", "str": "text"}[kind.__name__]
        raise ValueError(f"{where} must be {word}")
    return value


def absolute(path: object, folder: Path) -> str:
    """Resolves a path of the harness's machine, as written in a file in `folder`."""
    return os.path.normpath(folder / os.path.expanduser(as_text(path)))


def long_service(service: Table, folder: Path, variables: Mapping[str, str], where: str) -> Table:
    """Returns the service, of a file in `folder`, with each key in its one long form."""
    forms: dict[str, Callable[[Any], Any]] = {
        "build": lambda value: _build(value, folder, variables),
        "command": _argv,
        "depends_on": lambda value: _by_name(value, {"condition": "service_started"}),
        "entrypoint": _argv,
        "env_file": lambda value: _env_files(value, folder, variables),
        "environment": lambda value: _assignments(value, variables),
        "labels": lambda value: _assignments(value, {}),
        "networks": lambda value: _by_name(value, {}),
        "volumes": lambda value: [_volume(each, folder) for each in expect(value, list, "it")],
    }
    result = {}
    for key, value in service.items():
        form = forms.get(key, lambda same: same)
        try:
            if isinstance(value, Override):
                result[key] = value if value.value is None else Override(form(value.value))
            elif value is not None:
                result[key] = form(value)
        except ValueError as error:
            raise ValueError(f"{where}.{key}: {error}") from None
    return result


def _argv(value: object) -> list[str]:
    if isinstance(value, str):
        return shlex.split(value)
    return [as_text(each) for each in expect(value, list, "it")]


def _by_name(value: object, default: Table) -> Table:
    named = dict.fromkeys(map(as_text, value)) if isinstance(value, list) else value
    return {name: each or dict(default) for name, each in expect(named, dict, "it").items()}


def _assignments(value: object, variables: Mapping[str, str]) -> Table:
    """Reads `NAME=value` lines or a mapping. A name alone takes its variable, if that is set."""
    if isinstance(value, list):
        parts = (as_text(each).partition("=") for each in value)
        value = {name: text if equals else None for name, equals, text in parts}
    return {
        name: variables[name]
        if each is None
        else each
        if isinstance(each, Override)
        else as_text(each)
        for name, each in expect(value, dict, "it").items()
        if each is not None or name in variables
    }


def _env_files(value: object, folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in value if isinstance(value, list) else [value]:
        entry = each if isinstance(each, dict) else {"path": each}
        if "format" in entry:
            raise ValueError("`format` is not supported; quote the values instead")
        path = Path(absolute(entry.get("path"), folder))
        if is_true(entry.get("required", True)) or path.exists():
            found |= read_variables(path, {**found, **variables})
    return found


def _build(value: object, folder: Path, variables: Mapping[str, str]) -> Table:
    build = {"context": value} if isinstance(value, str) else dict(expect(value, dict, "it"))
    if "context" in build:
        if "://" in (context := as_text(build["context"])) or context.startswith("git@"):
            raise ValueError("a remote context is not supported; use ADD in a Dockerfile")
        build["context"] = absolute(context, folder)
    else:
        # It counts only if no file that is merged with this one has a context.
        build["x-folder"] = str(folder)
    if "args" in build:
        build["args"] = _assignments(build["args"], variables)
    return build


def _volume(value: object, folder: Path) -> Table:
    volume = dict(value) if isinstance(value, dict) else _short_volume(as_text(value))
    if not volume.get("target"):
        raise ValueError(f"{value!r} has no target")
    if volume.get("type") == "bind":
        source = as_text(volume.get("source", ""))
        volume["x-relative"] = not source.startswith(("/", "~"))
        volume["source"] = absolute(source, folder)
    return volume


def _short_volume(text: str) -> Table:
    parts = text.split(":")
    if len(parts) > 3 or not all(parts):
        raise ValueError(f"{text!r} is not SOURCE:TARGET[:MODE]")
    if len(parts) == 1:
        return {"type": "volume", "target": text}
    kind = "bind" if text.startswith((".", "/", "~")) else "volume"
    volume: Table = {"type": kind, "source": parts[0], "target": parts[1]}
    for mode in parts[2].split(",") if parts[2:] else ():
        if mode == "ro":
            volume["read_only"] = True
        elif mode == "nocopy":
            volume["volume"] = {"nocopy": True}
        elif mode.removeprefix("r") in ("shared", "slave", "private"):
            volume["bind"] = {"propagation": mode}
        # The rest are for SELinux and macOS.
        elif mode not in ("rw", "z", "Z", "cached", "delegated", "consistent"):
            raise ValueError(f"{text!r} has the unknown mode {mode!r}")
    return volume
