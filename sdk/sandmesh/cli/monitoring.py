"""The commands `stats` and `events`."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Argument, Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect
from sandmesh.cli.options import Keywords
from sandmesh.cli.printing import format_time, print_json, say, show_table, size
from sandmesh.errors import NotFoundError, StateError


def stats_command(
    sandboxes: Annotated[
        list[str] | None, Argument(metavar="[SANDBOX]...", help="By default, all that have a VM.")
    ] = None,
    since: Annotated[
        float | None, options.duration_option(help="List the samples of this long, instead.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    start = None if since is None else datetime.now(UTC) - timedelta(seconds=since)
    rows: list[Keywords] = []
    # One that was not asked for by name may go between the listing and the measurement.
    tolerated = () if sandboxes else (NotFoundError, StateError)
    with connect() as client:
        named = [client.get(name) for name in sandboxes or ()]
        for box in named or client.list(state=("running", "paused")):
            with contextlib.suppress(*tolerated):
                found = box.usage_samples(start) if start else [box.usage()]
                rows += ({"id": box.id, "alias": box.alias, **vars(each)} for each in found)
    cpu: dict[str, Callable[[Keywords], object]] = {
        "CPU TIME": lambda row: f"{row['cpu_time']:.2f}s"
    }
    if start:
        cpu = {
            "TIME": lambda row: format_time(row["start_time"]),
            "CPU": lambda row: f"{row['cpu_percent']:.1f}%",
        }
    show_table(
        rows,
        as_json,
        {
            "ID": lambda row: row["id"],
            "ALIAS": lambda row: row["alias"],
            **cpu,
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
