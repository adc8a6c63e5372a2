"""Applies the instructions that run nothing, such as `ENV`, to a template's defaults."""

import posixpath
import re
from collections.abc import Mapping

from sandmesh.dockerignore import clean
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.templates import limits

_DEFAULT_SHELL = ("/bin/sh", "-c")
_PORTS = re.compile(r"([0-9]{1,5})(-[0-9]{1,5})?(/(?:tcp|udp|sctp))?")


def command_of(instruction: Instruction, template: Template) -> tuple[str, ...]:
    shell = () if instruction.is_json else template.shell or _DEFAULT_SHELL
    return (*shell, *instruction.arguments)


def absolute(path: str, template: Template) -> str:
    return f"/{clean(posixpath.join(template.cwd, path))}"


def apply(
    instruction: Instruction, template: Template, variables: Mapping[str, str], *, own_cmd: bool
) -> Template:
    """Returns the template as the instruction changes it.

    `own_cmd` says that the stage has had a `CMD`; an inherited one goes with its entry point.
    """
    expanded = (instruction.expand(word, variables) for word in instruction.arguments)
    changes: dict[str, object]
    match instruction.keyword:
        case "ENV":
            changes = {"env": template.env | instruction.assignments(variables)}
        case "LABEL":
            changes = {"labels": template.labels | instruction.assignments(variables)}
        case "MAINTAINER":
            changes = {"labels": template.labels | {"maintainer": instruction.text}}
        case "USER":
            changes = {"user": next(expanded) or "root"}
        case "WORKDIR":
            changes = {"cwd": absolute(next(expanded), template)}
        case "SHELL":
            changes = {"shell": instruction.arguments}
        case "CMD":
            changes = {"cmd": command_of(instruction, template)}
        case "ENTRYPOINT":
            cmd = template.cmd if own_cmd else ()
            changes = {"entrypoint": command_of(instruction, template), "cmd": cmd}
        case "EXPOSE":
            ports = {_port(word) for words in expanded for word in words.split()}
            changes = {"ports": sorted({*template.ports, *ports})}
        case keyword:
            raise ValueError(f"{keyword} is not supported here")
    return checked(template.changed(**changes))


def checked(template: Template) -> Template:
    """Returns the template, or raises `ValueError` if its defaults are too large or hold a NUL."""
    if len(template.encode()) > limits.MAX_DEFAULTS_BYTES:
        raise ValueError(
            f"the environment, labels and commands are over {limits.MAX_DEFAULTS_BYTES >> 10} KiB"
        )
    texts = (template.user, template.cwd, *template.env, *template.env.values())
    if any("\0" in text for text in (*texts, *template.entrypoint, *template.cmd)):
        raise ValueError("a default has a NUL character")
    return template


def _port(word: str) -> str:
    match = _PORTS.fullmatch(word.lower())
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"{word[:80]!r} is not a port, such as 8080 or 53/udp")
    return match[0] if match[3] else f"{match[0]}/tcp"
