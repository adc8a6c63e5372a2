"""Puts a sandbox's process records and output logs into a snapshot, and takes them out.

A file that is never written again is hard-linked, so a long history costs no copying. One that
may still grow is cloned, and has `OPEN` after its name while it is in the snapshot.
"""

import errno
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandmesh_common.files import open_folder
from sandmesh_worker.storage import sparse

OPEN = ".open"


def save(
    source: Path,
    final: Iterable[str],
    contents: Mapping[str, bytes],
    sizes: Mapping[Path, int],
    target: Path,
) -> None:
    """Saves the `final` files, and open ones from their `contents` or up to their `sizes`."""
    target.mkdir(mode=0o700)
    link(source, final, target)
    for name, content in contents.items():
        (target / f"{name}{OPEN}").write_bytes(content)
    for path, size in sizes.items():
        sparse.clone(path, copy := target / f"{path.name}{OPEN}")
        os.truncate(copy, size)


def restore(saved: Path, target: Path, *, open_only: bool = False) -> None:
    """Takes out all that was saved, or the files of only those processes that have an open one."""
    target.mkdir(mode=0o700)
    names = os.listdir(saved)
    if open_only:
        wanted = {name.partition(".")[0] for name in names if name.endswith(OPEN)}
        names = [name for name in names if name.partition(".")[0] in wanted]
    link(saved, (name for name in names if not name.endswith(OPEN)), target)
    for name in names:
        if name.endswith(OPEN):
            sparse.clone(saved / name, target / name.removesuffix(OPEN))


def with_links(folder: Path, *, at_most: int) -> list[Path]:
    return [Path(file) for file in os.scandir(folder) if file.stat().st_nlink <= at_most]


def unflushed(folder: Path) -> list[Path]:
    """What to flush to make a sandbox's logs durable. Those that a snapshot links already are."""
    return [*with_links(folder, at_most=1), folder]


def link(source: Path, names: Iterable[str], target: Path) -> None:
    """Links files of one folder into another, or copies them where that cannot be done."""
    with open_folder(source) as reader, open_folder(target) as writer:
        for name in names:
            try:
                os.link(name, name, src_dir_fd=reader, dst_dir_fd=writer)
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EMLINK, errno.EPERM):
                    raise
                sparse.clone(source / name, target / name)
