"""Edits a real overlay at random, and checks the comparison against reading both trees whole.

Run it in a mount namespace of its own, with a folder and seeds.
"""

import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from sandmesh_guest.agent import linux
from sandmesh_guest.assets.disks import make_read_only_disk, make_writable_disk
from sandmesh_guest.changes import mounts
from sandmesh_guest.changes.comparison import Comparison
from sandmesh_guest.v1.comparison_pb2 import Job
from sandmesh_worker import reflinks
from sandmesh_worker.changes import ranges
from sandmesh_worker.storage.extents import physical_map

NAMES = (b"a", b"b", b"c d", b"line\nbreak", b"\xff")
DISK_MIB = 16


def edit(dice, root):
    """Makes one change, or fails to."""

    def existing():
        found = [
            os.path.join(top, name) for top, dirs, files in os.walk(root) for name in dirs + files
        ]
        return dice.choice(sorted(found) or [root + b"/a"])

    def new():
        return os.path.join(
            dice.choice(sorted(top for top, _, _ in os.walk(root))), dice.choice(NAMES)
        )

    def write(path, offset=None):
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(path, flags | os.O_TRUNC * (offset is None)), "wb") as file:
            times = os.stat(path)
            file.seek(offset or 0)
            file.write(dice.choice([b"", b"one\n", b"two\n", b"x" * 9000]))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    def remove(path):
        (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def empty(path):
        remove(path)
        os.mkdir(path)

    edits = [
        *[lambda: write(new()), lambda: os.mkdir(new()), lambda: os.rename(existing(), new())] * 2,
        lambda: write(existing(), dice.choice([0, 5000, 100_000])),
        lambda: remove(existing()),
        lambda: empty(existing()),
        lambda: os.symlink(dice.choice([b"nowhere", b"n" * 100]), new()),
        lambda: os.link(existing(), new(), follow_symlinks=False),
        lambda: os.mkfifo(new()),
        lambda: os.chmod(existing(), dice.choice([0o644, 0o755, 0o4755])),
        lambda: os.lchown(existing(), dice.randrange(2), 0),
        lambda: os.utime(existing(), follow_symlinks=False),
        lambda: os.setxattr(existing(), "user.x", dice.choice([b"1", b"2" * 500, b"3" * 500])),
    ]
    with suppress(OSError):
        dice.choice(edits)()


def read_tree(root):
    tree = {}
    for top, folders, files in os.walk(root):
        for path in (os.path.join(top, name) for name in folders + files):
            status, content = os.lstat(path), None
            if stat.S_ISREG(status.st_mode):
                content = Path(os.fsdecode(path)).read_bytes()
            elif stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            names = os.listxattr(path, follow_symlinks=False)
            xattrs = {name: os.getxattr(path, name) for name in names}
            tree[path.removeprefix(root)] = status.st_mode, status.st_uid, content, xattrs
    return tree


def check(folder, seed):
    """Returns how many changes there were."""
    dice = random.Random(seed)
    ((tree := folder / "tree") / "edited").mkdir(parents=True)
    for _ in range(60):
        edit(dice, bytes(tree / "edited"))
    make_read_only_disk(template := folder / "template", tree, label="template")
    make_writable_disk(disk := folder / "disk", DISK_MIB)
    for image, name in ((template, "lower"), (disk, "writable")):
        (folder / name).mkdir()
        subprocess.run(["mount", "-o", "loop,noatime", image, folder / name], check=True)
    mounts.mount_root(f"{folder}/root", [f"{folder}/lower"], f"{folder}/writable")
    root, device = bytes(folder / "root"), os.open(folder / "device", os.O_RDWR | os.O_CREAT)

    def append(image):
        """While it is mounted, so that its journal has to be replayed."""
        place = Job.Place(offset=os.fstat(device).st_size, size=image.stat().st_size)
        os.ftruncate(device, place.offset + place.size)
        with image.open("rb") as file:
            reflinks.clone_range(file.fileno(), device, 0, place.size, place.offset)
        return place

    states, places = [], []
    # Enough for whole pieces of the table of inodes to stay as they are.
    (bulk := folder / "root/bulk").mkdir()
    for number in range(400):
        (bulk / str(number)).write_text("honest")
    for count in (dice.choice([0, 40]), dice.choice([1, 5, 40])):
        for _ in range(count):
            edit(dice, root + b"/edited")
        states.append(read_tree(root))
        linux.checked(linux.libc.syncfs(os.open(root, os.O_RDONLY)))
        places.append(append(disk))
    victim = f"/bulk/{dice.randrange(400)}"
    with open(f"{folder}/writable/upper{victim}", "rb") as file:
        (extent,) = physical_map(file.fileno())
    os.pwrite(device, b"forged", places[1].offset + extent.address)
    job = Job(layers=[append(template)], before=places[0], after=places[1], limit=1000)

    found = []
    comparison = Comparison(job, device, f"{folder}/mounts", found.append)
    comparison.prepare()
    assert not comparison.run(ranges.differing(folder / "device", *places, threading.Event()))
    was, now = states
    expected = [
        (path, path in was, path in now) for path in was | now if was.get(path) != now.get(path)
    ]
    expected.append((victim.encode(), True, True))
    listed = [(each.path, bool(each.old_mode), bool(each.new_mode)) for each in found]
    assert sorted(listed) == sorted(expected), (seed, set(listed) ^ set(expected))
    return len(found)


if __name__ == "__main__":
    scratch, *seeds = sys.argv[1:]
    for number in seeds:
        (own := Path(scratch, number)).mkdir()
        print(check(own, int(number)))
