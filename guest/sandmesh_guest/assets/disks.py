"""ext4 images, made without mounting them."""

import os
from pathlib import Path

from sandmesh_guest.assets.tools import run_tool

_BLOCK = 4096
_MIB = 1 << 20
_FORMAT = ("-q", "-F", "-t", "ext4", "-b", str(_BLOCK), "-I", "256", "-m", "0")


def make_read_only_disk(path: Path, tree: Path, *, label: str) -> None:
    """Packs a trusted `tree` into an image with no journal and little free space."""
    options = prepare_read_only_disk(path, tree, label=label)
    run_tool("mke2fs", *options, "-d", tree, path.absolute())


def prepare_read_only_disk(path: Path, tree: Path, *, label: str) -> list[str]:
    """Makes an empty file large enough for `tree`, and returns the options for `mke2fs`."""
    entries = content = 0
    # A file is stored once, however many hard links it has.
    counted = set()
    for folder, folders, files in os.walk(tree):
        for name in (*folders, *files):
            entries += 1
            status = os.lstat(os.path.join(folder, name))
            content += 1 if status.st_ino in counted else status.st_size // _BLOCK + 1
            if status.st_nlink > 1:
                counted.add(status.st_ino)
    inodes = entries + 1024
    with path.open("xb") as file:
        file.truncate((content + content // 20 + inodes // 16) * _BLOCK + 16 * _MIB)
    return [*_FORMAT, "-L", label, "-O", "^has_journal,^resize_inode", "-N", str(inodes)]


def make_writable_disk(path: Path, size_mib: int) -> None:
    """Makes an empty, journalled, sparse disk. Few of its blocks exist, so it is quick to copy."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.truncate(size_mib * _MIB)
    try:
        run_tool(
            "mke2fs",
            *_FORMAT,
            *("-L", "sandmesh-write"),
            *("-O", "sparse_super2,^resize_inode"),
            # Package trees such as node_modules are mostly small files.
            *("-i", "8192"),
            *("-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0"),
            path.absolute(),
        )
    except BaseException:
        path.unlink()
        raise
