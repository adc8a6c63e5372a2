"""Hands calls to bash, or to `sh` in an image without it.

The shell is interactive, though it has no terminal: only such a one survives a syntax error, and
drops a whole script at `SIGINT` yet keeps its variables. Each call is a file that it sources, so an
open quote ends with that file, and the line that asks for the status is never part of a command.
"""

import shlex
import signal
from collections.abc import Mapping

from sandmesh_guest.agent.repls.dialect import Changes
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1 import agent_pb2 as wire

# A shell forgets a `SIGINT` that its child did not die of, and would go on to the next command.
# The trap of this signal runs before that command.
_ABORT_SIGNAL = int(signal.SIGRTMAX)
_INTERRUPTED = "interrupted"
_SAVED = b"# saved\n"
_SET_UP = r"""
exec 2>/dev/null
unset HISTFILE MAILCHECK
[ -z "${BASH_VERSION-}" ] || set +o history +H

_sandmesh_return() { return "$1"; }

# After `exit`, or a failure under `set -e`, the next shell goes on from here.
_sandmesh_save() {
    set +eux
    printf 'cd -- %s\n' "'$(pwd | command -p sed "s/'/'\\\\''/g")'"
    printf 'umask %s\n' "$(umask)"
    if [ -n "${BASH_VERSION-}" ]; then
        shopt -p
        echo 'unset $(compgen -e -X PWD)'
        local IFS=$'\n' _sandmesh_name
        for _sandmesh_name in $(compgen -v); do
            case $_sandmesh_name in
            BASH* | COMP_* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO) ;;
            PIPESTATUS | PWD | RANDOM | SECONDS | SRANDOM | _ | _sandmesh_name) ;;
            *) declare -p "$_sandmesh_name" ;;
            esac
        done
        declare -f
        alias
    else
        set | command -p sed '/^OPTIND=/d; /^PPID=/d; /^PWD=/d'
        export -p
    fi
    echo '# saved'
}

if [ -s STATE ]; then command . STATE; fi
: >| STATE
trap '(_sandmesh_save) >| STATE 2>/dev/null' EXIT
trap '{ [ ! -e MARK ] || { trap - INT; kill -INT $$; }; } 2>/dev/null' ABORT
"""


class Shell:
    """A POSIX shell's side of a call."""

    noun = "shell"
    programs: tuple[str, ...] = ("/bin/bash", "bash", "/bin/sh")
    advice = "use a template that has a shell"
    options: Mapping[str, tuple[str, ...]] = {"bash": ("--norc", "--noprofile", "--noediting")}
    pipes = 2
    signals: tuple[int, ...] = (_ABORT_SIGNAL, signal.SIGINT)
    patient = False

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._state = f"{folder.scratch}/state"
        self._status = 0
        self._leftovers: set[str] = set()

    def set_up(self) -> tuple[list[str], bytes]:
        script = _SET_UP.replace("STATE", self._state).replace("ABORT", str(_ABORT_SIGNAL))
        script = script.replace("MARK", f"{self._folder.path}/{_INTERRUPTED}")
        path = self._folder.write("set-up", script.encode())
        return ["-i", "+m"], f"\\command . {path}\n".encode() + _ask_status(0)

    def request(self, number: int, start: wire.Start, changes: Changes, sandbox: str) -> bytes:
        path = self._folder.write(str(number), start.argv[-1].encode())
        # So that `$?` is the last call's status. `&&` keeps it from `set -e`.
        restore = f"_sandmesh_return {self._status} && :; " if self._status else ""
        command = f"{restore}\\command . {path}"
        if changes or start.env:
            script = _with_variables(path, changes, dict(start.env), restore)
            self._leftovers.add("variables")
            command = f"\\command . {self._folder.write('variables', script.encode())}"
        return f"\n{command} </dev/null >{path}.0 2>{path}.1\n".encode() + _ask_status(number)

    def interrupt(self, number: int) -> list[bytes]:
        # The trap does nothing without this file, so a late signal spares the next call.
        self._leftovers.add(_INTERRUPTED)
        self._folder.write(_INTERRUPTED, b"")
        # The shell may drop the input that it has read: at `SIGINT`, and again at the trap.
        return [b"\n" + _ask_status(number)] * 2

    def finish(self, status: int) -> None:
        self._status = status
        self._folder.discard(*self._leftovers)
        self._leftovers.clear()

    def saved_state(self) -> bool:
        if not (saved := read_file(self._state).endswith(_SAVED)):
            self._folder.discard("scratch/state")
        return saved


def _ask_status(number: int) -> bytes:
    return b'\\command echo "done-%d $?"\n' % number


def _with_variables(path: str, lasting: Changes, own: dict[str, str], restore: str) -> str:
    """A script that changes the shell's variables, and sources `path` with its `own` on top."""
    lines = [
        f"\\command unset {name}" if value is None else f"\\command export {_assign(name, value)}"
        for name, value in lasting.items()
        if _is_name(name)
    ]
    prefix = "".join(f"{_assign(name, value)} " for name, value in own.items() if _is_name(name))
    return "\n".join([*lines, f"{restore}{prefix}\\command . {path}"])


def _assign(name: str, value: str) -> str:
    return f"{name}={shlex.quote(value)}"


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()
