"""Parses one command's arguments, runs it, and turns each way that it can end into a status."""

import contextlib
import importlib
import inspect
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from sandmesh.cli import EXIT_USAGE, hints, overview
from sandmesh.cli.printing import complain
from sandmesh.errors import SandmeshError

EXIT_FAILURE = 1
# As with `timeout` and `docker run`: apart from any status that a command is likely to give.
EXIT_OWN_FAILURE = 125
EXIT_SIGNAL_OFFSET = 128
SIGPIPE = 13
# These run a user's command: it follows their first argument, and they exit with its status.
_RUN_A_COMMAND = ("run", "exec", "shell")


class Signalled(BaseException):
    """Raised by a signal handler, so that the command unwinds and cleans up."""

    def __init__(self, number: int) -> None:
        self.number = number


def dispatch(name: str, arguments: list[str]) -> int:
    """Runs a command, prints any error, and returns the exit status."""
    runs_user_command = name in _RUN_A_COMMAND
    try:
        with _unwinding_on_signals():
            status = invoke(name, arguments)
            sys.stdout.flush()
            return status
    except Signalled as ending:
        complain(*getattr(ending, "__notes__", ()))
        return EXIT_SIGNAL_OFFSET + ending.number
    except BrokenPipeError:
        # Otherwise Python reports the same pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_SIGNAL_OFFSET + SIGPIPE
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", f"sandmesh {name}")
        message = error.format_message().rstrip(".")
        advice = hints.after_usage_error(name, message, getattr(error, "option_name", None))
        complain(f"{message}; {advice or f'see `{path} --help`'}")
        return EXIT_OWN_FAILURE if runs_user_command else EXIT_USAGE
    except (SandmeshError, OSError) as error:
        # These list a Dockerfile's mistakes, one on each line.
        is_list = getattr(error, "reason", "") in ("INVALID_DOCKERFILE", "BUILD_FAILED")
        lines = str(error).split("\n") if is_list else [str(error)]
        if getattr(error, "field", "") == "sandbox_id":
            lines += filter(None, [hints.after_missing_sandbox(arguments, str(error))])
        complain(*lines, *getattr(error, "__notes__", ()))
        return EXIT_OWN_FAILURE if runs_user_command else EXIT_FAILURE


def invoke(name: str, arguments: list[str]) -> int:
    """Parses a command's arguments and runs it, letting errors propagate."""
    command = load(name)
    if not arguments and hasattr(command, "commands") and not command.invoke_without_command:
        arguments = ["--help"]
    settings: dict[str, Any] = {"help_option_names": ["-h", "--help"], "obj": arguments}
    if name in ("run", "exec"):
        settings["allow_interspersed_args"] = False
    try:
        with command.make_context(f"sandmesh {name}", list(arguments), **settings) as context:
            return command.invoke(context) or 0
    except typer.Exit as done:
        return done.exit_code


def load(name: str) -> Any:
    """Imports the module that has a command, and returns its Typer command or group."""
    module_name, summary = overview.COMMANDS[name]
    module = importlib.import_module(f"sandmesh.cli.{module_name}")
    target = getattr(module, f"{name.replace('-', '_')}_command")
    if isinstance(target, typer.Typer):
        command = typer.main.get_group(target)
        command.help = summary
        return command
    app = new_group()
    app.command(help=f"{summary}\n\n{inspect.getdoc(target) or ''}")(target)
    return typer.main.get_command(app)


class _Command(TyperCommand):
    """Help that shows arguments as they are named, and not their Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(argument.metavar or "" for argument in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if rows := [(each.metavar, each.help) for each in self._arguments() if each.help]:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)
        options = (each for each in self.get_params(ctx) if not isinstance(each, TyperArgument))
        with formatter.section("Options"):
            formatter.write_dl([row for each in options if (row := each.get_help_record(ctx))])

    def _arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]


class _Group(typer.Typer):
    def command(self, name: str | None = None, **settings: Any) -> Any:
        return super().command(name, cls=_Command, **settings)


def new_group() -> typer.Typer:
    """Returns an empty Typer group with this program's style of help."""
    # Plain help: drawing it with rich would take longer than most commands do.
    return _Group(add_completion=False, rich_markup_mode=None)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    def unwind(number: int, frame: object) -> None:
        # A closing terminal or a supervisor may signal twice. Only Ctrl-C cuts clean-up short.
        for other in handled:
            if other != signal.SIGINT:
                signal.signal(other, signal.SIG_IGN)
        raise Signalled(number)

    known = (getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP"))
    handled = [number for number in known if number and signal.getsignal(number) != signal.SIG_IGN]
    with contextlib.ExitStack() as undo:
        for number in handled:
            undo.callback(signal.signal, number, signal.signal(number, unwind))
        yield
