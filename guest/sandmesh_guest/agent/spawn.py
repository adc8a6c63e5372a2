"""Starts a command without forking the interpreter, which is slow under emulation.

glibc's `posix_spawn` can join a cgroup, but cannot change user. It can, though, reset the
effective ids to the real ones. So the agent takes the user's real ids for the length of the call.

Every call here is slow too, so what commands have in common is prepared once and cached.
"""

import ctypes
import errno
import os
import struct
import termios
from contextlib import nullcontext
from fcntl import ioctl
from functools import lru_cache
from typing import NamedTuple

from sandmesh_guest.agent import accounts, logins
from sandmesh_guest.agent.identity import Identity, Variables
from sandmesh_guest.agent.linux import libc
from sandmesh_guest.agent.process_groups import new_group
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.v1 import agent_pb2 as wire

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The mask is empty, where the agent's own blocks `SIGCHLD`.
_RESETIDS_SETSIGMASK_SETCGROUP = 0x01 | 0x08 | 0x100
_SETPGROUP, _SETSID = 0x02, 0x80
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
    # The command's ends of its outputs, held until it exits. A terminal then lasts as long as the
    # command, and the end of a pipe does not wake the agent just before the exit does.
    held: list[int]
    terminal: bool


class _Ends:
    """The descriptors that are opened for one command, as in `Child`."""

    def __init__(self) -> None:
        self.outputs: list[int] = []
        self.held: list[int] = []
        self.input: int | None = None
        # The command's end of its input.
        self.lent: int | None = None
        # What the command opens as its input, unless that is `lent`.
        self.input_path = "/dev/null"

    def open_pipes(self, stdin: bool, account: accounts.Account) -> None:
        for _ in range(2):
            ours, theirs = os.pipe()
            self.outputs.append(ours)
            self.held.append(theirs)
            _share_pipe(ours, theirs, account)
        if stdin:
            self.lent, self.input = os.pipe()
            _share_pipe(self.input, self.lent, account)

    def open_terminal(self, size: wire.TerminalSize, account: accounts.Account) -> None:
        ours, theirs = os.openpty()
        self.outputs.append(ours)
        self.held.append(theirs)
        os.set_blocking(ours, False)
        os.fchown(theirs, account.uid, -1)
        set_terminal_size(ours, size)
        modes = termios.tcgetattr(theirs)
        modes[0] |= _IUTF8
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        # Opened by name in the new session, so that it becomes the controlling terminal.
        self.input_path = os.ttyname(theirs)
        self.input = os.dup(ours)

    def close(self) -> None:
        for descriptor in (*self.outputs, *self.held, self.input, self.lent):
            if descriptor is not None:
                os.close(descriptor)


class _Actions:
    """A `posix_spawn_file_actions_t` that sets a command's three streams and its directory."""

    def __init__(self, stdin: int | str, outputs: tuple[int, ...], cwd: str) -> None:
        self.value = actions = _Opaque()
        libc.posix_spawn_file_actions_init(actions)
        if isinstance(stdin, int):
            libc.posix_spawn_file_actions_adddup2(actions, stdin, 0)
        else:
            mode = os.O_RDONLY if outputs else os.O_RDWR
            libc.posix_spawn_file_actions_addopen(actions, 0, stdin.encode(), mode, 0)
        # Without outputs of its own, a command writes to its terminal.
        for target, source in enumerate(outputs or (0, 0), start=1):
            libc.posix_spawn_file_actions_adddup2(actions, source, target)
        libc.posix_spawn_file_actions_addchdir_np(actions, cwd.encode())

    def __del__(self) -> None:
        libc.posix_spawn_file_actions_destroy(self.value)


# Each cache holds one entry, since a caller chooses its size. Descriptors' numbers recur.
_actions = lru_cache(maxsize=1)(_Actions)


def set_terminal_size(descriptor: int, size: wire.TerminalSize) -> None:
    ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))


