"""`run-code`, `context` and `shells`: cells, and the kernels and shells that keep their state."""

import base64
import dataclasses
import itertools
import mimetypes
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sandmesh.cli import attaching, inputs, options
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import EXIT_FAILURE, new_group
from sandmesh.cli.options import including
from sandmesh.cli.printing import complain, print_json, show, show_log, show_table
from sandmesh.records import CellResult, Execution

context_command = new_group()
shells_command = new_group()

_Language = Annotated[
    str | None,
    Option("--language", "-l", metavar="NAME", help="python, bash, javascript or typescript."),
]
_ContextName = Annotated[str, Argument(metavar="[NAME]", help="By default, `python`.")]
_SAVED_TYPES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml", "application/pdf")


@including(env=options.environment_options)
def run_code_command(
    sandbox: options.SandboxArgument,
    env: dict[str, str],
    code: Annotated[str | None, Argument(metavar="[CODE]")] = None,
    file: Annotated[
        str | None, Option("--file", "-f", metavar="PATH", help="Read the code; - for stdin.")
    ] = None,
    context: Annotated[str | None, Option(metavar="NAME", help="Made on first use.")] = None,
    language: _Language = None,
    timeout: Annotated[
        float | None, options.duration_option(help="Interrupt it after this long.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write its images here, as new files.")
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Variables last from one cell to the next. Exits with 1 if the cell fails."""
    if (code is None) == (file is None):
        raise BadParameter("give the code, or --file")
    source = code if file is None else inputs.read_text(file)
    assert source is not None
    if save:
        save.mkdir(parents=True, exist_ok=True)

    def on_result(result: CellResult) -> None:
        paths = _save_images(result, save) if save else []
        if not as_json:
            _show_result(result, paths)

    with connect() as client:
        run = client.sandbox(sandbox).run_code(
            source,
            context=context,
            language=language,
            timeout=timeout,
            env=env,
            on_stdout=None if as_json else lambda text: show_log(text, sys.stdout),
            on_stderr=None if as_json else show_log,
            on_result=on_result,
        )
    if as_json:
        print_json(_as_json(run))
    elif run.error:
        if run.error.traceback:
            show_log(f"{run.error.traceback}\n")
        complain(f"{run.error.name}: {run.error.value}")
    if run.outcome == "timed_out":
        return attaching.EXIT_TIMED_OUT
    return EXIT_FAILURE if run.error else 0


def _save_images(result: CellResult, folder: Path) -> list[Path]:
    paths = []
    for mime in filter(result.__contains__, _SAVED_TYPES):
        names = (f"result-{n}{mimetypes.guess_extension(mime)}" for n in itertools.count(1))
        path = next(folder / name for name in names if not (folder / name).exists())
        data = result[mime]
        with path.open("xb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        paths.append(path)
    return paths


def _show_result(result: CellResult, saved: list[Path]) -> None:
    if "text/plain" in result:
        show_log(f"{result['text/plain']}\n", sys.stdout)
    complain(*(f"saved {path}" for path in saved), *filter(None, [result.note]))
    if not saved and any(mime in result for mime in _SAVED_TYPES):
        complain("to keep this image, add --save DIRECTORY")


def _as_json(run: Execution) -> dict[str, object]:
    def encoded(result: CellResult) -> CellResult:
        data = {
            mime: base64.b64encode(item).decode() if isinstance(item, bytes) else item
            for mime, item in result.items()
        }
        return dataclasses.replace(result, data=data)

    return {"text": run.text, **vars(run), "results": [*map(encoded, run.results)]}


@context_command.command("create")
def create_context(
    sandbox: options.SandboxArgument,
    name: options.Name,
    language: _Language = None,
    workdir: options.Workdir = None,
    user: options.RunAs = None,
    as_json: options.Json = False,
) -> None:
    """Make a context, and start its kernel."""
    with connect() as client:
        contexts = client.sandbox(sandbox).contexts
        context = contexts.create(name, language=language, cwd=workdir, user=user)
    show(context, as_json, context.name)


@context_command.command("ls")
def list_contexts(sandbox: options.SandboxArgument, as_json: options.Json = False) -> None:
    """List a sandbox's contexts."""
    with connect() as client:
        contexts = client.sandbox(sandbox).contexts.list()
    columns = {
        "NAME": lambda context: context.name,
        "LANGUAGE": lambda context: context.language,
        "BUSY": lambda context: context.busy,
    }
    show_table(contexts, as_json, columns)


@context_command.command("interrupt")
def interrupt_context(sandbox: options.SandboxArgument, name: _ContextName = "python") -> None:
    """Interrupt the cell that is running, and keep the variables."""
    with connect() as client:
        client.sandbox(sandbox).contexts.interrupt(name)


@context_command.command("restart")
def restart_context(sandbox: options.SandboxArgument, name: _ContextName = "python") -> None:
    """Give a context a new kernel, with no variables."""
    with connect() as client:
        client.sandbox(sandbox).contexts.restart(name)


@context_command.command("rm")
def delete_contexts(sandbox: options.SandboxArgument, names: options.Names) -> int:
    """End contexts, and all that their cells started."""
    return for_each(names, lambda client, name: client.sandbox(sandbox).contexts.delete(name))


@shells_command.command("ls")
def list_shells(sandbox: options.SandboxArgument, as_json: options.Json = False) -> None:
    """List the shells that `shell -c` has made."""
    with connect() as client:
        shells = client.sandbox(sandbox).shells()
    show_table(shells, as_json, {"NAME": lambda shell: shell.name, "BUSY": lambda each: each.busy})


@shells_command.command("rm")
def delete_shells(sandbox: options.SandboxArgument, names: options.Names) -> int:
    """End shells, and all that they started."""
    return for_each(names, lambda client, name: client.sandbox(sandbox).shell(name).delete())
