"""Garbage-collects the cache, which several stacks and releases may be using at once."""

import contextlib
import fcntl
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sandmesh_guest.assets.cache import MANIFEST, locked

# Long enough to go back to the last release without a download.
UNUSED_SECONDS = 30 * 24 * 3600
# Under `relatime`, a file's time of access moves at most once in this long.
_ACCESS_TIME_LAG_SECONDS = 24 * 3600
_PRUNED = ".pruned-"
_TRY_LOCK = fcntl.LOCK_EX | fcntl.LOCK_NB


def prune_cache(cache: Path, *, unused_seconds: float = UNUSED_SECONDS) -> int:
    """Removes replaced parts that have gone unused, and what killed builds left.

    The part of each kind that was used last always stays. Returns the bytes freed. What is busy or
    cannot be removed is left for the next time.
    """
    guest, firecracker = cache / "guest", cache / "firecracker"
    kinds: dict[str, list[Path]] = defaultdict(list)
    for part in _folders(guest, "[!.]*-" + "[0-9a-f]" * 16):
        kinds[part.name.rpartition("-")[0]].append(part)
    for parts in (*kinds.values(), _folders(firecracker, "[0-9]*.*.*")):
        for part in sorted(parts, key=_last_use)[:-1]:
            with contextlib.suppress(OSError), locked(part, _TRY_LOCK):
                if time.time() - _last_use(part) > unused_seconds + _ACCESS_TIME_LAG_SECONDS:
                    # First, so that nobody finds half of it.
                    part.rename(part.with_name(_PRUNED + part.name))
    freed = 0
    for folder in (*_folders(guest, f"{_PRUNED}*"), *_folders(firecracker, f"{_PRUNED}*")):
        freed += _remove(folder, lock=folder)
    for folder in _folders(guest, ".*.partial"):
        freed += _remove(folder, lock=folder.with_suffix(".lock"))
    return freed


def _folders(parent: Path, pattern: str) -> list[Path]:
    return [path for path in parent.glob(pattern) if path.is_dir() and not path.is_symlink()]


def _last_use(part: Path) -> float:
    # Releases up to 0.3.0 mark nothing, but each of their starts reads one of these files.
    reads = (status.st_atime for status in _statuses([part / MANIFEST, part / "jailer"]))
    return max([*reads, *(status.st_mtime for status in _statuses([part]))], default=0)


def _remove(folder: Path, lock: Path) -> int:
    with contextlib.suppress(OSError), locked(lock, _TRY_LOCK):
        # A file that a home has linked gives nothing back.
        files = [status for status in _statuses(folder.rglob("*")) if status.st_nlink == 1]
        shutil.rmtree(folder)
        return sum(status.st_blocks * 512 for status in files)
    return 0


def _statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            found.append(path.lstat())
    return found
