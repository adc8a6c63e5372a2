"""`sandmesh audit`: prints the audit log."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import BadParameter, Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect_as_user
from sandmesh.cli.printing import format_time, print_json, say


def audit_command(
    since: Annotated[
        str | None, Option(metavar="WHEN", help="From this ISO time, or this long ago: 24h.")
    ] = None,
    until: Annotated[str | None, Option(metavar="WHEN", help="Up to, and not at, this.")] = None,
    sandbox: Annotated[str | None, Option(metavar="ID", help="Only about this sandbox.")] = None,
    subject: Annotated[str | None, Option(metavar="ID", help="Only by this user or key.")] = None,
    all_projects: Annotated[bool, Option("--all-projects", help="For operators.")] = False,
    as_json: options.Json = False,
) -> None:
    """For admins. Oldest first, an entry a line; with --json, as JSON lines."""
    start_time, end_time = _time(since), _time(until)
    with connect_as_user() as client:
        for entry in client.audit.entries(
            start_time=start_time,
            end_time=end_time,
            sandbox_id=sandbox,
            subject=subject,
            all_projects=all_projects,
        ):
            if as_json:
                print_json(entry, one_line=True)
                continue
            method = entry.method.rpartition("/")[2]
            cells = [format_time(entry.time), entry.subject, entry.address, method, entry.outcome]
            named = [f"{key}={value}" for key, value in entry.resources.items()]
            say("  ".join(cell or "-" for cell in cells + named))


def _time(text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        # Without a zone it is local time.
        return datetime.fromisoformat(text.strip().upper()).astimezone()
    except (ValueError, OverflowError):
        pass
    try:
        return datetime.now(UTC) - timedelta(seconds=values.duration(text))
    except (BadParameter, OverflowError):
        raise BadParameter(
            f"{text!r} is neither a time, such as 2030-01-31T12:00Z, nor a duration, such as 24h"
        ) from None
