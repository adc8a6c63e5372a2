"""The user ids of a stack's unprivileged services. They are numbers, and no account has them."""

import fcntl
import os
from pathlib import Path

from sandmesh_common.confinement.ownership import SERVICE_UIDS
from sandmesh_common.rpc import Service
from sandmesh_common.settings.base import StackSettings

UNPRIVILEGED = (Service.GATEWAY, Service.TOKENS, Service.CONTROLLER)
_FIRST_UIDS = SERVICE_UIDS[::4]
# A link in the stack's run folder, whose text is the first id. It ends with the stack.
_CLAIM = "first-uid"


def uid_of(settings: StackSettings, name: str) -> int:
    """A service's user, which is also its group. Anyone may ask."""
    if name not in UNPRIVILEGED:
        return 0
    first = _claimed(settings.run_dir) or _candidate(settings, 0)
    return first + UNPRIVILEGED.index(Service(name))


def has_users(settings: StackSettings) -> bool:
    """Whether the stack has claimed its user ids."""
    return _claimed(settings.run_dir) is not None


def claim_users(settings: StackSettings) -> None:
    """Takes ids that no running stack has: the same at each start, unless another has those."""
    settings.make_run_dir(Service.LOCAL, mode=0o700)
    lock = os.open(settings.run_folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if has_users(settings):
            return
        taken = {_claimed(stack) for stack in settings.run_folder.iterdir()}
        candidates = (_candidate(settings, step) for step in range(len(taken) + 1))
        first = next(uid for uid in candidates if uid not in taken)
        (settings.run_dir / _CLAIM).symlink_to(str(first))
    finally:
        os.close(lock)


def _candidate(settings: StackSettings, step: int) -> int:
    return _FIRST_UIDS[(int(settings.stack_id, 16) + step) % len(_FIRST_UIDS)]


def _claimed(run_dir: Path) -> int | None:
    try:
        return int(os.readlink(run_dir / _CLAIM))
    except OSError:
        return None
