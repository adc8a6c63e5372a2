"""Gives each command a cgroup, so that its whole tree can be killed and cannot starve the agent."""

import itertools
import os
from contextlib import suppress

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.linux import read_file, write_setting

_ROOT = "/sys/fs/cgroup"
_COMMANDS = f"{_ROOT}/commands"
_TRANSFERS = f"{_COMMANDS}/transfers"


def _counter(path: str, name: bytes) -> int:
    words = read_file(path).split()
    return int(words[words.index(name) + 1]) if name in words else 0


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
    def ran_out_of_memory(self) -> bool:
        return bool(_counter(f"{self.path}/memory.events", b"oom_kill"))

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
        os.mkdir(_COMMANDS)
        # With `cpu`, the agent and each command get a fair share, however many tasks one has.
        for parent in (_ROOT, _COMMANDS):
            write_setting(f"{parent}/cgroup.subtree_control", "+cpu +memory +pids")
        commands_memory = max(memory - limits.RESERVED_MEMORY_BYTES, memory // 2)
        write_setting(f"{_COMMANDS}/memory.max", commands_memory)
        write_setting(f"{_COMMANDS}/pids.max", tasks)
        self._spare = [self._make()]

    def take(self) -> Cgroup:
        return self._spare.pop() if self._spare else self._make()

    def release(self, cgroup: Cgroup) -> None:
        """Takes back an empty cgroup."""
        # Some kernels kill what is spawned into a cgroup that was once killed.
        spoilt = cgroup.killed or cgroup.ran_out_of_memory or not os.path.isdir(cgroup.path)
        if spoilt or len(self._spare) >= limits.SPARE_CGROUPS:
            cgroup.remove()
        else:
            self._spare.append(cgroup)

    def join_transfers(self) -> None:
        """Moves the calling child of the agent in among the commands, to share their memory."""
        os.makedirs(_TRANSFERS, exist_ok=True)
        write_setting(f"{_TRANSFERS}/cgroup.procs", 0)

    def _make(self) -> Cgroup:
        return Cgroup(f"{_COMMANDS}/{next(self._names)}", self._tasks_each)
