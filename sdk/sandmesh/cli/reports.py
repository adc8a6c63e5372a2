"""The commands `report`, `reports` and `usage`."""

import shlex
from collections.abc import Callable
from typing import Annotated, Any

from typer import BadParameter, Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.printing import age, format_time, print_json, say, show, show_table, size
from sandmesh.records import EgressLogEntry, ReportedCommand, SandboxReport, UsageTotal

# Of a command in the table. `--json` has all that the report keeps.
_MAX_COMMAND_CHARACTERS = 200
_GIB_HOUR = (1 << 30) * 3600

reports_command = new_group()


def _span(seconds: float) -> str:
    """Formats a length of time, such as `0.25s` or `2h05m`."""
    if seconds < 60:
        return f"{seconds:.2f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


_USAGE_COLUMNS: dict[str, Callable[[SandboxReport | UsageTotal], object]] = {
    "COMMANDS": lambda item: item.usage.commands,
    "CPU": lambda item: _span(item.usage.cpu_seconds),
    "RUNNING": lambda item: _span(item.usage.running_seconds),
    "PEAK-MEMORY": lambda item: size(item.usage.peak_memory_bytes),
    "GIB-HOURS": lambda item: f"{item.usage.memory_byte_seconds / _GIB_HOUR:.4f}",
}


def report_command(sandbox: options.SandboxArgument, as_json: options.Json = False) -> None:
    """It works in any state, and after a delete."""
    with connect() as client:
        report = client.reports.get(sandbox)
    if as_json:
        return print_json(report)
    _print_summary(report)
    say("", _heading("Commands", len(report.commands), report.commands_dropped))
    if report.commands:
        show_table(report.commands, False, _COMMAND_COLUMNS)
    say("", _heading("Network decisions", len(report.network), report.network_dropped))
    if report.network:
        show_table(report.network, False, _NETWORK_COLUMNS)
    return None


def _print_summary(report: SandboxReport) -> None:
    usage = report.usage
    facts = {
        "Sandbox": f"{report.sandbox_id} ({report.alias})" if report.alias else report.sandbox_id,
        "Template": report.template,
        "Labels": ",".join(f"{key}={value}" for key, value in report.labels.items()),
        "State": report.state,
        "Created": format_time(report.create_time),
        "Deleted": format_time(report.delete_time),
        "Kept until": format_time(report.expire_time),
        "Running": _span(usage.running_seconds),
        "CPU": _span(usage.cpu_seconds),
        "Memory": f"{size(usage.peak_memory_bytes)} at its peak, "
        f"{usage.memory_byte_seconds / _GIB_HOUR:.4f} GiB-hours",
    }
    lines = [*facts.items(), *(("Incomplete", gap) for gap in report.gaps)]
    say(*(f"{name:<12}{value}" for name, value in lines if value))


def _heading(title: str, count: int, dropped: int) -> str:
    return f"{title}: {count}" + (f", after {dropped} that were dropped" if dropped else "")


def _outcome(command: ReportedCommand) -> str:
    if (outcome := command.outcome) is None:
        return "running"
    details = {"exited": outcome.exit_code, "signaled": outcome.signal}
    return f"{outcome.kind} {details.get(outcome.kind, '')}".strip()


def _took(command: ReportedCommand) -> str:
    end_time = command.outcome and command.outcome.end_time
    return _span(max(0, (end_time - command.start_time).total_seconds())) if end_time else ""


def _text(command: ReportedCommand) -> str:
    if (command.context or command.shell) and len(command.argv) == 3:
        kind = f"cell {command.context}" if command.context else f"shell {command.shell}"
        text = f"[{kind}] {command.argv[2]}"
    else:
        text = shlex.join(command.argv)
    cut = command.argv_truncated or len(text) > _MAX_COMMAND_CHARACTERS
    return text[:_MAX_COMMAND_CHARACTERS] + "..." * cut


def _destination(entry: EgressLogEntry) -> str:
    place = f"{entry.host}:{entry.port}" if entry.port else entry.host
    return f"{entry.method} {place}{entry.path}".strip()


_COMMAND_COLUMNS: dict[str, Callable[[ReportedCommand], object]] = {
    "STARTED": lambda command: format_time(command.start_time),
    "TOOK": _took,
    "OUTCOME": _outcome,
    "COMMAND": _text,
}
_NETWORK_COLUMNS: dict[str, Callable[[EgressLogEntry], object]] = {
    "TIME": lambda entry: format_time(entry.time),
    "VERDICT": lambda entry: "allowed" if entry.allowed else "denied",
    "KIND": lambda entry: entry.kind,
    "COUNT": lambda entry: entry.count,
    "REASON": lambda entry: entry.reason,
    "RULE": lambda entry: entry.rule,
    "DESTINATION": _destination,
}


@reports_command.command("ls")
def list_reports(
    label: options.LabelFilter = None,
    deleted: Annotated[bool, Option("--deleted", help="Only of deleted sandboxes.")] = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """List the reports of live and deleted sandboxes."""
    with connect() as client:
        reports = client.reports.list(labels=values.label_filter(label), deleted_only=deleted)
    columns: dict[str, Callable[[SandboxReport], object]] = {
        "ID": lambda report: report.sandbox_id,
        "ALIAS": lambda report: report.alias,
        "STATE": lambda report: report.state,
        "CREATED": lambda report: age(report.create_time),
        **_USAGE_COLUMNS,
        "LABELS": lambda report: report.labels,
    }
    show_table(reports, as_json, columns, only_ids=quiet)


@reports_command.command("rm")
def delete_reports(names: options.Names) -> int:
    """Delete the reports of deleted sandboxes. Their usage leaves the totals."""
    return for_each(names, lambda client, name: client.reports.delete(name))


@reports_command.command("purge")
def purge_reports(
    label: options.Labels = None,
    older_than: Annotated[
        float | None, options.duration_option(help="Since the delete; 0 matches all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Delete the reports of deleted sandboxes, by label or age."""
    if not label and older_than is None:
        raise BadParameter("give --label or --older-than")
    with connect() as client:
        count = client.reports.purge(labels=values.labels(label), older_than=older_than)
    show({"purged": count}, as_json, f"purged {count} report{'s' * (count != 1)}")


def usage_command(
    label: options.LabelFilter = None,
    by: Annotated[str, Option(metavar="KEY", help="A total for each value of this label.")] = "",
    all_projects: Annotated[
        bool, Option("--all-projects", help="A total for each project. For operators.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """It counts live sandboxes, and deleted ones for as long as their reports are kept."""
    if all_projects and (label or by):
        raise BadParameter("--all-projects takes neither --label nor --by")
    with connect() as client:
        if all_projects:
            totals = client.reports.totals_by_project()
        else:
            totals = client.reports.totals_by_label(by, labels=values.label_filter(label))
    columns: dict[str, Callable[[UsageTotal], Any]] = {}
    if all_projects or by:
        columns["PROJECT" if all_projects else f"LABEL:{by}"] = lambda total: total.group
    columns["SANDBOXES"] = lambda total: total.sandboxes
    show_table(totals, as_json, {**columns, **_USAGE_COLUMNS})
