"""Starts, finds and stops a stack's processes.

Each carries the stack's id in its command line. So the kernel's process table is the record of
what runs, and no crash can leave a process that is running but unrecorded.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from sandmesh_common.confinement.ownership import SERVICE_UIDS
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local.limits import CALL_SECONDS, STOP_SECONDS
from sandmesh_local.stack.layout import log_path, service_environment
from sandmesh_local.stack.logs import open_log
from sandmesh_local.stack.users import uid_of

SUPERVISOR = "supervisor"
# In the order in which they stop: each before those that it calls.
SERVICES = (Service.GATEWAY, Service.CONTROLLER, Service.WORKER, Service.EGRESS, Service.TOKENS)
_METRICS_ORDER = ("gateway", "tokens", "controller", "worker", "egress")


class Process:
    """A process held by descriptor, so that a signal cannot reach a later owner of its pid."""

    def __init__(self, pid: int, child: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self._child = child
        self._handle = open(os.pidfd_open(pid), "rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._handle.close()

    def fileno(self) -> int:
        return self._handle.fileno()

    def ended(self, within: float | None = 0) -> bool:
        """Waits for at most `within` seconds, or with `None` for as long as it takes."""
        if not select.select([self], [], [], within)[0]:
            return False
        if self._child:
            self._child.wait()
        return True

    @property
    def status(self) -> int | None:
        """How it ended, which only its parent can know. A signal is negative."""
        return self._child.returncode if self._child else None

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.fileno(), number)

    def stop(self, number: int = signal.SIGTERM, grace: float = STOP_SECONDS) -> None:
        """Sends a signal, and SIGKILL if the process has not ended after `grace` seconds."""
        self.send(number)
        self.send(signal.SIGCONT)
        if not self.ended(within=grace):
            self.send(signal.SIGKILL)
            self.ended(within=STOP_SECONDS)


def start(
    settings: Settings,
    name: str,
    *arguments: str,
    log: str = "",
    environment: Mapping[str, str] | None = None,
) -> Process:
    """Starts a service, or the supervisor, in a session of its own."""
    environment = environment or service_environment(settings)
    with open_log(log_path(settings, log or name)) as output:
        child = subprocess.Popen(
            # -P, and `/`: nothing in the caller's working directory may be imported as root.
            [sys.executable, "-P", *_identifying_argv(settings, name), *arguments],
            cwd="/",
            env={**environment, **_own_metrics_port(settings, name)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    return Process(child.pid, child)


def find(settings: Settings, name: str, *arguments: str) -> Process | None:
    """The live process that `start` made with these arguments, whoever called it."""
    ending = "\0".join(["", *_identifying_argv(settings, name), *arguments, ""]).encode()
    # Every service starts as root.
    uids = {0, uid_of(settings, name)}
    matches = [(at, pid) for pid in _pids() if (at := _match(pid, ending, uids)) is not None]
    # A child looks like its parent until it calls exec, so take the oldest.
    for started, pid in sorted(matches):
        with contextlib.suppress(ProcessLookupError):
            process = Process(pid)
            if _match(pid, ending, uids) == started:
                return process
    return None


def kill_all_of(uid: int) -> None:
    """Kills the processes of a service's user, whatever they call themselves."""
    assert uid in SERVICE_UIDS
    deadline = time.monotonic() + STOP_SECONDS
    while pids := [pid for pid in _pids() if _runs_here_as(pid, uid)]:
        if time.monotonic() > deadline:
            raise OSError(f"process {pids[0]} of user {uid} does not end")
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                process = Process(pid)
                if _runs_here_as(pid, uid):
                    process.send(signal.SIGKILL)


def output_of(*argv: str) -> str | None:
    """What a program of the host's prints, or `None` if it is missing or fails."""
    try:
        return subprocess.run(
            argv, capture_output=True, text=True, check=True, timeout=CALL_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def describe_end(status: int | None) -> str:
    if status is None:
        return "ended"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _own_metrics_port(settings: Settings, name: str) -> dict[str, str]:
    if not settings.metrics_listen or name == SUPERVISOR:
        return {}
    host, _, port = settings.metrics_listen.rpartition(":")
    listen = f"{host}:{int(port) + _METRICS_ORDER.index(name)}" if name in _METRICS_ORDER else ""
    return {"SANDMESH_METRICS_LISTEN": listen}


def _identifying_argv(settings: Settings, name: str) -> list[str]:
    module = "sandmesh_local.supervisor" if name == SUPERVISOR else f"sandmesh_{name}"
    return ["-X", f"sandmesh_stack={settings.stack_id}", "-m", module]


def _pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def _status(pid: int) -> dict[bytes, list[bytes]]:
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    return {name: value.split() for name, _, value in (line.partition(b":") for line in lines)}


def _runs_here_as(pid: int, uid: int) -> bool:
    """Whether `pid` is a live process of `uid` in this pid namespace.

    A container's process is another stack's, even with the same id.
    """
    try:
        status = _status(pid)
    except OSError:
        return False
    ended = status[b"State"][0] == b"Z" and status[b"Threads"] == [b"1"]
    return int(status[b"Uid"][0]) == uid and len(status[b"NSpid"]) == 1 and not ended


def _match(pid: int, ending: bytes, uids: set[int]) -> int | None:
    """When `pid` started, if its command line ends so and it leads a session as one of `uids`."""
    folder = Path("/proc", str(pid))
    try:
        if not (folder / "cmdline").read_bytes().endswith(ending):
            return None
        # Anyone can choose a command line. The real uid, unlike the folder's owner, is no choice.
        if int(_status(pid)[b"Uid"][0]) not in uids:
            return None
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    session, started = int(fields[3]), int(fields[19])
    return started if session == pid else None
