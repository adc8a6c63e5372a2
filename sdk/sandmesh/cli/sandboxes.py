"""The commands that list, inspect, park, wake, restart, roll back, fork, update and delete."""

from collections.abc import Callable
from typing import Annotated

from typer import Argument, BadParameter, Option

import sandmesh
from sandmesh.cli import options, values
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.options import Keywords, including
from sandmesh.cli.printing import age, print_json, show, show_table
from sandmesh.errors import NotFoundError
from sandmesh.records import ForkChild, SandboxInfo


def ls_command(
    label: options.LabelFilter = None,
    annotation: options.Annotations = None,
    state: Annotated[
        list[str] | None, Option("--state", metavar="STATE", help="Only in this state.")
    ] = None,
    everything: Annotated[bool, Option("--all", "-a", hidden=True)] = True,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    wanted: Keywords = {"labels": values.label_filter(label), "state": state}
    with connect() as client:
        infos = [box.info for box in client.list(annotations=values.labels(annotation), **wanted)]
    show_table(
        infos,
        as_json,
        {
            "ID": lambda info: info.id,
            "ALIAS": lambda info: info.alias,
            "STATE": _state,
            "TEMPLATE": lambda info: info.template,
            "VCPUS": lambda info: info.resources.vcpus,
            "MEMORY": lambda info: f"{info.resources.memory_mib} MiB",
            "CREATED": lambda info: age(info.create_time),
            "LABELS": lambda info: info.labels,
        },
        only_ids=quiet,
    )


def _state(info: SandboxInfo) -> str:
    cause = info.failure.reason if info.failure else info.pause_cause
    return f"{info.state} ({cause})" if cause else info.state


def inspect_command(sandbox: options.SandboxArgument, as_json: options.Json = True) -> None:
    with connect() as client:
        print_json(client.get(sandbox).info)


def _change(names: list[str], as_json: bool, change: Callable[["sandmesh.Sandbox"], None]) -> int:
    def act(client: "sandmesh.Client", name: str) -> SandboxInfo:
        box = client.sandbox(name)
        change(box)
        return box.info

    return for_each(names, act, as_json)


def pause_command(sandboxes: options.SandboxArguments, as_json: options.Json = False) -> int:
    return _change(sandboxes, as_json, lambda box: box.pause())


def suspend_command(
    sandboxes: options.SandboxArguments,
    disk_only: options.DiskOnly = False,
    as_json: options.Json = False,
) -> int:
    return _change(sandboxes, as_json, lambda box: box.suspend(disk_only=disk_only))


def wake_command(
    sandboxes: options.SandboxArguments,
    capacity_timeout: options.CapacityTimeout = None,
    as_json: options.Json = False,
) -> int:
    return _change(sandboxes, as_json, lambda box: box.wake(capacity_timeout=capacity_timeout))


def restart_command(
    sandboxes: options.SandboxArguments,
    vcpus: Annotated[
        int | None, Option("--vcpus", "--cpus", metavar="N", help="Change the virtual CPUs.")
    ] = None,
    memory: Annotated[
        int | None, options.size_option("--memory", "-m", help="Change the memory.")
    ] = None,
    disk: Annotated[int | None, options.size_option(help="Grow the writable disk.")] = None,
    capacity_timeout: options.CapacityTimeout = None,
    as_json: options.Json = False,
) -> int:
    def restart(box: "sandmesh.Sandbox") -> None:
        box.restart(
            vcpus=vcpus, memory_mib=memory, disk_mib=disk, capacity_timeout=capacity_timeout
        )

    return _change(sandboxes, as_json, restart)


def rollback_command(
    sandbox: options.SandboxArgument,
    snapshot: Annotated[str, Argument(metavar="SNAPSHOT", help="A snapshot's id or alias.")],
    capacity_timeout: options.CapacityTimeout = None,
    as_json: options.Json = False,
) -> int:
    """It keeps its id, previews, policy and secrets. If this fails, it is as it was."""
    return _change(
        [sandbox], as_json, lambda box: box.rollback(snapshot, capacity_timeout=capacity_timeout)
    )


@including(env=options.environment_options)
def fork_command(
    sandbox: options.SandboxArgument,
    env: dict[str, str],
    count: Annotated[
        int | None, Option("--count", "-n", metavar="N", help="How many; 1 by default.")
    ] = None,
    alias: Annotated[
        list[str] | None, Option("--alias", "--name", metavar="NAME", help="One for each child.")
    ] = None,
    label: options.Labels = None,
    inherit_secrets: Annotated[
        bool, Option("--inherit-secrets", help="Give them the parent's secrets.")
    ] = False,
    capacity_timeout: options.CapacityTimeout = None,
    as_json: options.Json = False,
) -> None:
    """Prints the children's ids. If one cannot be made, none is kept."""
    with connect() as client:
        children = client.sandbox(sandbox).fork(
            count,
            env=env,
            labels=values.labels(label),
            children=[ForkChild(name) for name in alias or ()],
            inherit_secrets=inherit_secrets,
            capacity_timeout=capacity_timeout,
        )
    show([child.info for child in children], as_json, *(child.id for child in children))


def update_command(
    sandbox: options.SandboxArgument,
    alias: options.Alias = None,
    label: options.Labels = None,
    remove_label: Annotated[list[str] | None, Option(metavar="KEY", help="Remove a label.")] = None,
    idle_timeout: options.IdleTimeout = None,
    idle_action: options.IdleAction = None,
    wake_on_use: options.WakeOnUse = None,
    ttl: options.Ttl = None,
    run_timeout: options.RunTimeout = None,
    no_expiry: Annotated[bool, Option("--no-expiry", help="Remove its deadline.")] = False,
    as_json: options.Json = False,
) -> None:
    given = {
        "alias": alias,
        "idle_timeout": idle_timeout,
        "idle_action": idle_action,
        "wake_on_use": wake_on_use,
        "ttl": ttl,
        "run_timeout": run_timeout,
    }
    changes: Keywords = {name: value for name, value in given.items() if value is not None}
    if no_expiry and changes.setdefault("ttl", None) is not None:
        raise BadParameter("give --ttl or --no-expiry, not both")
    if not (changes or label or remove_label):
        raise BadParameter("give something to change")
    with connect() as client:
        box = client.get(sandbox)
        if label or remove_label:
            kept = {
                key: text for key, text in box.labels.items() if key not in (remove_label or ())
            }
            changes |= {"labels": kept | values.labels(label), "etag": box.info.etag}
        show(box.update(**changes), as_json, sandbox)


def rm_command(
    sandboxes: Annotated[list[str] | None, Argument(metavar="[SANDBOX]...")] = None,
    label: Annotated[
        list[str] | None,
        Option("--label", "-l", metavar="KEY=VALUE", help="All that have every such label."),
    ] = None,
    force: Annotated[bool, Option("--force", "-f", help="A missing one is no error.")] = False,
    as_json: options.Json = False,
) -> int:
    if bool(sandboxes) == bool(label):
        raise BadParameter("give either sandboxes or --label")
    if label:
        if None in values.label_filter(label).values():
            raise BadParameter("to delete by label, give KEY=VALUE")
        with connect() as client:
            deleted = client.purge(labels=values.labels(label))
        show(deleted, as_json, *deleted)
        return 0

    def delete(client: "sandmesh.Client", name: str) -> str:
        try:
            box = client.get(name)
        except NotFoundError:
            if force:
                return name
            raise
        box.delete()
        return box.id

    return for_each(sandboxes or (), delete, as_json)
