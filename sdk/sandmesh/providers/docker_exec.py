"""Runs a command in a container, through Docker's API. This file is copied into the VM to run.

    python3 docker_exec.py run OPTIONS_AS_JSON PROGRAM [ARGUMENT...]
    python3 docker_exec.py kill NAME

`docker exec` cannot do the job: it leaves its command running when it is killed, does not say
which process that is, and gives its own errors as the command's output and status.

This starts for every call, so it imports little. `http.client` alone would double its time.
"""

import io
import json
import os
import signal
import socket
import sys
import threading
import time

# Every status may be the command's, so this program tells of other endings by dying of a signal.
# They are Linux's SIGALRM, SIGUSR1 and SIGUSR2. After the last two, its errors end with the reason.
TIMED_OUT, NOT_STARTED, UNAVAILABLE = 14, 10, 12
# Each variable whose name begins so holds a `NAME=value` for the command.
VARIABLE_PREFIX = "FOR_CONTAINER_"

_SOCKET = "/run/docker.sock"
# Has Docker's id for each command under way, by its name, for `kill`.
_RECORDS = "/run/sandmesh-exec"
# This variable has the command's name, and so marks its children that leave its session.
_MARK = "SANDMESH_COMMAND"
_POLL_SECONDS = 0.1
# How long a request to start may wait in Docker's socket after its sender was killed.
_UNREAD_SECONDS = 5
_PIECE_BYTES = 1 << 20
_STDOUT, _STDERR = 1, 2


class _Ending(Exception):
    """The signal to die of, and the reason."""


def _request(path: str, body: object = None) -> tuple[socket.socket, io.BufferedReader]:
    """Returns the connection, and a reader that has passed the answer's headers."""
    method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(_SOCKET)
    # Version 1.0, so that no answer is chunked.
    head = f"{method} {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    answer = connection.makefile("rb")
    status = int(answer.readline().split()[1])
    while answer.readline().strip():
        pass
    if status >= 400:
        # These two are for a container that is gone, and for one that does not run.
        ending = UNAVAILABLE if status in (404, 409) else NOT_STARTED
        raise _Ending(ending, json.load(answer)["message"])
    return connection, answer


def _state(id: str) -> tuple[bool, int, int | None]:
    """Whether Docker is starting or running the command, its process or 0, and its status."""
    connection, answer = _request(f"/exec/{id}/json")
    with connection, answer:
        state = json.load(answer)
    return state["Running"], state["Pid"], state["ExitCode"]


def _wait_for_process(id: str) -> int:
    """Waits until the command has started. Returns its process, or 0 if it never will."""
    deadline = time.monotonic() + _UNREAD_SECONDS
    while True:
        running, pid, status = _state(id)
        if pid or status is not None or (not running and time.monotonic() > deadline):
            return pid
        time.sleep(_POLL_SECONDS)


