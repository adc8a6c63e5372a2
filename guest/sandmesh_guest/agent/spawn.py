"""Starts a command without forking the interpreter, which is slow under emulation.

glibc's `posix_spawn` can join a cgroup, but cannot change user. It can, though, reset the
effective ids to the real ones. So the agent takes the user's real ids for the length of the call.
"""

import ctypes
import errno
import os
import struct
import termios
from contextlib import ExitStack
from fcntl import ioctl
from typing import NamedTuple

from sandmesh_guest.agent import accounts
from sandmesh_guest.agent.identity import Identity
from sandmesh_guest.agent.linux import libc, read_file
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.v1 import agent_pb2 as wire

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_RESETIDS_SETSID_SETCGROUP = 0x01 | 0x80 | 0x100
# Large enough for `posix_spawnattr_t` or `posix_spawn_file_actions_t`.
_Opaque = ctypes.c_uint64 * 64
_IUTF8 = 0o40000


class Child(NamedTuple):
    """A spawned command, and the agent's ends of its pipes or terminal."""

    pid: int
    user: str
    cwd: str
    # The agent's ends, none of which blocks: stdout, then stderr unless it is a terminal.
    outputs: list[int]
    input: int | None
    # The command's end of its terminal, held so that the terminal lasts as long as the command.
    terminal: int | None


def set_terminal_size(descriptor: int, size: wire.TerminalSize) -> None:
    ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))


def spawn(start: wire.Start, defaults: Identity, cgroup: int) -> Child:
    user = start.user or defaults.user or "root"
    account = accounts.resolve(user, read_file("/etc/passwd"), read_file("/etc/group"))
    env = {"PATH": _DEFAULT_PATH, "HOME": account.home}
    env["USER"] = env["LOGNAME"] = account.name
    if account.shell:
        env["SHELL"] = account.shell
    if start.HasField("terminal"):
        env["TERM"] = "xterm-256color"
    env.update(defaults.env)
    env.update(start.env)
    home = account.home if os.path.isdir(account.home) else "/"
    cwd = os.path.join("/", defaults.cwd or home, start.cwd).rstrip("/") or "/"

    with ExitStack() as always, ExitStack() as on_failure:
        actions = _Opaque()
        libc.posix_spawn_file_actions_init(actions)
        always.callback(libc.posix_spawn_file_actions_destroy, actions)
        if start.HasField("terminal"):
            ends = _open_terminal(start.terminal, account, actions, on_failure)
        else:
            ends = _open_pipes(start.stdin, account, actions, always, on_failure)
        os.setgroups(account.groups)
        always.callback(os.setresgid, 0, 0, 0)
        os.setresgid(account.gid, 0, 0)
        always.callback(os.setresuid, 0, 0, 0)
        os.setresuid(account.uid, 0, 0)
        _check_directory(cwd, account)
        libc.posix_spawn_file_actions_addchdir_np(actions, cwd.encode())
        program = _find_program(start.argv[0], env["PATH"], cwd)
        pid = _execute(program, list(start.argv), env, actions, cgroup)
        on_failure.pop_all()
    return Child(pid, user, cwd, *ends)


def _open_terminal(
    size: wire.TerminalSize, account: accounts.Account, actions: object, on_failure: ExitStack
) -> tuple[list[int], int | None, int | None]:
    ours, theirs = os.openpty()
    on_failure.callback(os.close, ours)
    on_failure.callback(os.close, theirs)
    os.set_blocking(ours, False)
    os.fchown(theirs, account.uid, -1)
    set_terminal_size(ours, size)
    modes = termios.tcgetattr(theirs)
    modes[0] |= _IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    # Opened by name in the new session, so that it becomes the controlling terminal.
    libc.posix_spawn_file_actions_addopen(actions, 0, os.ttyname(theirs).encode(), os.O_RDWR, 0)
    for target in (1, 2):
        libc.posix_spawn_file_actions_adddup2(actions, 0, target)
    writing = os.dup(ours)
    on_failure.callback(os.close, writing)
    return [ours], writing, theirs


def _open_pipes(
    stdin: bool,
    account: accounts.Account,
    actions: object,
    always: ExitStack,
    on_failure: ExitStack,
) -> tuple[list[int], int | None, int | None]:
    def pipe(target: int) -> int:
        reading, writing = os.pipe()
        ours, theirs = (reading, writing) if target else (writing, reading)
        on_failure.callback(os.close, ours)
        always.callback(os.close, theirs)
        os.set_blocking(ours, False)
        # Otherwise the user could not open /dev/stdout.
        os.fchown(theirs, account.uid, account.gid)
        libc.posix_spawn_file_actions_adddup2(actions, theirs, target)
        return ours

    if not stdin:
        libc.posix_spawn_file_actions_addopen(actions, 0, b"/dev/null", os.O_RDONLY, 0)
    return [pipe(1), pipe(2)], pipe(0) if stdin else None, None


def _check_directory(cwd: str, account: accounts.Account) -> None:
    if not os.path.isdir(cwd):
        problem = "is not a directory" if os.path.exists(cwd) else "does not exist"
    elif not os.access(cwd, os.X_OK):
        problem = f"is closed to user {account.name!r}"
    else:
        return
    raise Refusal(wire.Failure.KIND_BAD_DIRECTORY, f"working directory {cwd!r} {problem}")


def _find_program(name: str, search_path: str, cwd: str) -> str:
    folders = [""] if "/" in name else search_path.split(":")
    paths = [os.path.join(cwd, folder, name) for folder in folders]
    for path in paths:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    if any(map(os.path.exists, paths)):
        problem = "cannot be run: permission denied"
    else:
        problem = "was not found" if "/" in name else "was not found on the PATH"
    raise Refusal(wire.Failure.KIND_BAD_PROGRAM, f"program {name[:500]!r} {problem}")


def _execute(
    program: str, argv: list[str], env: dict[str, str], actions: object, cgroup: int
) -> int:
    attributes, pid = _Opaque(), ctypes.c_int()
    libc.posix_spawnattr_init(attributes)
    libc.posix_spawnattr_setflags(attributes, _RESETIDS_SETSID_SETCGROUP)
    libc.posix_spawnattr_setcgroup_np(attributes, cgroup)
    variables = [f"{name}={value}" for name, value in env.items()]
    code = libc.posix_spawn(
        ctypes.byref(pid),
        program.encode(),
        actions,
        attributes,
        _strings(argv),
        _strings(variables),
    )
    if code in (errno.EAGAIN, errno.ENOMEM):
        raise Refusal(
            wire.Failure.KIND_BUSY, "the sandbox is out of processes or memory; kill a command"
        )
    if code:
        cause = "its interpreter was not found" if code == errno.ENOENT else os.strerror(code)
        raise Refusal(wire.Failure.KIND_BAD_PROGRAM, f"program {argv[0]!r} cannot be run: {cause}")
    return pid.value


def _strings(texts: list[str]) -> object:
    # ctypes makes a type for each length, so lengths are rounded up. The rest are null.
    return (ctypes.c_char_p * (len(texts) + 1 | 63))(*map(str.encode, texts))
