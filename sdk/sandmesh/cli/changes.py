"""The command `diff`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sandmesh.cli import options
from sandmesh.cli.access import connect
from sandmesh.cli.printing import complain, print_json, say, show_log

if TYPE_CHECKING:
    from sandmesh.records import Change, Changes


def diff_command(
    sandbox: options.SandboxArgument,
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Only these, and what is below them.")
    ] = None,
    since: Annotated[
        str | None, Option(metavar="SNAPSHOT", help="Compare with this, and not the template.")
    ] = None,
    patch: Annotated[
        bool, Option("--patch", "-p", help="Print a unified diff, for `git apply` or `patch`.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        Option("--exclude", "-x", metavar="PATTERN", help="Leave out, as in .git or '*.pyc'."),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="List at most this many.")] = None,
    as_json: options.Json = False,
) -> int:
    with connect() as client:
        changes = client.sandbox(sandbox).changes(
            since, diff=patch, paths=paths or (), exclude=exclude or (), limit=limit
        )
    if as_json:
        print_json({"changes": changes, **vars(changes)})
    elif patch:
        print_patch(changes)
    else:
        say(*(f"{change.kind:<9}{_name(change)}" for change in changes))
    if changes.unflushed:
        complain("the sandbox did not flush its writes, so the latest may be missing; try again")
    elif changes.truncated:
        complain("the list is cut short; name fewer paths, add --exclude, or raise --limit")
    return int(changes.truncated)


def print_patch(changes: "Changes") -> None:
    if sys.stdout.isatty():
        # A carriage return would otherwise pass for the start of a line of the diff.
        show_log(changes.diff.replace("\r", "\\r"), sys.stdout)
    else:
        sys.stdout.buffer.write(changes.diff.encode())
        sys.stdout.buffer.flush()
    for change in changes:
        # A patch makes and removes the directories of its files.
        implied = change.type == "directory" and change.kind != "modified"
        if change.note or not (change.diff or implied):
            complain(f"{change.kind} {_name(change)}: {change.note or f'a {change.type}'}")


def _name(change: "Change") -> str:
    return f"{change.path.rstrip('/')}/" if change.type == "directory" else change.path
