"""Reads `RUN`: its command or here-documents, its mounts and its network."""

import csv
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sandmesh.dockerignore import clean
from sandmesh_common.dockerfile.lines import join_markers
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_common.dockerfile.scope import Origin, Scope

# Each takes several commands in the guest, and a cache takes an entry on the worker.
MAX_MOUNTS = 128

_ALIASES = {"src": "source", "dst": "target", "destination": "target"}
_ALIASES |= {"readonly": "ro", "readwrite": "rw"}
_VALUES = ("type", "target", "source", "from", "id", "env")
_ANY_MOUNT = (*_VALUES, "ro", "rw")
_OWNED = ("mode", "uid", "gid")
_OPTIONS = {
    "bind": _ANY_MOUNT,
    "cache": (*_ANY_MOUNT, *_OWNED, "sharing"),
    "tmpfs": (*_ANY_MOUNT, "size"),
    "secret": (*_ANY_MOUNT, *_OWNED, "required"),
    "ssh": (*_ANY_MOUNT, *_OWNED, "required"),
}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([kmgtp]?)i?b?")
# Where a here-document with a `#!` line is run from.
_SCRIPTS = "/dev/pipes"


@dataclass(frozen=True)
class Mount:
    """Something that is at `target` for one command only."""

    # `bind`, `cache`, `tmpfs`, `secret` or `script`.
    kind: str
    # Empty for a secret that is only a variable.
    target: str
    read_only: bool = True
    # What a bind mount shows, or a cache begins with: a path in `origin`, or else in the context.
    source: str = ""
    origin: Origin | None = None
    # Of a cache or a secret.
    id: str = ""
    # The variable that holds a secret.
    env: str = ""
    mode: int = 0o755
    owner: tuple[int, int] = (0, 0)
    size_bytes: int = 0
    script: str = ""


@dataclass(frozen=True)
class Run:
    """A command, and all that it runs with."""

    argv: tuple[str, ...]
    env: dict[str, str]
    user: str
    cwd: str
    mounts: tuple[Mount, ...] = ()
    offline: bool = False


def read_run(instruction: Instruction, scope: Scope, secret_ids: Collection[str]) -> Run:
    if len(instruction.flags.get("mount", ())) > MAX_MOUNTS:
        raise ValueError(f"it has more than {MAX_MOUNTS} mounts")
    written = [_fields(text) for text in instruction.flags.get("mount", ())]
    origins = [
        scope.origin(instruction, each["from"]) if each.get("from") else None for each in written
    ]
    network = _choice(instruction.flag("network"), "--network", ("default", "none", "host"))
    # A step is root in a VM of its own, so it has all that `insecure` would grant.
    _choice(instruction.flag("security"), "--security", ("sandbox", "insecure"))
    if any(_is_on(_fields(text), "required") for text in instruction.flags.get("device", ())):
        raise ValueError("a build's VM has no devices to give to --device")
    argv, mounts = _command(instruction, scope)
    for fields, origin in zip(written, origins, strict=True):
        options = {key: scope.expand(instruction, value) for key, value in fields.items()}
        if mount := _mount(options, origin, scope, secret_ids):
            mounts.append(mount)
    env, config = scope.variables.values, scope.config
    scope.variables.work.spend_on_entries(len(env))
    return Run(argv, dict(env), config.user, config.cwd, tuple(mounts), network == "none")


def _command(instruction: Instruction, scope: Scope) -> tuple[tuple[str, ...], list[Mount]]:
    if not instruction.documents:
        return scope.command(instruction), []
    text, first = instruction.arguments[0], instruction.documents[0]
    if join_markers(text) != first.marker:
        return scope.in_shell(instruction.with_documents(text)), []
    if not first.content.startswith("#!"):
        return scope.in_shell(first.content), []
    path = f"{_SCRIPTS}/{re.sub(r'[^A-Za-z0-9_.-]', '_', first.name).lstrip('.') or 'script'}"
    return scope.in_shell(path), [Mount("script", path, script=first.content)]