def _processes(name: str) -> dict[int, tuple[int, int, bool]]:
    """Each process's parent, its session, and whether it has the command's mark."""
    mark, found = f"{_MARK}={name}".encode(), {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                parent, _, session = map(int, file.read().rpartition(b")")[2].split()[1:4])
            found[int(pid)] = parent, session, False
            # The kernel's threads have no session, and no variables.
            if session:
                with open(f"/proc/{pid}/environ", "rb") as file:
                    found[int(pid)] = parent, session, mark in file.read().split(b"\0")
        except (OSError, ValueError):
            continue
    return found


def _kill(id: str, name: str) -> None:
    """Kills the session that the command leads, and those that its children have begun."""
    if not (leader := _wait_for_process(id)):
        return
    sessions, killed = {leader}, set[int]()
    while True:
        processes, ours = _processes(name), set[int]()
        while more := {
            pid
            for pid, (parent, session, marked) in processes.items()
            if pid not in ours and (marked or session in sessions or parent in ours)
        }:
            ours |= more
            sessions |= {processes[pid][1] for pid in more}
        if ours <= killed:
            return
        for pid in ours - killed:
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue
        killed |= ours


def _kill_after(seconds: float, id: str, name: str, expired: threading.Event) -> None:
    """Counts from the command's own start, since a busy Docker may take seconds to get there."""
    _wait_for_process(id)
    time.sleep(seconds)
    if _state(id)[2] is None:
        expired.set()
        _kill(id, name)


def _send_input(connection: socket.socket) -> None:
    try:
        while piece := os.read(0, _PIECE_BYTES):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
    except OSError:
        # The command has ended without reading it all.
        return


def _next_frame(answer: io.BufferedReader) -> tuple[int, bytes] | None:
    """The next piece of output, after the number of its stream."""
    try:
        head = answer.read(8)
    except ConnectionResetError:
        # How the output ends when some input was never read.
        return None
    return (head[0], answer.read(int.from_bytes(head[4:]))) if head else None


def _copy_output(answer: io.BufferedReader, id: str, path: str | None, most: int | None) -> bool:
    """Returns whether it reached the end, and did not stop at `most` bytes of standard output."""
    stdout = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600) if path else _STDOUT
    frame, size = _next_frame(answer), 0
    # Docker gives its reason why a command did not start as a line of that command's output.
    if frame and frame[1].endswith(b"\r\n") and not _state(id)[1]:
        raise _Ending(NOT_STARTED, frame[1].decode(errors="replace").strip())
    while frame:
        stream, data = frame
        size += len(data) if stream == _STDOUT else 0
        while data:
            data = data[os.write(stdout if stream == _STDOUT else _STDERR, data) :]
        if most is not None and size >= most:
            return False
        frame = _next_frame(answer)
    return True


def _run(
    argv: list[str],
    *,
    name: str,
    container: str,
    cwd: str,
    user: str | None,
    stdin: bool,
    timeout: float | None,
    stdout: str | None = None,
    most: int | None = None,
) -> int:
    """Returns the command's status. `stdout` is a new file for its output, up to about `most`."""
    env = [value for key, value in os.environ.items() if key.startswith(VARIABLE_PREFIX)]
    process = {"Cmd": argv, "Env": [*env, f"{_MARK}={name}"], "WorkingDir": cwd, "User": user}
    streams = {"AttachStdin": stdin, "AttachStdout": True, "AttachStderr": True}
    id = json.load(_request(f"/containers/{container}/exec", process | streams)[1])["Id"]
    os.makedirs(_RECORDS, mode=0o700, exist_ok=True)
    os.symlink(id, f"{_RECORDS}/{name}")
    try:
        connection, answer = _request(f"/exec/{id}/start", {})
        expired = threading.Event()
        timer = threading.Thread(target=_kill_after, args=(timeout, id, name, expired), daemon=True)
        if timeout is not None:
            timer.start()
        if stdin:
            threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
        if not _copy_output(answer, id, stdout, most):
            # First, since Docker does not answer about a command whose last output is stuck.
            connection.shutdown(socket.SHUT_RDWR)
            _kill(id, name)
            return 0
        while (status := _state(id)[2]) is None:
            time.sleep(_POLL_SECONDS)
        if expired.is_set():
            timer.join()
            raise _Ending(TIMED_OUT, "")
        return status
    except OSError:
        _kill(id, name)
        raise
    finally:
        os.unlink(f"{_RECORDS}/{name}")


def _main(step: str, argument: str, *argv: str) -> int:
    if step == "run":
        return _run([*argv], **json.loads(argument))
    # Without a record, the command has ended, or was never to start.
    if os.path.islink(record := f"{_RECORDS}/{argument}"):
        _kill(os.readlink(record), argument)
        os.unlink(record)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(_main(*sys.argv[1:]))
    except Exception as error:
        number, reason = error.args if isinstance(error, _Ending) else (UNAVAILABLE, repr(error))
        print(reason, end="\n" if reason else "", file=sys.stderr, flush=True)
        signal.raise_signal(number)
