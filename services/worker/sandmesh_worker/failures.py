"""Turns failures of the host, a VMM or a peer into the errors that callers see."""

import errno

from sandmesh_common.disk_errors import disk_advice
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_guest.assets import AssetError
from sandmesh_worker.drivers.interface import DriverError, MissingVmmError


def explain(error: Exception, action: str, disk_use: str = "") -> ServiceError:
    """Converts `error` to a `ServiceError` about `action`.

    It is always a new error, so that it can be raised from `error` without a cycle of causes.
    """
    if isinstance(error, ServiceError):
        return ServiceError.from_status(error.to_status())
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return disk_full(action, disk_use)
        cause = cause.__cause__
    if isinstance(error, MissingVmmError):
        return unrestorable(str(error))
    if isinstance(error, DriverError | AssetError):
        return ServiceError(Reason.GUEST_FAILED, str(error))
    if isinstance(error, OSError):
        return ServiceError(Reason.INTERNAL, f"cannot {action}: {error.strerror or error}")
    return as_service_error(error, action)


def unrestorable(cause: str) -> ServiceError:
    """The error for a snapshot whose memory this worker cannot restore."""
    return ServiceError(
        Reason.SNAPSHOT_INCOMPATIBLE,
        f"the snapshot's memory cannot be restored here: {cause}; to boot its disk, restart the "
        "sandbox, or create one from the snapshot with cold=True",
    )


def disk_full(action: str, disk_use: str = "") -> ServiceError:
    return ServiceError(
        Reason.DISK_FULL,
        f"cannot {action}: the worker's disk is full; {disk_advice(disk_use)}",
        retry_after=30,
    )
