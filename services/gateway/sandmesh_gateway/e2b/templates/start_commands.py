"""Translates a template's start and ready commands."""

import re
import shlex

from sandmesh.v1.templates_pb2 import StartCommand
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.errors import unsupported
from sandmesh_gateway.e2b.templates.dockerfile import Assignments
from sandmesh_gateway.e2b.templates.quoting import SHELL_PRELUDE, in_shell

# What the SDKs' `wait_for_port`, `wait_for_process` and `wait_for_timeout` send.
_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5})')
_PROCESS = re.compile(r"pgrep (\w[\w.-]*|'[^']+') > /dev/null")
_SLEEP = re.compile(r"sleep (\d{1,9})")
_SOCKETS = "/proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6"


def start_of(start: str, ready: str, variables: Assignments) -> StartCommand | None:
    """`None` leaves the template with the start command of the one that it is built on, if any."""
    if not start and not ready:
        return None
    command = StartCommand(
        argv=_argv(start or ":", variables),
        ready_argv=_ready_argv(ready or f"sleep {limits.DEFAULT_READY_SLEEP_SECONDS}", variables),
    )
    command.ready_timeout.FromSeconds(limits.READY_SECONDS)
    return command


def _ready_argv(ready: str, variables: Assignments) -> list[str]:
    """The SDKs' own checks are made without `ss` and `pgrep`, which an image may lack."""
    if port := _PORT.fullmatch(ready):
        listening = f":{int(port[1] or port[2]):04X} 0+:0000 0[A7]"
        return ["/bin/bash", "-c", f"grep -qsE {shlex.quote(listening)} {_SOCKETS}"]
    if process := _PROCESS.fullmatch(ready):
        return ["/bin/bash", "-c", f"grep -qsE -e {process[1]} /proc/[0-9]*/comm"]
    if (sleep := _SLEEP.fullmatch(ready)) and int(sleep[1]) > limits.MAX_READY_SLEEP_SECONDS:
        raise unsupported(
            f"waiting more than {limits.MAX_READY_SLEEP_SECONDS} seconds with `wait_for_timeout`",
            "wait for a port, a URL or a file",
        )
    return _argv(ready, variables)


def _argv(command: str, variables: Assignments) -> list[str]:
    """A login shell with the build's variables, which the template itself does not have."""
    login = ["/bin/bash", "-l", "-c"]
    if not variables:
        return [*login, command]
    script = SHELL_PRELUDE
    for name, value in variables:
        # A shell cannot itself export a name such as `a.b`.
        script += "export " if name.isidentifier() else 'set -- "$@" '
        script += in_shell(f"{name}={value}") + "\n"
    return [*login, f'{script}exec env "$@" {shlex.join(login)} "$0"', command]
