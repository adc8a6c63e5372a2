"""Checks how a VMM is confined, by asking the host's kernel.

Each inspection lists what it finds wrong with a process. Its control is this process, which is
root and unconfined: an inspection that finds nothing wrong with that is blind.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.harness.vm_location import vmm_pid
from sandmesh_checks.verify.subject import Check, Subject
from sandmesh_worker.drivers import jail
from sandmesh_worker.drivers.cgroups import find_hierarchies

HOST_FOLDERS = {"etc", "home", "proc", "sys", "usr", "var"}
SHARED_FILES = (jail.AGENT_DISK, jail.TEMPLATE_DISK, jail.MEMORY, jail.DEVICE_STATE)
LIMIT_FILES = {
    "cpu": ("cpu.max", "cpu.cfs_quota_us"),
    "memory": ("memory.max", "memory.limit_in_bytes"),
    "pids": ("pids.max",),
}
# Version 1 of cgroups writes "no limit" for memory as a number near 2 ** 63.
UNLIMITED = 1 << 62


def identity(pid: int) -> Iterator[str]:
    uids = set()
    for status in threads(pid):
        uids |= {*status["Uid"].split(), *status["Gid"].split()}
        if status["Groups"]:
            yield f"it is in the groups {status['Groups']}"
    if len(uids) != 1 or "0" in uids:
        yield f"its user and group ids are {', '.join(sorted(uids))}"
        return
    for other in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            status = _status(other)
            if other.name != str(pid) and uids & set(status["Uid"].split()):
                yield f"process {other.name} has the same user id"


def capabilities(pid: int) -> Iterator[str]:
    for status in threads(pid):
        for name in ("CapEff", "CapPrm", "CapAmb"):
            if int(status[name], 16):
                yield f"{name} is {status[name]}"
        if status["NoNewPrivs"] != "1":
            yield "it may gain privileges"


def seccomp(pid: int) -> Iterator[str]:
    # A container's filter is on every process in it, and so says nothing of the VMM's own.
    inherited = int(_status(Path("/proc/self"))["Seccomp_filters"])
    for status in threads(pid):
        if int(status["Seccomp_filters"]) <= inherited:
            yield f"its thread {status['Name']} has no filter of its own"
    # An older QEMU is given a second filter, which confines nothing.
    arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    if b"-accel" in arguments and b"-sandbox" not in arguments:
        yield "QEMU runs without -sandbox"


def jailing(pid: int) -> Iterator[str]:
    process = Path(f"/proc/{pid}")
    root = process / "root"
    if seen := HOST_FOLDERS.intersection(os.listdir(root)):
        yield f"its root has {', '.join(sorted(seen))}"
        return
    if (process / "ns/net").samefile("/proc/self/ns/net"):
        yield "it shares the node's network namespace"
    if b"SANDMESH" in (process / "environ").read_bytes():
        yield "its environment has the worker's settings"
    shared = [root / name for name in SHARED_FILES]
    for path in shared:
        if path.stat().st_uid or path.stat().st_mode & 0o022:
            yield f"it could write the shared file {path.name}"
    for link in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.is_dir():
                yield f"it holds the folder {link.readlink()} open"
            if link.lstat().st_mode & stat.S_IWUSR and any(map(link.samefile, shared)):
                yield f"it holds the shared file {link.readlink().name} open for writing"


def limits(pid: int) -> Iterator[str]:
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    groups = {
        name: path.lstrip("/")
        for _, names, path in (line.split(":", 2) for line in lines)
        for name in names.split(",")
    }
    for hierarchy in find_hierarchies(Path("/proc/self/mounts").read_text()):
        for name in hierarchy.controllers:
            group = hierarchy.mount / groups["" if hierarchy.unified else name]
            files = [group / file for file in LIMIT_FILES[name] if (group / file).exists()]
            value = files[0].read_text().split()[0] if files else "max"
            if not (value.isdigit() and int(value) < UNLIMITED):
                yield f"it has no {name} limit"
            elif set((group / "cgroup.procs").read_text().split()) - {
                str(pid),
                *_kernel_threads(group),
            }:
                yield f"it shares its {name} limit with other processes"


def inspect(inspection: Callable[[int], Iterator[str]], pid: int) -> None:
    """Fails if the inspection finds a fault in `pid`, or none in this unconfined process."""
    control(list(inspection(os.getpid())), "an unconfined process passed too")
    faults = dict.fromkeys(inspection(pid))
    expect(not faults, f"the VMM is not confined: {'; '.join(faults)}")


def _status(folder: Path) -> dict[str, str]:
    lines = (folder / "status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def threads(pid: int) -> Iterator[dict[str, str]]:
    """Yields the fields of /proc's `status` for each thread of a process."""
    for folder in Path(f"/proc/{pid}/task").iterdir():
        # A worker thread may end meanwhile.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status = _status(folder)
            # The kernel's own, which KVM puts among a VMM's.
            if not status["Name"].startswith("kvm-"):
                yield status


def _kernel_threads(group: Path) -> Iterator[str]:
    """Kernel threads, which have no command line. KVM puts some in its VM's cgroup."""
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(OSError):
            if not Path(f"/proc/{pid}/cmdline").read_bytes():
                yield pid


def _of_a_sandbox(name: str, claim: str, inspection: Callable[[int], Iterator[str]]) -> Check:
    def run(subject: Subject) -> None:
        stack = subject.own_stack()
        # A neighbour too, whose user id and cgroup must differ.
        for box in (subject.create(), subject.create()):
            inspect(inspection, vmm_pid(stack, box))

    return Check(name, claim, "the same inspection finds fault with an unconfined process", run)


CHECKS = [
    _of_a_sandbox("vmm-uid", "The VMM has a user id that no other process has", identity),
    _of_a_sandbox("vmm-capabilities", "The VMM has no capability and can gain none", capabilities),
    _of_a_sandbox("vmm-seccomp", "Every thread of the VMM is under its seccomp filter", seccomp),
    _of_a_sandbox("vmm-jail", "The VMM sees only its jail, and writes nothing shared", jailing),
    _of_a_sandbox("vmm-limits", "The VMM has its own limits on CPU, memory and threads", limits),
]
