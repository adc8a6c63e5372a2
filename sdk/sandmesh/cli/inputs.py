"""Reads the command line's input from files, standard input and prompts."""

import getpass
import io
import os
import re
import sys

from sandmesh._text import decode_saved
from sandmesh.cli import values
from sandmesh.errors import InvalidArgumentError
from sandmesh.records import NetworkPolicy

# Far above what the API takes, and it keeps `--env-file /dev/zero` from filling memory.
MAX_FILE_BYTES = 4 << 20

# python-dotenv takes any word for a name, so `TOKEN:abc` would be skipped as an unset variable.
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


def read_bytes(path: str) -> bytes:
    """Reads a file, or standard input for `-`, up to `MAX_FILE_BYTES`."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidArgumentError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def read_text(path: str) -> str:
    try:
        return decode_saved(read_bytes(path))
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def read_env_file(path: str) -> dict[str, str]:
    try:
        return parse_env(decode_saved(read_bytes(path)))
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def parse_env(text: str) -> dict[str, str]:
    """Parses a `.env` file: `NAME=VALUE`, quotes, `export` and comments. Nothing is expanded."""
    # `dotenv_values` would skip a bad line with only a warning.
    from dotenv.parser import parse_stream

    items = []
    for name, value, source, failed in parse_stream(io.StringIO(text)):
        if failed or (name and not _NAME.fullmatch(name)):
            # An entry starts with the blank lines before it. It may hold a credential.
            blank = source.string.removesuffix(source.string.lstrip())
            line = source.line + blank.count("\n")
            raise ValueError(f"line {line} is not NAME=VALUE, or its quotes do not match")
        if name:
            items.append(name if value is None else f"{name}={value}")
    return values.variables(items)


def read_policy(path: str) -> NetworkPolicy:
    from sandmesh._convert import to_record
    from sandmesh.policy import RuleError, read_policy_file

    try:
        return to_record(NetworkPolicy, read_policy_file(read_bytes(path)))
    except RuleError as error:
        raise InvalidArgumentError(f"{path}: {error}", reason="INVALID_RULE") from None


def read_build_secret(option: str) -> tuple[str, bytes]:
    """Reads `id=ID[,src=FILE|,env=NAME]`. With neither, it is the variable or file `ID`."""
    parts = [part.partition("=") for part in option.split(",")]
    given = {key.strip().lower().replace("source", "src"): value for key, _, value in parts}
    kind = given.pop("type", None)
    name, source, variable = (given.pop(key, "") for key in ("id", "src", "env"))
    if not name or given or kind not in (None, "file", "env") or (source and variable):
        # It is not quoted, since a common mistake is to put the value in it.
        raise InvalidArgumentError("give --secret as id=ID,src=FILE or id=ID,env=NAME")
    if not (kind or source) and (name in os.environ or not os.path.exists(name)):
        kind = "env"
    variable = variable or (source or name if kind == "env" else "")
    if not variable:
        return name, read_bytes(os.path.expanduser(source or name))
    if variable not in os.environ:
        raise InvalidArgumentError(f"the variable for the secret {name!r} is not set")
    return name, os.fsencode(os.environ[variable])


def read_hidden(what: str, path: str | None = None, *, confirm: bool = False) -> str:
    """Reads a password or secret from a file, a pipe or a prompt, and never from an argument."""
    if path is None and sys.stdin.isatty():
        try:
            value = getpass.getpass(f"{what}: ")
            if confirm and getpass.getpass("Again: ") != value:
                raise InvalidArgumentError("the two differ")
        except EOFError:
            value = ""
    else:
        try:
            value = decode_saved(read_bytes(path or "-")).rstrip("\n")
        except ValueError as error:
            raise InvalidArgumentError(f"{path or 'standard input'}: {error}") from None
    if not value:
        raise InvalidArgumentError(f"the {what.lower()} is empty")
    return value
