"""The words in which a worker and the controller both refuse for lack of disk."""

from sandmesh_common.errors import Reason, ServiceError

_RETRY_SECONDS = 10.0


def disk_advice(disk_use: str) -> str:
    """Ends a refusal with what uses the disk, if that is known, and what to do."""
    advice = "delete sandboxes or snapshots, or have an operator run `sandmesh df`"
    return f"in use: {disk_use}; {advice}" if disk_use else advice


def held_for_disk(sandbox_id: str, disk_use: str) -> ServiceError:
    """The error for using a sandbox that its worker has paused for lack of disk."""
    return ServiceError(
        Reason.DISK_FULL,
        f"sandbox {sandbox_id} is paused because its worker's disk is nearly full, and goes on "
        f"by itself when there is room; {disk_advice(disk_use)}",
        retry_after=_RETRY_SECONDS,
    )
