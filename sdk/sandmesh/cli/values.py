"""Parses durations, sizes, signals and `KEY=VALUE` pairs from arguments."""

import os
import re
from collections.abc import Iterable

import typer

from sandmesh.records import SecretAttachment

_NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MEBIBYTES = {"": 1, "m": 1, "g": 1 << 10, "t": 1 << 20}
# The guest is Linux, whatever the client is.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP"
    " TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


def duration(text: str) -> float:
    """Parses `90`, `1.5m` or `1h30m` into seconds."""
    lower = text.strip().lower()
    part = rf"{_NUMBER}(ms|[smhd])\s*"
    if re.fullmatch(_NUMBER, lower):
        return float(lower)
    if re.fullmatch(f"(?:{part})+", lower):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, lower))
    raise typer.BadParameter(f"{text!r} is not a duration such as 30s, 5m or 1h30m")


def mebibytes(text: str) -> int:
    """Parses `512`, `512m`, `2g` or `1.5GiB` into MiB. As in Docker, units are powers of two."""
    match = re.fullmatch(rf"{_NUMBER}(?:([mgt])(?:i?b?))?", text.strip().lower())
    if match and (amount := float(match[1]) * _MEBIBYTES[match[2] or ""]).is_integer():
        return int(amount)
    raise typer.BadParameter(f"{text!r} is not a whole number of MiB such as 512m or 2g")


def signal_number(text: str) -> int:
    """Parses `TERM`, `SIGTERM` or `15` into a Linux signal number."""
    name, names = text.strip().upper().removeprefix("SIG"), _SIGNALS.split()
    if name in names:
        return names.index(name) + 1
    if re.fullmatch("[0-9]{1,2}", name):
        return int(name)
    raise typer.BadParameter(f"{text!r} is not a signal such as TERM or 15")


def labels(items: Iterable[str] | None) -> dict[str, str]:
    """Parses `KEY=VALUE` items, or `KEY` for an empty value."""
    return {key: value or "" for key, value in label_filter(items).items()}


def label_filter(items: Iterable[str] | None) -> dict[str, str | None]:
    """Parses `KEY=VALUE` items, or `KEY` for any value."""
    found: dict[str, str | None] = {}
    for key, equals, text in (item.partition("=") for item in items or ()):
        value = text if equals else None
        # Letting the last one win would make `rm --label` delete more than was asked.
        if found.setdefault(key, value) != value:
            raise typer.BadParameter(f"the label {key!r} is given two values")
    return found


def variables(items: Iterable[str] | None) -> dict[str, str]:
    """Parses `NAME=VALUE` items, or `NAME` to pass on the caller's own, if it has one."""
    pairs = (item.partition("=") for item in items or ())
    return {
        name: value if equals else os.environ[name]
        for name, equals, value in pairs
        if equals or name in os.environ
    }


def secret_attachments(items: Iterable[str] | None) -> list[SecretAttachment]:
    """Parses `NAME[,env=VAR][,path=/PREFIX][,method=GET]...` items."""
    uses = []
    for name, *settings in (item.split(",") for item in items or ()):
        found: dict[str, list[str]] = {"env": [], "path": [], "method": []}
        for key, _, value in (setting.strip().partition("=") for setting in settings):
            if key not in found or not value or (found[key] and key != "method"):
                raise typer.BadParameter("after a secret's name come env=, path= and method=")
            found[key].append(value)
        env, path = "".join(found["env"]), "".join(found["path"])
        uses.append(SecretAttachment(name.strip(), env, found["method"], path))
    return uses
