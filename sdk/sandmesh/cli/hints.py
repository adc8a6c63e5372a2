"""The next step after a mistake that comes from knowing Docker, E2B or ssh."""

import re
import shlex
from collections.abc import Sequence


def _by_word(table: dict[str, str]) -> dict[str, str]:
    return {word: advice for words, advice in table.items() for word in words.split()}


_PORTS = "`port-forward SANDBOX PORT` or `preview SANDBOX PORT` reaches a server in a sandbox"
_NO_MOUNTS = "nothing is mounted from the host; `cp` copies files in and out"
_NETWORK = "the network is closed but for `--allow HOST` or `--allow-public`; see also `egress`"
_IMAGES = "`create --image IMAGE` or `run --image IMAGE` starts from an image, and pulls it"

COMMANDS = _by_word(
    {
        "stop": "`suspend` stores a sandbox on disk, `pause` freezes it, and `rm` deletes it",
        "start": "`wake` runs a parked sandbox again, and `create` makes a new one",
        "new spawn": "`create` makes a sandbox",
        "remove destroy": "`rm` deletes a sandbox",
        "ssh connect attach": "`shell SANDBOX` opens a shell, and `logs -f` follows a command",
        "scp rsync copy upload download": "`cp` copies files, to or from SANDBOX:PATH",
        "sandbox sbx container": "leave that word out, as in `sandmesh ls` or `sandmesh create`",
        "image images templates": "`template ls` lists what sandboxes start from",
        "pull": _IMAGES,
        "build": "`template build NAME FOLDER` builds a Dockerfile",
        "rmi": "`template rm` deletes a template",
        "commit checkpoint save": "`snapshot create SANDBOX` saves a sandbox",
        "restore": "`rollback` returns to a snapshot, and `create --snapshot` starts from one",
        "top": "`ps SANDBOX` lists its commands, and `stats` shows what it uses",
        "port expose": _PORTS,
        "rename": "`update SANDBOX --alias NAME` renames a sandbox",
        "network": _NETWORK,
        "volume": _NO_MOUNTS,
        "auth": "see `login`, `logout` and `whoami`",
        "info system": "see `status`, `df` and `prune`",
    }
)
_LAUNCH_OPTIONS = _by_word(
    {
        "-p -P --publish --expose": _PORTS,
        "-v --volume --mount": _NO_MOUNTS,
        "--network --net": _NETWORK,
        "--privileged --cap-add": "a sandbox is a whole machine; run commands with `-u root`",
        "--entrypoint": "give the program as the command; an image's entrypoint is not run",
        "--metadata": "use `--label KEY=VALUE`",
    }
)
_OPTIONS = {
    "run": _LAUNCH_OPTIONS,
    "create": _LAUNCH_OPTIONS
    | _by_word(
        {
            "-i -t -d --rm": "`create` only makes a sandbox; `run` and `exec` run a command",
            "-u --user -w --workdir": "give that to each `exec`",
            "--timeout": "`--ttl` deletes it after a time, and `--idle-timeout` parks it",
        }
    ),
    "exec": {"--privileged": _LAUNCH_OPTIONS["--privileged"]},
    "shell": _by_word(
        {"-i -t": "it has a terminal already", "-L -p": _PORTS, "-l": "`-u USER` chooses the user"}
    ),
    "cp": _by_word({"-r -R -a -p --recursive --archive": "it copies directories and modes anyway"}),
    "logs": _by_word({"-n --tail": "pipe it to `tail`, or start at a byte with `--offset`"}),
}
# By the command, and a part of the parser's message.
_USAGE = {
    ("ps", "Missing argument"): "`ps SANDBOX` lists a sandbox's commands; `ls` lists sandboxes",
    ("kill", "Missing argument"): "`kill` ends a command from `ps`; `rm SANDBOX` deletes a sandbox",
    ("exec", "Missing argument 'COMMAND"): "`shell SANDBOX` opens a shell",
    ("shell", "unexpected extra"): "give one command line with `-c`, or use `exec`",
    ("run", "Missing argument"): "for a shell, use `run -it bash`",
    ("create", "unexpected extra"): "`run --template NAME COMMAND` also runs a command",
    ("cp", "unexpected extra"): "it takes one source; copy a directory, with `--exclude` for less",
    ("preview", "[PORT]"): "give only the sandbox's port; `port-forward` maps one",
}
_SHELL_SYNTAX = re.compile(r"[\s|&;<>$*=]")
_BUILT_INS = ("cd", "export", "source", ".", "ulimit", "umask", "exit")
_IMAGE = re.compile(
    r"[a-z0-9][\w./-]*[:@][\w.:-]+|[a-z0-9-]+(\.[a-z0-9-]+)+/[\w./-]+"
    r"|alpine|busybox|debian|fedora|ubuntu",
    re.ASCII,
)


def after_usage_error(command: str, message: str, option: str | None) -> str | None:
    """Advice for arguments that did not parse. `option` is the unknown one, if that was why."""
    if option:
        return _OPTIONS.get(command, {}).get(option)
    found = (text for (name, part), text in _USAGE.items() if name == command and part in message)
    return next(found, None)


def after_missing_program(argv: Sequence[str], *, may_be_image: bool) -> str | None:
    """Advice for a command whose first word is no program in the sandbox."""
    program, *rest = argv
    if program in _BUILT_INS or _SHELL_SYNTAX.search(program):
        line = " ".join([program, *map(shlex.quote, rest)])
        return f"no shell is involved; for one, write: sh -c {shlex.quote(line)}"
    if program == "sudo":
        return "to run a command as root, give `-u root`"
    if may_be_image and _IMAGE.fullmatch(program):
        return f"to start from that image, write: sandmesh run --image {program} -- COMMAND"
    if may_be_image and rest and "/" not in program:
        return "if that is an image or a template, give it with `--image` or `--template`"
    return None


def after_missing_sandbox(arguments: Sequence[str], message: str) -> str | None:
    """Advice for a sandbox that was named as ssh names a host."""
    names = (argument.partition(":")[0] for argument in arguments)
    if any("@" in name and name in message for name in names):
        return "name the sandbox alone, and the user with `-u USER`"
    return None
