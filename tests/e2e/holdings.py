"""What a running stack holds on the host for its sandboxes."""

from collections.abc import Callable, Set
from pathlib import Path

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.stack import Stack
from sandmesh_checks.harness.waiting import wait_until


def holdings(stack: Stack) -> set[str]:
    worker = stack.home / "worker"
    folders = [worker / name for name in ("sandboxes", "snapshots", "images", "vms/jails")]
    paths = _outside_the_pool(
        stack,
        lambda: [*(path for folder in folders for path in folder.iterdir()), *_cgroups(stack)],
    )
    return {*map(str, paths), *(f"VMM {pid}" for pid in vmm_pids(stack))}


def pooled(stack: Stack) -> set[str]:
    """The VMs that the warm pool owns to, ready or not. Any other VM must be a sandbox's."""
    return {path.name for path in (stack.home / "worker/pool").glob("vm_*")}


def vmm_pids(stack: Stack, vm_ids: Set[str] | None = None) -> set[int]:
    """Of these VMs, or else of all but the pool's."""
    if vm_ids is None:
        cgroups = _outside_the_pool(stack, lambda: _cgroups(stack))
    else:
        cgroups = [path for path in _cgroups(stack) if path.name in vm_ids]
    pids = {int(pid) for cgroup in cgroups for pid in _read(cgroup / "cgroup.procs").split()}
    # KVM's own threads are in a VM's cgroup too.
    return {pid for pid in pids if not _read(Path(f"/proc/{pid}/comm")).startswith("kvm-")}


def wait_for_holdings(stack: Stack, allowed: set[str]) -> None:
    """Waits until all else is collected, and the only slots without a VM are the spare ones.

    The pool may hold what its settings allow, and no more.
    """
    settings = stack.settings
    most_pooled = settings.pool_size + settings.pool_other_size * settings.pool_other_kinds

    def surplus() -> set[str]:
        links, in_pool = len(leaks.interfaces(settings)), len(pooled(stack))
        spare = links - len(vmm_pids(stack)) - in_pool
        extra = {f"{spare} slots without a VM"} if spare > settings.slot_spares else set()
        extra |= {f"{in_pool} VMs in the pool"} if in_pool > most_pooled else set()
        return (holdings(stack) - allowed) | extra

    try:
        wait_until(lambda: not surplus(), interval=0.25)
    except AssertionError:
        raise AssertionError(f"left behind: {sorted(surplus())}") from None


def _outside_the_pool(stack: Stack, find: Callable[[], list[Path]]) -> list[Path]:
    # Before and after, since the pool makes and ends VMs meanwhile.
    before, found, after = pooled(stack), find(), pooled(stack)
    return [path for path in found if path.name not in before | after]


def _cgroups(stack: Stack) -> list[Path]:
    return [path for path in leaks.cgroups(stack.settings) if path.name.startswith("vm_")]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
