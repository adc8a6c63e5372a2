"""`sandmesh mcp`: parses the operator's options and starts the MCP server."""

import asyncio
import os
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import BadParameter, Option

from sandmesh.cli import options, values
from sandmesh.cli.access import connect_async
from sandmesh.cli.dispatch import EXIT_FAILURE, EXIT_SIGNAL_OFFSET
from sandmesh.cli.options import Keywords, duration_option, including, size_option
from sandmesh.cli.printing import complain
from sandmesh.errors import ConfigurationError, InvalidArgumentError, SandmeshError
from sandmesh.mcp import limits

if TYPE_CHECKING:
    from sandmesh import AsyncClient
    from sandmesh.mcp.tools import Context


@including(
    image=options.image_options, env=options.environment_options, network=options.policy_options
)
def mcp_command(
    *,
    network: Keywords,
    secret: options.SecretAttachments = None,
    template: Annotated[
        str | None, Option(metavar="NAME", help="A name or digest; base by default.")
    ] = None,
    image: Keywords,
    label: options.Labels = None,
    env: dict[str, str],
    vcpus: Annotated[int | None, Option(metavar="N", help="Virtual CPUs.")] = None,
    memory: Annotated[int | None, size_option("--memory", "-m", help="Such as 512m or 2g.")] = None,
    disk: Annotated[int | None, size_option(help="The writable disk.")] = None,
    require_kvm: Annotated[bool, Option("--require-kvm", help="Refuse emulation.")] = False,
    ttl: Annotated[
        float | None,
        duration_option(help="How long a sandbox or checkpoint lasts; 24h by default."),
    ] = None,
    max_sandboxes: Annotated[
        int, Option(min=1, metavar="N", help="How many may exist at once.")
    ] = limits.DEFAULT_SANDBOXES,
    max_checkpoints: Annotated[
        int, Option(min=0, metavar="N", help="How many checkpoints may exist at once.")
    ] = limits.DEFAULT_CHECKPOINTS,
    answer_within: Annotated[
        float | None,
        duration_option(help="Answer a long call after this, and let it go on; 50s by default."),
    ] = None,
    max_timeout: Annotated[
        float | None, duration_option(help="The longest that a command may run; 10m by default.")
    ] = None,
    max_output: Annotated[
        int,
        Option(
            min=limits.MIN_OUTPUT_BYTES,
            max=limits.MAX_OUTPUT_BYTES,
            metavar="BYTES",
            help="The most of an output or a file in one answer.",
        ),
    ] = limits.DEFAULT_OUTPUT_BYTES,
) -> None:
    """The options hold for every sandbox, and no tool can change them. With no rule and no
    --policy, the network is closed."""
    if 0 in (ttl, max_timeout, answer_within):
        raise BadParameter("--ttl, --max-timeout and --answer-within must be longer than 0")
    if image and template:
        raise BadParameter("give --template or --image, not both")
    try:
        import sandmesh.mcp.server  # noqa: F401
    except ImportError as error:
        raise ConfigurationError(
            f"`mcp` needs version 2 of the mcp package ({error});"
            " install Sandmesh again with its [mcp] extra"
        ) from None
    _check_rules(network)
    lifetime = ttl or limits.DEFAULT_TTL_SECONDS
    create = {
        "template": template,
        **image,
        "labels": values.labels(label),
        "env": env,
        "vcpus": vcpus,
        "memory_mib": memory,
        "disk_mib": disk,
        "secrets": values.secret_attachments(secret),
        "ttl": lifetime,
        "require_kvm": require_kvm,
        # Not the project's default policy, which the operator may never have seen.
        **(network or {"allow": []}),
    }

    def context_for(client: "AsyncClient") -> "Context":
        from sandmesh.mcp.calls import Calls
        from sandmesh.mcp.checkpoints import Checkpoints
        from sandmesh.mcp.sandboxes import Sandboxes
        from sandmesh.mcp.tools import Context

        server_id = secrets.token_hex(8)
        return Context(
            Sandboxes(client, server_id, max_sandboxes, create),
            Checkpoints(client, server_id, max_checkpoints, lifetime),
            Calls(answer_within or limits.DEFAULT_ANSWER_SECONDS),
            max_output,
            max_timeout or limits.DEFAULT_MAX_COMMAND_SECONDS,
        )

    asyncio.run(_serve(context_for))


def _check_rules(network: Keywords) -> None:
    """Validates the rules at startup, since only the model would see an error at a create."""
    from sandmesh._requests import network_policy
    from sandmesh.policy import RuleError, compile_policy

    given = (network.get(name) for name in ("policy", "allow", "deny", "rules", "allow_public"))
    try:
        if policy := network_policy(*given):
            compile_policy(policy)
    except RuleError as error:
        raise InvalidArgumentError(str(error), reason="INVALID_RULE") from None


async def _serve(context_for: Callable[["AsyncClient"], "Context"]) -> NoReturn:
    from sandmesh.mcp.server import serve

    async with connect_async() as client:
        await client.identity()
        try:
            number = await serve(context_for(client))
            status = EXIT_SIGNAL_OFFSET + number if number else 0
        except SandmeshError as error:
            complain(str(error))
            status = EXIT_FAILURE
    # An ordinary exit would wait for the thread that reads standard input, which cannot be ended.
    os._exit(status)
