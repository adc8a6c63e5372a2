"""The command `quota`."""

from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from sandmesh.cli import options
from sandmesh.cli.access import connect, connect_as_user
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.options import Keywords
from sandmesh.cli.printing import print_json, show_table
from sandmesh.records import Quota, QuotaAmounts

quota_command = new_group()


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
    limits: Annotated[
        list[str],
        Argument(metavar="NAME=LIMIT...", help="`none` removes one, or restores its default."),
    ],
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
