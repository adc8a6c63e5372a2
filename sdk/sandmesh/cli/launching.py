"""`create` and `run`: the commands that create a sandbox."""

import contextlib
from typing import Annotated

from typer import Argument, BadParameter, Option

from sandmesh.cli import attaching, denials, options, values
from sandmesh.cli.access import connect
from sandmesh.cli.options import Invocation, Keywords, including, size_option
from sandmesh.cli.printing import complain, say, show, show_log
from sandmesh.errors import ProcessStartError


@including(
    image=options.image_options, env=options.environment_options, network=options.policy_options
)
def sandbox_options(
    *,
    template: Annotated[
        str | None, Option(metavar="NAME", help="A name or digest; base by default.")
    ] = None,
    image: Keywords,
    snapshot: Annotated[
        str | None, Option(metavar="NAME", help="Start from a snapshot instead.")
    ] = None,
    cold: Annotated[
        bool, Option("--cold", help="Boot the snapshot's disk, without its memory.")
    ] = False,
    alias: options.Alias = None,
    label: options.Labels = None,
    annotation: options.Annotations = None,
    env: dict[str, str],
    vcpus: Annotated[
        int | None, Option("--vcpus", "--cpus", metavar="N", help="Virtual CPUs.")
    ] = None,
    memory: Annotated[int | None, size_option("--memory", "-m", help="Such as 512m or 2g.")] = None,
    disk: Annotated[int | None, size_option(help="The writable disk.")] = None,
    disk_mib_per_second: Annotated[
        int | None, Option(metavar="N", help="Limit disk reads and writes.")
    ] = None,
    disk_operations_per_second: Annotated[
        int | None, Option(metavar="N", help="Limit disk requests.")
    ] = None,
    network_mib_per_second: Annotated[
        int | None, Option(metavar="N", help="Limit traffic, in each direction.")
    ] = None,
    offline: Annotated[
        bool | None, Option("--offline/--no-offline", help="Give it no network device.")
    ] = None,
    network: Keywords,
    secret: options.SecretAttachments = None,
    idle_timeout: options.IdleTimeout = None,
    idle_action: options.IdleAction = None,
    wake_on_use: options.WakeOnUse = None,
    ttl: options.Ttl = None,
    run_timeout: options.RunTimeout = None,
    disk_only_on_run_timeout: Annotated[
        bool, Option("--disk-only-on-run-timeout", help="Drop its memory then.")
    ] = False,
    wake_on_use_run_timeout: Annotated[
        float | None, options.duration_option(help="The run timeout after use has woken it.")
    ] = None,
    require_kvm: Annotated[bool, Option("--require-kvm", help="Refuse emulation.")] = False,
    capacity_timeout: options.CapacityTimeout = None,
) -> Keywords:
    """Declares the options that describe a sandbox, and returns them for `Client.create`."""
    return {
        "template": template,
        "snapshot": snapshot,
        "cold": cold,
        "alias": alias,
        "labels": values.labels(label),
        "annotations": values.labels(annotation),
        "env": env,
        "vcpus": vcpus,
        "memory_mib": memory,
        "disk_mib": disk,
        "disk_mib_per_second": disk_mib_per_second,
        "disk_operations_per_second": disk_operations_per_second,
        "network_mib_per_second": network_mib_per_second,
        "offline": offline,
        "secrets": values.secret_attachments(secret),
        "idle_timeout": idle_timeout,
        "idle_action": idle_action,
        "wake_on_use": wake_on_use,
        "ttl": ttl,
        "run_timeout": run_timeout,
        "disk_only_on_run_timeout": disk_only_on_run_timeout or None,
        "wake_on_use_run_timeout": wake_on_use_run_timeout,
        "require_kvm": require_kvm,
        "capacity_timeout": capacity_timeout,
        "on_log": show_log,
        **image,
        **network,
    }


@including(sandbox=sandbox_options)
def create_command(
    sandbox: Keywords,
    name: Annotated[str | None, Argument(metavar="[TEMPLATE]", help="As --template.")] = None,
    as_json: options.Json = False,
) -> None:
    if name is not None:
        if sandbox["template"] not in (None, name):
            raise BadParameter("give one template")
        sandbox["template"] = name
    with connect() as client, contextlib.ExitStack() as undo:
        box = undo.enter_context(client.create(**sandbox))
        show(box.info, as_json, box.id)
        # Keep the sandbox only once its id has been printed.
        undo.pop_all()


@including(invocation=options.invocation_options, sandbox=sandbox_options)
def run_command(
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="No shell is involved.")],
    invocation: Invocation,
    sandbox: Keywords,
    keep: Annotated[bool, Option("--keep/--rm", help="Keep the sandbox afterwards.")] = False,
) -> int:
    """Exits with the command's status. With --detach, the sandbox is kept."""
    if not (keep or invocation.detach):
        # Should this process be killed outright, its sandbox still goes, once nothing uses it.
        sandbox["idle_action"] = sandbox["idle_action"] or "delete"
    with connect() as client, contextlib.ExitStack() as undo:
        box = undo.enter_context(client.create(**sandbox))
        try:
            process = attaching.start(box, command, {}, invocation)
        except ProcessStartError as error:
            chosen = any(sandbox.get(name) for name in ("template", "image", "snapshot"))
            return attaching.report_start_error(error, command, may_be_image=not chosen)
        if invocation.detach:
            say(box.id)
            undo.pop_all()
            return 0
        if keep:
            complain(f"keeping sandbox {box.id}")
            undo.pop_all()
        status = attaching.attach(process, invocation)
        if status:
            denied = process.wait(max_output_bytes=0).denials
            denials.report(denied, lambda rules: f"add --allow {' --allow '.join(rules)}")
        return status
