"""Decides which workers may restore a snapshot's memory, and says what to do when none may."""

from sandmesh_common.compatibility import obstacle_to_restore
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.scheduling.capacity import WorkerCapacity, vmm_of

COLD_START = "create the sandbox with cold=True (--cold), which boots the disk without the memory"
RESTART = (
    "restart the sandbox, which keeps its disk and drops its memory, or snapshot it and create "
    "another from that with cold=True (--cold)"
)
# An error is one line, however many kinds of worker a fleet has.
_MAX_OBSTACLES_IN_ERROR = 3


def remedy(sandbox: Sandbox) -> str:
    """What an owner can do when a start cannot restore its memory. A fork's is its parent's."""
    return RESTART if sandbox.has_run or sandbox.parent_id else COLD_START


def rollback_remedy(sandbox: Sandbox) -> str:
    """What an owner can do when no worker that a rollback may use can restore its snapshot."""
    move = "suspend the sandbox first so that it can go to another worker, or " * sandbox.has_vm
    return f"{move}create a new sandbox from the snapshot, with cold=True (--cold) if need be"


def able_workers(
    compatibility: str, workers: list[WorkerCapacity], advice: str
) -> list[WorkerCapacity]:
    """Returns those of `workers` that may restore such a snapshot. Raises if there is none."""
    if (vmm := vmm_of(compatibility)) in workers[0].retired_vmms:
        raise ServiceError(
            Reason.SNAPSHOT_INCOMPATIBLE,
            f"the memory needs {vmm}, which is retired; have an operator run "
            f"`sandmesh vmm reinstate {vmm}`, or {advice}",
        )
    obstacles = [
        obstacle_to_restore(compatibility, worker.report.compatibility, worker.report.kept_vmms)
        for worker in workers
    ]
    if able := [
        worker for worker, obstacle in zip(workers, obstacles, strict=True) if not obstacle
    ]:
        return able
    why = "; ".join(sorted(set(filter(None, obstacles)))[:_MAX_OBSTACLES_IN_ERROR])
    raise ServiceError(
        Reason.SNAPSHOT_INCOMPATIBLE,
        f"no worker can restore the memory ({why}); add one that can, or {advice}",
    )


def with_remedy(error: ServiceError, sandbox: Sandbox) -> ServiceError:
    """Adds the remedy to a worker's refusal to restore the memory, unless that names it."""
    refused = error.reason in (Reason.SNAPSHOT_INCOMPATIBLE, Reason.SNAPSHOT_CORRUPT)
    if not refused or "cold=True" in error.message:
        return error
    return ServiceError(error.reason, f"{error.message}; {remedy(sandbox)}")
