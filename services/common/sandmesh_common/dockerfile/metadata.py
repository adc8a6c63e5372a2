"""Applies the instructions that run nothing, such as `ENV`, to a stage."""

import re
import signal
from collections.abc import Iterable, Mapping

from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_common.dockerfile.scope import HealthCheck, Scope
from sandmesh_common.dockerfile.words import Variables

# What comes before a colon is the host's side, which means nothing in an image.
_PORTS = re.compile(r"(?:.*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp)?)?")
_SIGNAL = re.compile(r"[1-9][0-9]?|(SIG)?(RTMIN\+|RTMAX-)[0-9]{1,2}")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")
# An image's configuration holds a duration as 63 bits of nanoseconds.
_MAX_SECONDS = 2**63 // 10**9


def declare(
    instruction: Instruction,
    variables: Variables,
    given: Mapping[str, str],
    inherited: Mapping[str, str],
) -> None:
    """Applies an `ARG`. One that has a value hides an earlier `ENV` until the stage ends."""
    for name, equals, default in (word.partition("=") for word in instruction.arguments):
        if not name:
            raise ValueError("ARG has a value with no name")
        if name in given:
            variables.values[name] = given[name]
        elif equals:
            _assign(variables, {name: variables.expand(default, instruction.escape)})
        elif name in inherited:
            variables.values[name] = inherited[name]


def apply(instruction: Instruction, scope: Scope) -> None:
    config = scope.config
    match instruction.keyword:
        case "ENV":
            config.env |= (assigned := _assignments(instruction, scope))
            _assign(scope.variables, assigned)
        case "LABEL":
            config.labels |= _assignments(instruction, scope)
        case "MAINTAINER":
            config.labels["maintainer"] = instruction.text
        case "USER":
            config.user = scope.expand_arguments(instruction)[0] or "root"
        case "WORKDIR":
            config.cwd = scope.absolute(scope.expand_arguments(instruction)[0])
        case "SHELL":
            config.shell = instruction.arguments
        case "CMD":
            config.cmd, scope.has_own_cmd = scope.command(instruction), True
        case "ENTRYPOINT":
            config.entrypoint = scope.command(instruction)
            config.cmd = config.cmd if scope.has_own_cmd else ()
        case "EXPOSE":
            ports = " ".join(scope.expand_arguments(instruction)).split()
            config.ports = _union(config.ports, map(_port, ports), scope)
        case "VOLUME":
            volumes = [volume.strip() for volume in scope.expand_arguments(instruction)]
            if not all(volumes):
                raise ValueError("a VOLUME is empty; is a variable unset?")
            config.volumes = _union(config.volumes, volumes, scope)
        case "STOPSIGNAL":
            config.stop_signal = _signal(scope.expand_arguments(instruction)[0])
        case "HEALTHCHECK":
            config.health_check = _health_check(instruction)
        case "ONBUILD":
            config.on_build += (instruction.with_documents(instruction.text),)


def _assign(variables: Variables, assigned: Mapping[str, str]) -> None:
    variables.values |= assigned
    if variables.guessed:
        for name in assigned:
            del variables.values[name]


def _assignments(instruction: Instruction, scope: Scope) -> dict[str, str]:
    found = {}
    for written, _, value in (word.partition("=") for word in instruction.arguments):
        if not (name := scope.expand(instruction, written)) or "=" in name:
            raise ValueError(f"{instruction.keyword} has a value with no valid name")
        found[name] = scope.expand(instruction, value)
    return found


def _union(old: tuple[str, ...], new: Iterable[str], scope: Scope) -> tuple[str, ...]:
    scope.variables.work.spend_on_entries(len(old))
    return tuple(sorted({*old, *new}))


def _port(word: str) -> str:
    match = _PORTS.fullmatch(word.lower())
    if not match or not int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f"{word[:80]!r} is not a port, such as 8080 or 53/udp")
    span = "-".join(str(int(number)) for number in (match[1], match[2]) if number)
    return f"{span}/{match[3] or 'tcp'}"


def _signal(word: str) -> str:
    name = f"SIG{word.upper().removeprefix('SIG')}"
    if name not in signal.Signals.__members__ and not _SIGNAL.fullmatch(word.upper()):
        raise ValueError(f"{word[:80]!r} is not a signal, such as SIGTERM or 15")
    return word


def _health_check(instruction: Instruction) -> HealthCheck:
    if not instruction.is_json and not instruction.arguments[0]:
        return HealthCheck(("NONE",))
    if not re.fullmatch(r"[0-9]{1,9}", retries := instruction.flag("retries") or "0"):
        raise ValueError("--retries needs a whole number")
    names = ("interval", "timeout", "start-period", "start-interval")
    interval, timeout, period, start_interval = (_seconds(instruction, name) for name in names)
    test = ("CMD" if instruction.is_json else "CMD-SHELL", *instruction.arguments)
    return HealthCheck(test, interval, timeout, period, start_interval, int(retries))


def _seconds(instruction: Instruction, flag: str) -> float:
    text = instruction.flag(flag)
    if text == "0" or (len(text) < 100 and not _SPAN.sub("", text)):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(text))
        if not seconds or 1e-3 <= seconds <= _MAX_SECONDS:
            return seconds
    raise ValueError(f"--{flag} needs a duration of at least 1ms, such as 30s or 1m30s")
