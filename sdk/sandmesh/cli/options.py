"""Options that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sandmesh.cli import inputs, values

Command = Callable[..., Any]
Keywords = dict[str, Any]


def duration_option(*names: str, help: str) -> Any:
    return Option(*names, parser=values.duration, metavar="DURATION", help=help)


def size_option(*names: str, help: str) -> Any:
    return Option(*names, parser=values.mebibytes, metavar="SIZE", help=help)


SandboxArgument = Annotated[str, Argument(metavar="SANDBOX", help="An id or alias.")]
SandboxArguments = Annotated[list[str], Argument(metavar="SANDBOX...", help="Ids or aliases.")]
Name = Annotated[str, Argument(metavar="NAME")]
Names = Annotated[list[str], Argument(metavar="NAME...")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only ids.")]
Alias = Annotated[
    str | None, Option("--alias", "--name", metavar="NAME", help="Usable in place of the id.")
]
Labels = Annotated[
    list[str] | None, Option("--label", "-l", metavar="KEY=VALUE", help="Set a label.")
]
Annotations = Annotated[
    list[str] | None, Option("--annotation", metavar="KEY=VALUE", help="As a label, of any text.")
]
LabelFilter = Annotated[
    list[str] | None, Option("--label", "-l", metavar="KEY[=VALUE]", help="Only with this label.")
]
CapacityTimeout = Annotated[float | None, duration_option(help="Wait this long for room.")]
IdleTimeout = Annotated[float | None, duration_option(help="How long counts as idle.")]
IdleAction = Annotated[
    str | None, Option(metavar="ACTION", help="When idle: suspend, pause, delete or none.")
]
WakeOnUse = Annotated[
    bool | None, Option("--wake-on-use/--no-wake-on-use", help="Whether a command wakes it.")
]
Ttl = Annotated[float | None, duration_option(help="Delete it after this long.")]
RunTimeout = Annotated[float | None, duration_option(help="Suspend it after running this long.")]
DiskOnly = Annotated[bool, Option("--disk-only", help="Leave the memory out.")]
SecretAttachments = Annotated[
    list[str] | None,
    Option(
        "--secret",
        metavar="NAME[,env=VAR][,path=/PREFIX][,method=GET]",
        help="Have the proxy add this secret to requests. VAR gets a placeholder.",
    ),
]


def including(**groups: Command) -> Callable[[Command], Command]:
    """Adds groups of shared options to a command.

    Each keyword names a parameter of the command, and gives a function. The function's parameters
    replace that one as options, and the command receives the function's result.
    """

    def decorate(command: Command) -> Command:
        shared = {name: inspect.signature(group).parameters for name, group in groups.items()}
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for parameter in (shared[name].values() if name in shared else [own])
        ]

        @functools.wraps(command)
        def combined(**arguments: Any) -> Any:
            results = {
                name: groups[name](**{option: arguments.pop(option) for option in options})
                for name, options in shared.items()
            }
            return command(**arguments, **results)

        combined.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        combined.__annotations__ = {each.name: each.annotation for each in parameters}
        return combined

    return decorate


def environment_options(
    env: Annotated[
        list[str] | None,
        Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass on your own."),
    ] = None,
    env_file: Annotated[
        list[str] | None, Option(metavar="FILE", help="Read NAME=VALUE lines.")
    ] = None,
) -> dict[str, str]:
    """Declares `--env` and `--env-file`, and returns the merged variables."""
    merged: dict[str, str] = {}
    for path in env_file or ():
        merged |= inputs.read_env_file(path)
    return merged | values.variables(env)


def image_options(
    image: Annotated[
        str | None, Option(metavar="REFERENCE", help="An image in a registry. Built on first use.")
    ] = None,
    refresh: Annotated[bool, Option("--refresh", help="Look the image's tag up again.")] = False,
    username: Annotated[
        str | None, Option(metavar="NAME", help="Log in to its registry. Asks for the password.")
    ] = None,
    password_file: Annotated[
        str | None, Option(metavar="FILE", help="Read the password from here; - for stdin.")
    ] = None,
) -> Keywords:
    """Declares `--image` and how to pull it, and returns them for `Client.create`."""
    if password_file and username is None:
        raise BadParameter("--password-file needs --username")
    if image is None:
        if refresh or username is not None:
            raise BadParameter("--refresh and --username need --image")
        return {}
    if not image:
        raise BadParameter("--image is empty")
    if username is not None and password_file is None and not sys.stdin.isatty():
        # Standard input may be the command's, or an MCP client's.
        raise BadParameter("without a terminal, --username needs --password-file")
    login = None if username is None else (username, inputs.read_hidden("password", password_file))
    return {"image": image, "login": login, "refresh": refresh}


def rule_options(
    allow: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="Allow example.com, *.example.com, db.example.com:5432..."),
    ] = None,
    deny: Annotated[list[str] | None, Option(metavar="RULE", help="Deny. Deny wins.")] = None,
    allow_public: Annotated[
        bool, Option("--allow-public", help="Allow any public destination.")
    ] = False,
    policy_file: Annotated[
        str | None, Option(metavar="FILE", help="Read rules: one a line, or JSON.")
    ] = None,
) -> Keywords:
    """Declares the options that give network rules, and returns those that were used."""
    given = {
        "policy": inputs.read_policy(policy_file) if policy_file is not None else None,
        "allow": allow,
        "deny": deny,
        "allow_public": allow_public,
    }
    return {name: value for name, value in given.items() if value}


@including(rules=rule_options)
def policy_options(
    rules: Keywords,
    policy: Annotated[
        str | None, Option(metavar="NAME", help="Follow a named policy instead of rules.")
    ] = None,
) -> Keywords:
    """Declares `--policy` as an alternative to the options that give rules."""
    if policy is None:
        return rules
    if rules:
        raise BadParameter("give --policy or rules, not both")
    return {"policy": policy}


@dataclass(frozen=True)
class Invocation:
    """How to run a command in a sandbox, as the options of `run` and `exec` say."""

    interactive: bool = False
    tty: bool = False
    detach: bool = False
    cwd: str | None = None
    user: str | None = None
    timeout: float | None = None


Workdir = Annotated[
    str | None, Option("--workdir", "-w", metavar="DIR", help="The working directory.")
]
RunAs = Annotated[
    str | None, Option("--user", "-u", metavar="USER[:GROUP]", help="The guest user.")
]


def invocation_options(
    interactive: Annotated[
        bool, Option("--interactive", "-i", help="Pass standard input on.")
    ] = False,
    tty: Annotated[bool, Option("--tty", "-t", help="Run on a terminal.")] = False,
    detach: Annotated[
        bool, Option("--detach", "-d", help="Print an id and leave the command running.")
    ] = False,
    workdir: Workdir = None,
    user: RunAs = None,
    timeout: Annotated[
        float | None, duration_option(help="End the command after this long.")
    ] = None,
) -> Invocation:
    """Declares the options that `run` and `exec` share."""
    return Invocation(interactive, tty, detach, workdir, user, timeout)
