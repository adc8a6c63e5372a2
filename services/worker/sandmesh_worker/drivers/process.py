"""Spawns and tracks a VMM's process, by pidfd so that a reused pid is never mistaken for it."""

import asyncio
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sandmesh_worker.drivers.interface import VmUsage

# Joins the cgroups named before `--`, then execs the argv after it. No part of a VMM ever
# runs outside them, so they find it even if the worker dies before it has noted the pid.
_JOIN_CGROUPS = (
    'set -e; ulimit -f "$1"; shift; '
    'while [ "$1" != -- ]; do echo 0 > "$1"; shift; done; shift; ulimit -c 0; '
    # A host that runs out of memory loses a VM, and not the service that runs them all.
    'echo 1000 > /proc/self/oom_score_adj; exec "$@"'
)
# A host that is going down sends these to every process, and a VMM must last until it is saved.
# They are blocked rather than ignored, since QEMU installs handlers of its own.
_SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_ULIMIT_BLOCK_BYTES = 512
_FLAGS_FIELD, _START_TIME_FIELD = 6, 19
_KERNEL_THREAD = 0x00200000
_CPUCLOCK_SCHED = 2


@dataclass(frozen=True)
class Launch:
    """The argv, environment and file descriptors with which to start a VMM."""

    argv: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()
    stdin: int = subprocess.DEVNULL


@dataclass(frozen=True)
class Identity:
    """Identifies one process, even across reuse of its pid and reboots."""

    boot_id: str
    pid: int
    start_ticks: int


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identify(pid: int) -> Identity:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return Identity(boot_id(), pid, int(fields[_START_TIME_FIELD]))


def still_exists(identity: Identity) -> bool:
    try:
        return identify(identity.pid) == identity
    except (ProcessLookupError, FileNotFoundError):
        return False


def find_kernel_thread(name: str, after: int) -> int | None:
    """Returns the pid of a kernel thread that was started soon after the process `after`."""
    pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    for pid in sorted(pids, key=lambda pid: pid <= after):
        with suppress(ProcessLookupError, FileNotFoundError):
            head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            # Any process can take a kernel thread's name, but not its flag.
            in_kernel = int(tail.split()[_FLAGS_FIELD]) & _KERNEL_THREAD
            if in_kernel and head.partition(b"(")[2] == name.encode():
                return pid
    return None


def spawn(
    launch: Launch, cgroups: Sequence[Path], max_file_bytes: int, stdout: int, stderr: int
) -> Identity:
    """Starts a process in its own session, which nothing ends when the worker does.

    Call it in a thread of its own, whose signal mask it changes for the child to inherit.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SHUTDOWN_SIGNALS)
    blocks = str(-(-max_file_bytes // _ULIMIT_BLOCK_BYTES))
    # With these arguments, subprocess uses vfork and exec, which run no fork handlers.
    child = subprocess.Popen(
        ["/bin/sh", "-c", _JOIN_CGROUPS, "sh", blocks, *cgroups, "--", *launch.argv],
        env=launch.environment,
        cwd="/",
        stdin=launch.stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=launch.descriptors,
        start_new_session=True,
    )
    # Keeps subprocess from reaping it: `Process` does that.
    child.returncode = 0
    return identify(child.pid)


class Process:
    """A handle that waits for, kills and measures a process, which need not be our child."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pidfd: int | None = os.pidfd_open(pid)
        self._closing = threading.Lock()
        self._cpu_seconds = 0.0
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pidfd, self._reap)
        self.ended = asyncio.Event()
        # As in subprocess. Unknown for a process that an earlier worker started.
        self.returncode: int | None = None

    @classmethod
    def find(cls, identity: Identity) -> "Process | None":
        """The process, which may be a zombie, unless it is gone or its pid is now another's."""
        with suppress(ProcessLookupError):
            if still_exists(identity):
                process = cls(identity.pid)
                # Again, since the pid could have changed hands before the pidfd was opened.
                if still_exists(identity):
                    return process
                process.close()
        return None

    def is_running(self) -> bool:
        if self._pidfd is None:
            return False
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return not poller.poll(0)

    def send_signal(self, number: int) -> None:
        """Any thread may call it."""
        with self._closing, suppress(ProcessLookupError):
            if self._pidfd is not None:
                signal.pidfd_send_signal(self._pidfd, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def end(self) -> bool:
        """Kills the process and waits for it. Returns False if this handle was closed first."""
        if self._pidfd is not None:
            self.kill()
            await self.ended.wait()
        return self.ended.is_set()

    def cpu_seconds(self) -> float:
        """The CPU time used. Once the process has ended, the last value that was read."""
        with suppress(OSError):
            seconds = time.clock_gettime(~self.pid << 3 | _CPUCLOCK_SCHED)
            if self.is_running():
                self._cpu_seconds = seconds
        return self._cpu_seconds

    def written_bytes(self) -> int:
        """The pages of files that it has dirtied, in bytes. Zero once it has ended."""
        with suppress(OSError):
            counters = Path(f"/proc/{self.pid}/io").read_bytes().split()
            if self._pidfd is not None:
                return int(counters[counters.index(b"write_bytes:") + 1])
        return 0

    def usage(self) -> VmUsage:
        seconds = self.cpu_seconds()
        with suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_bytes().splitlines()
            private = [line for line in status if line.startswith((b"RssAnon:", b"VmSwap:"))]
            if self.is_running():
                return VmUsage(seconds, sum(int(line.split()[1]) for line in private) << 10)
        return VmUsage(seconds, 0)

    def close(self) -> None:
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            with self._closing:
                os.close(self._pidfd)
                self._pidfd = None

    def _reap(self) -> None:
        assert self._pidfd is not None
        with suppress(ChildProcessError):
            if result := os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG):
                exited = result.si_code == os.CLD_EXITED
                self.returncode = result.si_status if exited else -result.si_status
        self.close()
        self.ended.set()
