"""Measuring what uses a disk, on a real filesystem with reflinks."""

import os
import subprocess

import pytest

from sandmesh_worker.storage.usage import Part, measure

MIB = 1 << 20


@pytest.fixture
def xfs(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "xfs"
    folder.mkdir()
    subprocess.run(["mkfs.xfs", "-q", "-d", f"file,name={image},size=300m"], check=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    subprocess.run(["umount", folder], check=True)
    image.unlink()


def write(path, offset_mib, size_mib):
    path.touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), os.urandom(size_mib * MIB), offset_mib * MIB)
        os.fsync(file.fileno())


def test_a_block_that_files_share_counts_once_and_is_not_freed_with_one_of_them(xfs):
    write(xfs / "template", 0, 8)
    for source, target in (("template", "parent"), ("parent", "child")):
        subprocess.run(["cp", "--reflink=always", xfs / source, xfs / target], check=True)
        write(xfs / target, *((0, 2) if target == "parent" else (20, 3)))
    write(xfs / "parent", 30, 1)
    (xfs / "jail").hardlink_to(xfs / "child")
    (xfs / "escape").symlink_to("/usr")
    parts = [
        Part(xfs / "template", "templates"),
        *(Part(xfs / name, "sandboxes", name) for name in ("parent", "child", "deleted")),
        Part(xfs, "rest", trusted=False),
    ]
    usage = measure(parts, xfs.stat().st_dev)

    def mib(sizes):
        return {name: size // MIB for name, size in sizes.items()}

    assert mib(usage.by_kind) == {"templates": 8, "sandboxes": 6, "rest": 0}
    assert mib(usage.by_sandbox) == {"parent": 9, "child": 11}
    assert mib(usage.exclusive) == {"parent": 1, "child": 3}
