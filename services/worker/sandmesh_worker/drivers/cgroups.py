"""Limits each VM's CPU, memory and threads with cgroups, v1 or v2.

The cgroups hang from the top of each hierarchy rather than from the worker's cgroup, because
whatever stops the worker may end everything below it. For the same reason a VM moves to the top of
every other hierarchy: under cgroup v1, a container runtime finds whom to kill in any of them.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_worker.drivers import limits

CONTROLLERS = ("cpu", "memory", "pids")
PERIOD_MICROSECONDS = 100_000
# Absent on a kernel that does not account for swap.
SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")


@dataclass(frozen=True)
class Hierarchy:
    """One mounted cgroup tree, and the controllers that we use in it. `unified` means v2."""

    mount: Path
    unified: bool
    controllers: tuple[str, ...]


def find_hierarchies(mounts: str) -> list[Hierarchy]:
    """Where each controller lives, given the text of /proc/self/mounts."""
    found = []
    missing = list(CONTROLLERS)
    for mount, kind, options in _read_mounts(mounts):
        if kind == "cgroup":
            offered = options
        elif kind == "cgroup2" and (mount / "cgroup.controllers").exists():
            offered = (mount / "cgroup.controllers").read_text().split()
        else:
            continue
        if taken := tuple(name for name in missing if name in offered):
            found.append(Hierarchy(mount, kind == "cgroup2", taken))
            missing = [name for name in missing if name not in taken]
    if missing:
        raise StartupError(
            f"no mounted cgroup hierarchy has the {' or '.join(missing)} controller; enable it, "
            "or give the container the host's cgroup namespace"
        )
    return found


def find_root_join_files(mounts: str, membership: str, limiting: list[Hierarchy]) -> list[Path]:
    """Lists the files that move a VM out of our cgroup, to the root of each other hierarchy.

    `membership` is the text of /proc/self/cgroup.
    """
    root_files = []
    for line in membership.splitlines():
        _, names, group = line.split(":", 2)
        for mount, kind, options in _read_mounts(mounts):
            same = (
                (kind == "cgroup" and names.split(",")[0] in options)
                if names
                else kind == "cgroup2"
            )
            if same and group != "/" and all(mount != each.mount for each in limiting):
                root_files.append(mount / ("tasks" if names else "cgroup.procs"))
    return list(dict.fromkeys(root_files))


def _read_mounts(mounts: str) -> Iterator[tuple[Path, str, list[str]]]:
    for line in mounts.splitlines():
        _, escaped, kind, options, *_ = line.split(" ")
        mount = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        yield mount, kind, options.split(",")


def limit_files(hierarchy: Hierarchy, vcpus: int, memory_mib: int) -> dict[str, str]:
    """What to write, in order, to limit a VM of this shape."""
    quota = round((vcpus + limits.OVERHEAD_CPUS) * PERIOD_MICROSECONDS)
    overhead = limits.OVERHEAD_MEMORY_MIB + memory_mib // limits.OVERHEAD_MEMORY_DIVISOR
    memory = str((memory_mib + overhead) * limits.MIB)
    files = {"pids.max": str(vcpus + limits.OVERHEAD_THREADS)}
    if hierarchy.unified:
        files["cpu.max"] = f"{quota} {PERIOD_MICROSECONDS}"
        files["memory.max"] = memory
        files["memory.swap.max"] = "0"
    else:
        files["cpu.cfs_period_us"] = str(PERIOD_MICROSECONDS)
        files["cpu.cfs_quota_us"] = str(quota)
        files["memory.limit_in_bytes"] = memory
        files["memory.memsw.limit_in_bytes"] = memory
    return {
        name: value for name, value in files.items() if name.split(".")[0] in hierarchy.controllers
    }


class Cgroups:
    """The cgroups of one stack's VMs."""

    def __init__(self, stack_id: str) -> None:
        mounts = Path("/proc/self/mounts").read_text(errors="surrogateescape")
        self._parents = {
            hierarchy.mount / f"sandmesh-{stack_id}": hierarchy
            for hierarchy in find_hierarchies(mounts)
        }
        membership = Path("/proc/self/cgroup").read_text(errors="surrogateescape")
        root_files = find_root_join_files(mounts, membership, list(self._parents.values()))
        self._root_join_files = [path for path in root_files if os.access(path, os.W_OK)]
        # Now, so that an unfit host is refused at the start and not at its first VM.
        for parent, hierarchy in self._parents.items():
            _make_parent(parent, hierarchy)

    def create(self, vm_id: str, vcpus: int, memory_mib: int) -> list[Path]:
        """Makes a VM's cgroups. A single-threaded process joins by writing 0 to each file."""
        join_files = list(self._root_join_files)
        for parent, hierarchy in self._parents.items():
            _make_parent(parent, hierarchy)
            group = parent / vm_id
            group.mkdir()
            for name, value in limit_files(hierarchy, vcpus, memory_mib).items():
                if name not in SWAP_FILES or (group / name).exists():
                    (group / name).write_text(value)
            # Moving one thread spares the kernel's global lock, which takes milliseconds to get.
            join_files.append(group / ("cgroup.procs" if hierarchy.unified else "tasks"))
        return join_files

    def charge_cpu(self, vm_id: str, pid: int) -> None:
        """Puts a kernel thread that works for a VM under the VM's limit on CPU."""
        for parent, hierarchy in self._parents.items():
            if "cpu" in hierarchy.controllers:
                (parent / vm_id / "cgroup.procs").write_text(str(pid))

    def existing(self) -> set[str]:
        return {group.name for parent in self._parents for group in parent.glob("*/")}

    def members(self, vm_id: str) -> set[int]:
        # A process in another pid namespace is listed as 0.
        return {int(pid) for pid in self._read(vm_id, "cgroup.procs").split()} - {0}

    def ran_out_of_memory(self, vm_id: str) -> bool:
        events = self._read(vm_id, "memory.events") + self._read(vm_id, "memory.oom_control")
        return re.search(r"^oom_kill [1-9]", events, re.MULTILINE) is not None

    def remove(self, vm_id: str) -> bool:
        """Removes a VM's cgroups. Returns False while a process is still inside."""
        return all([_remove_if_empty(parent / vm_id) for parent in self._parents])  # noqa: C419

    def remove_parents(self) -> None:
        for parent in self._parents:
            _remove_if_empty(parent)

    def _read(self, vm_id: str, name: str) -> str:
        text = ""
        for parent in self._parents:
            with suppress(FileNotFoundError):
                text += (parent / vm_id / name).read_text()
        return text


def _make_parent(parent: Path, hierarchy: Hierarchy) -> None:
    try:
        parent.mkdir(exist_ok=True)
        if hierarchy.unified:
            for group in (hierarchy.mount, parent):
                control = group / "cgroup.subtree_control"
                if not set(hierarchy.controllers) <= set(control.read_text().split()):
                    control.write_text(" ".join(f"+{name}" for name in hierarchy.controllers))
    except OSError as error:
        raise OSError(
            f"cannot set up the cgroup {parent} ({error.strerror}); run as root, and in a "
            "container, privileged and with the host's cgroup namespace"
        ) from error


def _remove_if_empty(group: Path) -> bool:
    try:
        group.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EBUSY):
            raise
        return error.errno == errno.ENOENT
    return True