def _fields(text: str) -> dict[str, str]:
    try:
        parts = [field.partition("=") for field in next(csv.reader([text], strict=True))]
    except csv.Error as error:
        raise ValueError(f"a flag's options are not valid: {error}") from None
    fields = {}
    for written, equals, value in parts:
        key = _ALIASES.get(written.lower(), written.lower())
        if not equals and key in _VALUES:
            raise ValueError(f"give {key} as {key}=VALUE")
        fields[key] = value if equals else "true"
    return fields


def _mount(
    options: Mapping[str, str], origin: Origin | None, scope: Scope, secret_ids: Collection[str]
) -> Mount | None:
    """Returns nothing for an optional mount that the build cannot provide."""
    kind = _choice(options.get("type", "").lower(), "a mount's type", tuple(_OPTIONS))
    if unknown := [key for key in options if key not in _OPTIONS[kind]]:
        raise ValueError(f"a {kind} mount has no option {unknown[0][:40]!r}")
    _choice(options.get("sharing", "").lower(), "sharing", ("shared", "private", "locked"))
    owner = _number(options, "uid", 10, 0), _number(options, "gid", 10, 0)
    target, source = options.get("target", ""), options.get("source", "")
    if kind == "ssh":
        if _is_on(options, "required"):
            raise ValueError("a build has no SSH agent; pass a key with --mount=type=secret")
        return None
    if kind == "secret":
        secret, env = options.get("id") or source or posixpath.basename(target), options.get("env")
        if not secret or (env is not None and (not env or "=" in env)):
            raise ValueError("a secret mount needs an id, and env= needs a variable's name")
        if not target and not env:
            target = f"/run/secrets/{posixpath.basename(secret)}"
        mode, path = _number(options, "mode", 8, 0o400), target and _target(target, scope)
        if secret not in secret_ids and _is_on(options, "required"):
            raise ValueError(f"the secret {secret[:80]!r} is required; give it with --secret")
        mount = Mount(kind, path, id=secret, env=env or "", mode=mode, owner=owner)
        return mount if secret in secret_ids else None
    writable = _is_on(options, "rw") if "rw" in options else kind != "bind"
    return Mount(
        kind,
        _target(target, scope),
        read_only=_is_on(options, "ro") if "ro" in options else not writable,
        source=clean(source),
        origin=origin,
        id=options.get("id") or posixpath.normpath(target),
        mode=_number(options, "mode", 8, 0o755),
        owner=owner,
        size_bytes=_size(options.get("size", "0")),
    )


def _target(written: str, scope: Scope) -> str:
    target = scope.absolute(written)
    # The worker reaches the guest's tools through /proc.
    if target in ("/", "/dev") or f"{target}/".startswith("/proc/"):
        raise ValueError(f"a mount needs a target other than {target[:80]!r}")
    return target


def _choice(value: str, what: str, choices: tuple[str, ...]) -> str:
    """Checks `value`. The first choice is the default."""
    if value and value not in choices:
        raise ValueError(f"{what} is one of {', '.join(choices)}, not {value[:40]!r}")
    return value or choices[0]


def _is_on(options: Mapping[str, str], key: str) -> bool:
    value = options.get(key, "false").lower()
    if value not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"{key} is true or false")
    return value in ("true", "t", "1")


def _number(options: Mapping[str, str], key: str, base: int, default: int) -> int:
    if key not in options:
        return default
    if not re.fullmatch(r"0*[0-7]{1,4}" if base == 8 else r"[0-9]{1,10}", options[key]):
        raise ValueError(f"a mount's {key} is not {'an octal' if base == 8 else 'a'} number")
    return int(options[key], base)


def _size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.lower())):
        raise ValueError("a mount's size is not a size, such as 64m")
    return int(float(found[1]) * (1 << 10 * " kmgtp".index(found[2] or " ")))
