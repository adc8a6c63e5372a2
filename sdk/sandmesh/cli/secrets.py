"""`sandmesh secret`: manages secrets and their attachments.

A value is never an argument, which other users and the shell's history would see.
"""

from collections.abc import Callable, Sequence
from typing import Annotated

from typer import Argument, Option

from sandmesh.cli import inputs, options, values
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.options import Keywords
from sandmesh.cli.printing import age, print_json, show, show_table
from sandmesh.errors import ConflictError, NotFoundError
from sandmesh.records import InlineSecret, SecretAttachment

# Each lost attempt is another editor's success, so this many can edit at once.
MAX_EDIT_ATTEMPTS = 32

Attachments = Sequence[SecretAttachment]

secret_command = new_group()

_HOSTS = Option("--host", metavar="HOST", help="Where it may go: name, *.name or name:port.")
Source = Annotated[
    str | None,
    Option("--from-file", metavar="FILE", help="Otherwise it is standard input, or a prompt."),
]


@secret_command.command("create")
def create_secret(
    name: options.Name,
    hosts: Annotated[list[str], _HOSTS],
    source: Source = None,
    header: Annotated[str | None, Option(metavar="NAME", help="Authorization by default.")] = None,
    form: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="bearer (default), basic or raw.")
    ] = None,
    username: Annotated[str | None, Option(metavar="NAME", help="For the basic format.")] = None,
    sandbox: Annotated[
        str | None,
        Option("--sandbox", metavar="SANDBOX", help="Attach it to this alone. It ends with it."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Store a secret, for `create --secret`."""
    header_options: Keywords = {"header": header, "format": form, "username": username}
    if sandbox is not None:
        inline = InlineSecret(inputs.read_hidden("Value", source), hosts, **header_options)
        _attach(sandbox, [SecretAttachment(name, inline=inline)], as_json)
        return
    with connect() as client:
        value = inputs.read_hidden("Value", source)
        secret = client.secrets.create(name, value, hosts=hosts, **header_options)
    show(secret, as_json, secret.name)


@secret_command.command("rotate")
def rotate_secret(
    name: options.Name,
    hosts: Annotated[list[str] | None, _HOSTS] = None,
    source: Source = None,
    as_json: options.Json = False,
) -> None:
    """Replace a value, in every sandbox that has it."""
    with connect() as client:
        secret = client.secrets.rotate(name, inputs.read_hidden("Value", source), hosts=hosts)
    show(secret, as_json, secret.name)


@secret_command.command("attach")
def attach_secrets(
    sandbox: options.SandboxArgument,
    uses: Annotated[list[str], Argument(metavar="NAME[,env=VAR][,path=/PREFIX][,method=GET]...")],
    as_json: options.Json = False,
) -> None:
    """Have the proxy add secrets to a sandbox's requests."""
    _attach(sandbox, values.secret_attachments(uses), as_json)


def _attach(sandbox: str, added: Attachments, as_json: bool) -> None:
    names = {use.secret for use in added}
    attached = _edit(sandbox, lambda old: [*(u for u in old if u.secret not in names), *added])
    show(attached, as_json, *(use.secret for use in added))


@secret_command.command("detach")
def detach_secrets(
    sandbox: options.SandboxArgument, names: options.Names, as_json: options.Json = False
) -> None:
    """Stop adding secrets to a sandbox's requests."""

    def without(old: Attachments) -> Attachments:
        if missing := set(names) - {use.secret for use in old}:
            raise NotFoundError(f"sandbox {sandbox} has no secret {min(missing)!r}")
        return [use for use in old if use.secret not in names]

    show(_edit(sandbox, without), as_json, *names)


def _edit(sandbox: str, change: Callable[[Attachments], Attachments]) -> Attachments:
    """Applies `change` to a sandbox's secrets, and retries if another change came first."""
    attempts_left = MAX_EDIT_ATTEMPTS
    with connect() as client:
        while True:
            box = client.get(sandbox)
            attempts_left -= 1
            try:
                box.set_secrets(change(box.info.secrets), etag=box.info.etag)
            except ConflictError as error:
                if error.reason != "ETAG_MISMATCH" or not attempts_left:
                    raise
            else:
                return box.info.secrets


@secret_command.command("ls")
def list_secrets(as_json: options.Json = False) -> None:
    """List secrets, without their values."""
    with connect() as client:
        secrets = client.secrets.list()
    show_table(
        secrets,
        as_json,
        {
            "NAME": lambda secret: secret.name,
            "HOSTS": lambda secret: secret.hosts,
            "HEADER": lambda secret: secret.header,
            "FORMAT": lambda secret: secret.format,
            "VERSION": lambda secret: secret.version,
            "UPDATED": lambda secret: age(secret.update_time),
        },
    )


@secret_command.command("inspect")
def inspect_secret(name: options.Name, as_json: options.Json = True) -> None:
    """Print a secret as JSON, without its value."""
    with connect() as client:
        print_json(client.secrets.get(name))


@secret_command.command("rm")
def delete_secrets(names: options.Names) -> int:
    """Delete secrets that are attached to no sandbox."""
    return for_each(names, lambda client, name: client.secrets.delete(name))
