"""The command `snapshot`."""

from typing import Annotated

from typer import Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.printing import age, print_json, show, show_table, size

snapshot_command = new_group()


@snapshot_command.command("create")
def create_snapshot(
    sandbox: options.SandboxArgument,
    alias: options.Alias = None,
    label: options.Labels = None,
    ttl: options.Ttl = None,
    disk_only: options.DiskOnly = False,
    as_json: options.Json = False,
) -> None:
    """Store a sandbox's memory and disk, for `create --snapshot`."""
    with connect() as client:
        snapshot = client.sandbox(sandbox).snapshot(
            alias, labels=values.labels(label), ttl=ttl, disk_only=disk_only
        )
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