def spawn(start: wire.Start, defaults: Identity, cgroup: int) -> Child:
    user = start.user or defaults.user or "root"
    account = accounts.look_up(user)
    terminal = start.HasField("terminal")
    own_env = tuple(start.env.items()) if start.env else ()
    argv = start.argv[:]
    # A build's steps do just what they would under Docker.
    login = logins.is_login_shell(argv) and not defaults.building
    if login:
        logins.write_script()
    search_path, env = _environment(account, terminal, login, defaults.env, own_env)
    base = defaults.cwd or (account.home if os.path.isdir(account.home) else "/")
    cwd = _directory(base, start.cwd)
    ends = _Ends()
    try:
        if terminal:
            ends.open_terminal(start.terminal, account)
        else:
            ends.open_pipes(start.stdin, account)
        stdin = ends.input_path if ends.lent is None else ends.lent
        actions = _actions(stdin, () if terminal else tuple(ends.held), cwd)
        # A terminal's command leads its session, as a login shell does.
        with nullcontext(0) if terminal else new_group() as group:
            attributes = _attributes(cgroup, terminal)
            libc.posix_spawnattr_setpgroup(attributes, group)
            pid = _execute_as(account, argv, search_path, cwd, env, actions, attributes)
    except BaseException:
        ends.close()
        raise
    if ends.lent is not None:
        os.close(ends.lent)
    return Child(pid, user, cwd, ends.outputs, ends.input, ends.held, terminal)


@lru_cache(maxsize=1)
def _environment(
    account: accounts.Account, terminal: bool, login: bool, defaults: Variables, own: Variables
) -> tuple[str, object]:
    """A command's `PATH`, and all of its variables as C strings."""
    env = {"PATH": _DEFAULT_PATH, "HOME": account.home}
    env["USER"] = env["LOGNAME"] = account.name
    if account.shell:
        env["SHELL"] = account.shell
    if terminal:
        env["TERM"] = "xterm-256color"
    env.update(defaults)
    env.update(own)
    if login and any(name == "PATH" for name, _ in (*defaults, *own)):
        env[logins.PATH_COPY] = env["PATH"]
    return env["PATH"], _strings([f"{name}={value}" for name, value in env.items()])


@lru_cache(maxsize=1)
def _directory(base: str, cwd: str) -> str:
    return os.path.join("/", base, cwd).rstrip("/") or "/"


def _share_pipe(ours: int, theirs: int, account: accounts.Account) -> None:
    os.set_blocking(ours, False)
    # Otherwise the user could not open /dev/stdout.
    os.fchown(theirs, account.uid, account.gid)


def _execute_as(
    account: accounts.Account,
    argv: list[str],
    search_path: str,
    cwd: str,
    env: object,
    actions: _Actions,
    attributes: object,
) -> int:
    os.setgroups(account.groups)
    try:
        os.setresgid(account.gid, 0, 0)
        os.setresuid(account.uid, 0, 0)
        return _execute(_find_program(argv[0], search_path, cwd), argv, env, actions, attributes)
    except Refusal:
        # A spawn fails alike for its directory and for its program.
        _check_directory(cwd, account)
        raise
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def _check_directory(cwd: str, account: accounts.Account) -> None:
    if not os.path.isdir(cwd):
        problem = "is not a directory" if os.path.exists(cwd) else "does not exist"
    elif not os.access(cwd, os.X_OK):
        problem = f"is closed to user {account.name!r}"
    else:
        return
    raise Refusal(wire.Failure.KIND_BAD_DIRECTORY, f"working directory {cwd!r} {problem}")


@lru_cache(maxsize=1)
def _folders(search_path: str, cwd: str) -> list[str]:
    return [os.path.join(cwd, folder, "") for folder in search_path.split(":")]


def _find_program(name: str, search_path: str, cwd: str) -> str:
    if "/" in name:
        paths = [os.path.join(cwd, name)]
    else:
        paths = [folder + name for folder in _folders(search_path, cwd)]
    for path in paths:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    if any(map(os.path.exists, paths)):
        problem = "cannot be run: permission denied"
    else:
        problem = "was not found" if "/" in name else "was not found on the PATH"
    raise Refusal(wire.Failure.KIND_BAD_PROGRAM, f"program {name[:500]!r} {problem}")


@lru_cache(maxsize=1)
def _attributes(cgroup: int, terminal: bool) -> object:
    attributes = _Opaque()
    libc.posix_spawnattr_init(attributes)
    flags = _RESETIDS_SETSIGMASK_SETCGROUP | (_SETSID if terminal else _SETPGROUP)
    libc.posix_spawnattr_setflags(attributes, flags)
    libc.posix_spawnattr_setcgroup_np(attributes, cgroup)
    return attributes


def _execute(
    program: str, argv: list[str], env: object, actions: _Actions, attributes: object
) -> int:
    pid = ctypes.c_int()
    code = libc.posix_spawn(
        ctypes.byref(pid), program.encode(), actions.value, attributes, _strings(argv), env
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
