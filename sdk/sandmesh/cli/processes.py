"""`exec`, `shell`, `ps`, `logs` and `kill`: processes in a sandbox that already exists."""

import contextlib
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

import sandmesh
from sandmesh.cli import attaching, denials, options, values
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import invoke
from sandmesh.cli.options import Invocation, including
from sandmesh.cli.printing import age, say, show_table
from sandmesh.errors import NotFoundError, ProcessStartError, SandmeshError
from sandmesh.records import ProcessInfo

_SHELL = ["/bin/sh", "-c", "if [ -x /bin/bash ]; then exec /bin/bash; else exec /bin/sh; fi"]


@including(invocation=options.invocation_options, env=options.environment_options)
def exec_command(
    context: Context,
    sandbox: options.SandboxArgument,
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="No shell is involved.")],
    invocation: Invocation,
    env: dict[str, str],
) -> int:
    """Exits with the command's status. If this is interrupted, the command is killed."""
    if command[0].startswith("-"):
        if "--" not in command[:-1]:
            raise BadParameter("give options before the sandbox, or end them with -- COMMAND")
        split = command.index("--")
        if split:
            # As with kubectl, options may also stand between the sandbox and `--`.
            before = context.obj[: -len(command) - 1]
            return invoke("exec", [*before, *command[:split], sandbox, *command[split:]])
        command = command[1:]
    return _execute(sandbox, command, env, invocation)


@including(env=options.environment_options)
def shell_command(
    sandbox: options.SandboxArgument,
    env: dict[str, str],
    workdir: options.Workdir = None,
    user: options.RunAs = None,
    command: Annotated[
        str | None,
        Option("--command", "-c", metavar="TEXT", help="Run this in a shell that lasts."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="With -c: that shell; `main` by default.")
    ] = None,
    timeout: Annotated[
        float | None, options.duration_option(help="With -c: end the command after this long.")
    ] = None,
) -> int:
    """It is bash if the image has that, and otherwise sh.

    With -c, the directory, variables and functions last from one call to the next.
    """
    if command is None:
        if name or timeout:
            raise BadParameter("--name and --timeout need -c COMMAND")
        invocation = Invocation(interactive=True, tty=os.isatty(0), cwd=workdir, user=user)
        return _execute(sandbox, _SHELL, env, invocation)
    if env:
        raise BadParameter("with -c, set variables by `export` in the command")

    def start(box: "sandmesh.Sandbox") -> "sandmesh.Process":
        return box.shell(name or "main", cwd=workdir, user=user).start(command, timeout=timeout)

    return _follow(sandbox, ["bash"], start, Invocation())


def _execute(sandbox: str, argv: Sequence[str], env: dict[str, str], invocation: Invocation) -> int:
    return _follow(
        sandbox, argv, lambda box: attaching.start(box, argv, env, invocation), invocation
    )


def _follow(
    sandbox: str,
    argv: Sequence[str],
    start: "Callable[[sandmesh.Sandbox], sandmesh.Process]",
    invocation: Invocation,
) -> int:
    with connect() as client:
        box = client.sandbox(sandbox)
        try:
            process = start(box)
        except ProcessStartError as error:
            return attaching.report_start_error(error, argv)
        if invocation.detach:
            say(process.id)
            return 0
        try:
            status = attaching.attach(process, invocation)
        except BaseException as error:
            if not isinstance(error, SandmeshError):
                with contextlib.suppress(SandmeshError):
                    process.kill()
            raise
        if status:
            fix = f"run: sandmesh egress allow {shlex.quote(sandbox)}"
            denied = process.wait(max_output_bytes=0).denials
            denials.report(denied, lambda rules: " ".join([fix, *rules]))
        return status


def ps_command(
    sandbox: options.SandboxArgument,
    everything: Annotated[bool, Option("--all", "-a", help="Also those that ended.")] = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    with connect() as client:
        infos = [process.info for process in client.get(sandbox).processes()]
    infos = [info for info in infos if everything or not info.outcome]
    show_table(
        infos,
        as_json,
        {
            "ID": lambda info: info.id,
            "PID": lambda info: info.pid,
            "USER": lambda info: info.user,
            "STATUS": _status,
            "STARTED": lambda info: age(info.start_time),
            "COMMAND": lambda info: _shortened(shlex.join(info.argv)),
        },
        only_ids=quiet,
    )


def _status(info: ProcessInfo) -> str:
    if not info.outcome:
        return "running"
    detail = info.outcome.signal if info.outcome.exit_code is None else info.outcome.exit_code
    return info.outcome.kind if detail is None else f"{info.outcome.kind} ({detail})"


def _shortened(text: str, width: int = 80) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def logs_command(
    sandbox: options.SandboxArgument,
    process_id: Annotated[
        str | None, Argument(metavar="[PROCESS]", help="By default, the latest.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    offset: Annotated[int, Option(metavar="N", help="Start at this byte.")] = 0,
) -> None:
    with connect() as client:
        box = client.get(sandbox)
        candidates = box.processes() if process_id is None else [box.process(process_id)]
        if not candidates:
            raise NotFoundError(f"sandbox {sandbox} has run no command")
        attaching.relay_output(candidates[-1].output(offset, follow=follow))


def kill_command(
    sandbox: options.SandboxArgument,
    process_ids: Annotated[list[str], Argument(metavar="PROCESS...", help="Ids from `ps`.")],
    signal: Annotated[
        int | None,
        Option(
            "--signal",
            "-s",
            parser=values.signal_number,
            metavar="SIGNAL",
            help="Only send this signal to its process group.",
        ),
    ] = None,
) -> int:
    def kill(client: "sandmesh.Client", process_id: str) -> None:
        process = client.get(sandbox).process(process_id)
        if signal is None:
            process.kill()
        else:
            process.signal(signal)

    return for_each(process_ids, kill)
