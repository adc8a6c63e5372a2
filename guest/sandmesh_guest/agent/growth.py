"""Grows the writable disk's filesystem to fill its device, before it is mounted.

The kernel cannot grow a mounted filesystem that has `sparse_super2`. An offline resize has no
journal, so the worker gives this boot a copy of the disk, and keeps that only if the boot succeeds.
"""

import os

# The added space is a hole, so its inode tables are zero already. Writing them would fill it.
_ENV = {"RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1", "LC_ALL": "C"}
_CLEAN, _CORRECTED, _UNCORRECTED = 0, 1, 4


def grow_filesystem(disk: str) -> None:
    """Ends the boot, with the cause on the console, unless the grown filesystem is sound."""
    # It replays the journal, and makes only the repairs that cannot lose data.
    _run("e2fsck", "-f", "-p", disk, accepted=(_CLEAN, _CORRECTED))
    _run("resize2fs", "-f", disk)
    _run("e2fsck", "-f", "-n", disk)


def _run(program: str, *arguments: str, accepted: tuple[int, ...] = (_CLEAN,)) -> None:
    pid = os.posix_spawn(f"/usr/sbin/{program}", (program, *arguments), _ENV)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status not in accepted:
        damaged = (program, status) == ("e2fsck", _UNCORRECTED)
        cause = "found damage that it cannot safely repair" if damaged else f"ended with {status}"
        raise SystemExit(f"sandmesh: {program} {cause}")
