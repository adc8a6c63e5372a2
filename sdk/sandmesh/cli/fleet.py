"""The commands `stats`, `events`, `snapshot` and `quota`."""

import contextlib
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect, connect_as_user, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.options import Keywords
from sandmesh.cli.printing import age, format_time, print_json, say, show, show_table, size
from sandmesh.errors import NotFoundError, StateError
from sandmesh.records import Quota, QuotaAmounts

snapshot_command = new_group()
quota_command = new_group()


def stats_command(
    sandboxes: Annotated[
        list[str] | None, Argument(metavar="[SANDBOX]...", help="By default, all that have a VM.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    rows: list[Keywords] = []
    # One that was not asked for by name may go between the listing and the measurement.
    tolerated = () if sandboxes else (NotFoundError, StateError)
    with connect() as client:
        named = [client.get(name) for name in sandboxes or ()]
        for box in named or client.list(state=("running", "paused")):
            with contextlib.suppress(*tolerated):
                rows.append({"id": box.id, "alias": box.alias, **vars(box.usage())})
    show_table(
        rows,
        as_json,
        {
            "ID": lambda row: row["id"],
            "ALIAS": lambda row: row["alias"],
            "CPU TIME": lambda row: f"{row['cpu_time']:.2f}s",
            "MEMORY": lambda row: size(row["memory_bytes"]),
            "DISK": lambda row: size(row["disk_bytes"]),
        },
    )


def events_command(
    sandbox: Annotated[str | None, Argument(metavar="[SANDBOX]", help="Only this one.")] = None,
    label: options.LabelFilter = None,
    after: Annotated[
        int | None, Option(metavar="SEQUENCE", help="First replay later ones; 0 for all.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object on each line.")] = False,
) -> None:
    labels = values.label_filter(label)
    with connect() as client:
        for event in client.events(sandbox_id=sandbox, labels=labels, after_sequence=after):
            if as_json:
                print_json(event, one_line=True)
            else:
                change = f"{event.previous_state or 'new'} -> {event.state} ({event.cause})"
                say(f"{event.sequence} {format_time(event.time)} {event.sandbox_id} {change}")


@snapshot_command.command("create")
def create_snapshot(
    sandbox: options.SandboxArgument,
    alias: options.Alias = None,
    label: options.Labels = None,
    as_json: options.Json = False,
) -> None:
    """Store a sandbox's memory and disk, for `create --snapshot`."""
    with connect() as client:
        snapshot = client.sandbox(sandbox).snapshot(alias, labels=values.labels(label))
    show(snapshot, as_json, snapshot.id)


@snapshot_command.command("ls")
def list_snapshots(
    label: options.LabelFilter = None,
    sandbox: Annotated[str | None, Option(metavar="ID", help="Only of this sandbox.")] = None,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """List snapshots."""
    with connect() as client:
        snapshots = client.snapshots.list(labels=values.label_filter(label), sandbox_id=sandbox)
    show_table(
        snapshots,
        as_json,
        {
            "ID": lambda snapshot: snapshot.id,
            "ALIAS": lambda snapshot: snapshot.alias,
            "SANDBOX": lambda snapshot: snapshot.sandbox_id,
            "SIZE": lambda snapshot: size(snapshot.size_bytes),
            "CREATED": lambda snapshot: age(snapshot.create_time),
            "LABELS": lambda snapshot: snapshot.labels,
        },
        only_ids=quiet,
    )


@snapshot_command.command("inspect")
def inspect_snapshot(name: options.Name, as_json: options.Json = True) -> None:
    """Print a snapshot as JSON."""
    with connect() as client:
        print_json(client.snapshots.get(name))


@snapshot_command.command("rm")
def delete_snapshots(names: options.Names) -> int:
    """Delete snapshots. Sandboxes that started from them are unaffected."""
    return for_each(names, lambda client, name: client.snapshots.delete(name))


@quota_command.callback(invoke_without_command=True)
def show_quota(
    context: Context,
    project: Annotated[
        str | None, Option(metavar="NAME", help="Any project's, for an operator.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    if context.invoked_subcommand is None:
        with connect() if project is None else connect_as_user() as client:
            _print_quota(client.quota.get(project), as_json)


@quota_command.command("set")
def set_quota(
    limits: Annotated[list[str], Argument(metavar="NAME=LIMIT...", help="`none` removes one.")],
    project: Annotated[str, Option(metavar="NAME", help="Whose limits, by name or id.")],
    as_json: options.Json = False,
) -> None:
    """Change limits, named as `sandmesh quota` shows them. Needs an operator's login."""
    known = list(QuotaAmounts.__dataclass_fields__)
    changes: Keywords = {}
    for name, _, amount in (item.lower().partition("=") for item in limits):
        name = name.replace("-", "_")
        if name not in known or not (amount == "none" or amount.isdecimal()):
            raise BadParameter(f"give NAME=NUMBER or NAME=none, for {', '.join(known)}")
        changes[name] = None if amount == "none" else int(amount)
    with connect_as_user() as client:
        _print_quota(client.quota.update(project, **changes), as_json)


def _print_quota(quota: Quota, as_json: bool) -> None:
    if as_json:
        print_json(quota)
        return
    show_table(
        list(vars(quota.limits)),
        False,
        {
            "RESOURCE": lambda name: name,
            "USED": lambda name: getattr(quota.used, name) or 0,
            "LIMIT": lambda name: getattr(quota.limits, name),
        },
    )
