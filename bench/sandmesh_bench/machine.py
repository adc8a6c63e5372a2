"""Describes the host, and measures its processes' CPU time and memory."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from sandmesh_checks.harness.stack import SERVICES, Stack

_CPUCLOCK_SCHED = 2


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    return f"{cores()} cores of {model or os.uname().machine}"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_ms(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED) * 1000


def memory_mib(pid: int, kind: str = "Pss") -> float:
    """A process's memory. `Pss` divides each shared page among its users, so it can be summed."""
    found = re.search(rf"^{kind}: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
    return int(found[1]) / 1024 if found else 0


def service_processes(stack: Stack) -> dict[str, int]:
    """The five services, and their children but for VMMs: the Envoys and the slots' helper."""
    found = {}
    for service in SERVICES:
        found[service] = pid = stack.pid(service)
        for child in _children(pid):
            with suppress(OSError):
                cmdline = Path(f"/proc/{child}/cmdline").read_bytes()
                if b"envoy" in cmdline:
                    found[f"{service}'s Envoy"] = child
                elif b"helper.py" in cmdline:
                    found[f"{service}'s helper"] = child
    return found


def evict(folder: Path) -> None:
    """Drops the folder's files from the page cache, but for pages that a process has mapped."""
    # The worker may be collecting some of them meanwhile.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError), open(os.path.join(parent, name), "rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _children(pid: int) -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(status.parent.name))
    return found
