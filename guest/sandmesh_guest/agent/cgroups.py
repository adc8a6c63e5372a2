"""Gives each command a cgroup, so that its whole tree can be killed and cannot starve the agent.

The sandbox sees only the limited part of the tree, as a container does. So the cgroups that Docker
makes at the top are within the limits too.
"""

import itertools
import os
from contextlib import suppress

from sandmesh_guest.agent import limits, linux
from sandmesh_guest.agent.linux import write_setting
from sandmesh_guest.system_files import read_file

_ROOT = "/sys/fs/cgroup"
_TRANSFERS = f"{_ROOT}/transfers"
_CONTAINERS = f"{_ROOT}/docker"
_CLONE_NEWCGROUP = 0x2000000


def _counter(path: str, name: bytes) -> int:
    words = read_file(path).split()
    return int(words[words.index(name) + 1]) if name in words else 0


def _narrow_the_view() -> None:
    """Makes a child of the root cgroup the root of all that follows. The agent stays outside it."""
    os.mkdir(inner := f"{_ROOT}/sandbox")
    for controller in read_file(f"{_ROOT}/cgroup.controllers").decode().split():
        write_setting(f"{_ROOT}/cgroup.subtree_control", f"+{controller}")
    write_setting(f"{inner}/cgroup.procs", 0)
    linux.checked(linux.libc.unshare(_CLONE_NEWCGROUP))
    write_setting(f"{_ROOT}/cgroup.procs", 0)
    linux.unmount(_ROOT)
    linux.mount("cgroup2", _ROOT, "cgroup2", linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)


class Cgroup:
    """The cgroup of one command."""

    def __init__(self, path: str, max_tasks: int) -> None:
        os.mkdir(path)
        write_setting(f"{path}/pids.max", max_tasks)
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.killed = False

    @property
    def populated(self) -> bool:
        return bool(_counter(f"{self.path}/cgroup.events", b"populated"))

    @property
    def oom_kills(self) -> int:
        return _counter(f"{self.path}/memory.events", b"oom_kill")

    def processes(self) -> list[int]:
        try:
            with open(f"{self.path}/cgroup.procs", "rb", buffering=0) as file:
                # Zero is a process of another namespace.
                return [pid for pid in map(int, file.readall().split()) if pid]
        except OSError:
            return []

    def kill(self) -> None:
        self.killed = True
        with suppress(FileNotFoundError):
            write_setting(f"{self.path}/cgroup.kill", 1)

    def remove(self) -> None:
        os.close(self.descriptor)
        with suppress(OSError):
            os.rmdir(self.path)


class Cgroups:
    """A pool of cgroups, under one limit on the memory and tasks of all commands."""

    def __init__(self) -> None:
        memory = _counter("/proc/meminfo", b"MemAvailable:") << 10
        tasks = min(
            memory // limits.MEMORY_PER_TASK_BYTES + limits.RESERVED_TASKS,
            int(read_file("/proc/sys/kernel/threads-max")) * 3 // 4,
            int(read_file("/proc/sys/kernel/pid_max")) * 3 // 4,
        )
        self._tasks_each = max(tasks - limits.RESERVED_TASKS, tasks // 2)
        self._names = itertools.count(1)
        _narrow_the_view()
        # With `cpu`, the agent and each command get a fair share, however many tasks one has.
        write_setting(f"{_ROOT}/cgroup.subtree_control", "+cpu +memory +pids")
        commands_memory = max(memory - limits.RESERVED_MEMORY_BYTES, memory // 2)
        write_setting(f"{_ROOT}/memory.max", commands_memory)
        write_setting(f"{_ROOT}/pids.max", tasks)
        os.mkdir(_CONTAINERS)
        write_setting(f"{_CONTAINERS}/pids.max", self._tasks_each)
        self._spare = [self._make()]
        self._retired: list[Cgroup] = []

    def take(self) -> Cgroup:
        return self._spare.pop() if self._spare else self._make()

    def release(self, cgroup: Cgroup) -> None:
        """Takes back an empty cgroup."""
        # Some kernels kill what is spawned into a cgroup that was once killed.
        spoilt = cgroup.killed or cgroup.oom_kills or not os.path.isdir(cgroup.path)
        if spoilt or len(self._spare) >= limits.SPARE_CGROUPS:
            cgroup.remove()
        else:
            self._spare.append(cgroup)

    def retire(self, cgroup: Cgroup) -> None:
        """Kills a cgroup's processes. `remove_retired` takes it back once they are gone."""
        cgroup.kill()
        self._retired.append(cgroup)
        self.remove_retired()

    def remove_retired(self) -> None:
        for cgroup in [each for each in self._retired if not each.populated]:
            self._retired.remove(cgroup)
            cgroup.remove()

    def join_transfers(self) -> None:
        """Moves the calling child of the agent in among the commands, to share their memory."""
        os.makedirs(_TRANSFERS, exist_ok=True)
        write_setting(f"{_TRANSFERS}/cgroup.procs", 0)

    def _make(self) -> Cgroup:
        return Cgroup(f"{_ROOT}/command-{next(self._names)}", self._tasks_each)
