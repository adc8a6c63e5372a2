"""Allocates each VM a user id that no other VM on the host has, whichever stack it belongs to."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Enough to find the last free id of a small range; in the default range the first is free.
MAX_ATTEMPTS = 1 << 16


class Uids:
    """Claims and releases user ids.

    A claim is a symbolic link, named for the id, to its VM's folder. A reboot clears all claims.
    """

    def __init__(self, claims: Path, ids: range) -> None:
        self._claims = claims
        self._ids = ids

    def claim(self, folder: Path) -> int:
        self._claims.parent.mkdir(mode=0o711, exist_ok=True)
        self._claims.mkdir(mode=0o700, exist_ok=True)
        uid_link = folder / "uid"
        for uid in self._candidates(folder):
            # Record the id first, so that a crash leaves no claim that `release` cannot find.
            uid_link.symlink_to(str(uid))
            with suppress(FileExistsError):
                (self._claims / str(uid)).symlink_to(folder)
                return uid
            uid_link.unlink()
        raise OSError("every user id for VMs is taken; raise SANDMESH_VM_UID_COUNT")

    def release(self, folder: Path) -> None:
        if (uid := recorded_uid(folder)) is not None:
            claim = self._claims / str(uid)
            with suppress(FileNotFoundError):
                if claim.readlink() == folder:
                    claim.unlink()

    def _candidates(self, folder: Path) -> Iterator[int]:
        # Scattered, so that stacks in containers that do not share /run are unlikely to meet.
        first = int.from_bytes(hashlib.sha256(bytes(folder)).digest())
        for step in range(min(len(self._ids), MAX_ATTEMPTS)):
            yield self._ids[(first + step) % len(self._ids)]


def recorded_uid(folder: Path) -> int | None:
    """The user id that a VM's folder records, if it has one yet."""
    try:
        return int(os.readlink(folder / "uid"))
    except FileNotFoundError:
        return None
