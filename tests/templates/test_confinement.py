"""What the programs that read images can see and do, as the host's `/proc` shows it."""

import asyncio
import errno
import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import zstandard

import sandmesh
import sandmesh_worker
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_guest.assets import make_read_only_disk
from sandmesh_worker.templates import limits, tar_jobs, unpacking
from sandmesh_worker.templates.confined_tools import (
    TOOL_ID,
    ToolSpec,
    make_tool_folder,
    run_confined,
)
from sandmesh_worker.templates.tars import Budget
from tests.templates.images import Image, entry, folder, link, tar_of
from tests.templates.test_images import RAW_SOCKETS, as_saved, budget, import_archive

DAC_OVERRIDE = 1 << 1
SYSTEM = {"dev", "etc", "lib", "lib64", "tools", "usr"}
# Checks the tar in its first argument, as a worker would.
WORKER = """
import asyncio, pathlib, sys
from sandmesh_worker.templates import tar_jobs, tars
source, target = map(pathlib.Path, sys.argv[1:])
print(asyncio.run(tar_jobs.rewrite("layer", source, target, tars.Budget(1 << 20, 10))))
print(tar_jobs.__file__)
"""


@dataclass
class Seen:
    """A confined process."""

    pid: int
    status: dict[str, str]
    root: set[str]
    writable: set[str]
    namespaces: set[str]
    limits: str
    open_files: set[str]

    @classmethod
    def of(cls, pid):
        process = Path(f"/proc/{pid}")
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
        return cls(
            pid,
            dict(re.findall(r"(\w+):\t(.*)", (process / "status").read_text())),
            set(os.listdir(process / "root")),
            {m[4] for m in mounts if m[5].startswith("rw") and not m[4].startswith("/dev/")},
            {os.readlink(path) for path in (process / "ns").iterdir()},
            (process / "limits").read_text(),
            {os.readlink(path) for path in (process / "fd").iterdir()},
        )

    def assert_confined(self, capabilities=0):
        for ids in ("Uid", "Gid"):
            assert self.status[ids].split() == [str(TOOL_ID)] * 4
        assert self.status["Groups"].split() == []
        assert int(self.status["CapPrm"], 16) == int(self.status["CapEff"], 16) == capabilities
        assert self.status["NoNewPrivs"] == "1"
        for kind in ("net", "pid", "mnt", "ipc"):
            assert os.readlink(f"/proc/self/ns/{kind}") not in self.namespaces
        assert re.search(r"Max data size +[0-9]+ +[0-9]+ ", self.limits)


def descendants(pid):
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in path.read_text().split():
                yield int(child)
                yield from descendants(child)


def find(name, parent=None):
    """A descendant that runs this program as the tools' user."""
    for pid in descendants(parent or os.getpid()):
        with suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_text()
            if status.startswith(f"Name:\t{name}\n") and f"Uid:\t{TOOL_ID}" in status:
                return pid
    return None


def has_ended(pid):
    with suppress(OSError):
        return not os.listdir(f"/proc/{pid}/fd")
    return True


@pytest.fixture
def endless(tmp_path):
    """A source that never ends, and gives nothing. Its check waits, and so can be looked at."""
    os.mkfifo(path := tmp_path / "endless")
    with path.open("r+b", buffering=0):
        yield path


async def started(name):
    await asyncio.to_thread(wait_until, lambda: find(name), name)
    return find(name)


async def test_a_tar_is_checked_by_a_process_with_two_files_that_ends_on_cancel(endless, tmp_path):
    task = asyncio.create_task(tar_jobs.rewrite("layer", endless, tmp_path / "plain", budget()))
    try:
        seen = Seen.of(await started("python"))
        inside = Path(f"/proc/{seen.pid}/root")
        packages, system = set(os.listdir(inside / "packages")), set(os.listdir(inside / "usr"))
    finally:
        task.cancel()
        await asyncio.wait([task])

    seen.assert_confined()
    assert seen.root <= SYSTEM | {"packages", "python"}
    assert packages == {"sandmesh", "sandmesh_worker", "zstandard"}
    assert system <= {"bin", "lib", "lib64"}
    assert seen.writable == set()
    files = {path for path in seen.open_files if not path.startswith(("pipe:", "/memfd:"))}
    assert files == {"/dev/null", str(endless), str(tmp_path / "plain")}
    assert has_ended(seen.pid)


def test_a_check_ends_with_its_worker(endless, tmp_path):
    with subprocess.Popen([sys.executable, "-c", WORKER, endless, tmp_path / "plain"]) as worker:
        try:
            wait_until(lambda: find("python", worker.pid), "the check")
            family = list(descendants(worker.pid))
        finally:
            worker.kill()
    wait_until(lambda: all(map(has_ended, family)), "the check to end")


async def test_mke2fs_reads_only_the_tree_writes_only_the_disk_and_ends_on_cancel(tmp_path):
    # It searches a folder for each file that it adds, so this keeps it busy for seconds.
    (tree := tmp_path / "tree").mkdir()
    for number in range(10_000):
        (tree / f"{number:0200}").touch()
    task = asyncio.create_task(unpacking.make_disk(tmp_path, tmp_path / "disk", budget()))
    try:
        os.kill(pid := await started("mke2fs"), signal.SIGSTOP)
        seen = Seen.of(pid)
    finally:
        task.cancel()
        await asyncio.wait([task])

    seen.assert_confined(DAC_OVERRIDE)
    assert seen.root - SYSTEM == {"tree", "disk"}
    assert seen.writable == {"/disk"}
    assert has_ended(pid)


def facts_on(disk, names):
    """Each file's type, mode, owner, links, size and attributes, as the disk has them."""
    script = "".join(f"stat /{name}\n" for name in names)
    command = ["debugfs", "-f", "-", disk]
    shown = subprocess.run(command, input=script, capture_output=True, text=True, check=True).stdout
    wanted = re.compile(r"Inode:|User:|Links:|Fast link| +(security|user)\.")
    parts = shown.split("debugfs: stat /")[1:]
    facts = (" ".join(" ".join(filter(wanted.match, p.splitlines())).split()) for p in parts)
    return dict(zip(names, facts, strict=True))


async def test_the_disk_is_what_an_unconfined_mke2fs_makes(tmp_path):
    attributes = {"SCHILY.xattr.security.capability": RAW_SOCKETS, "SCHILY.xattr.user.note": "hi"}
    entries = [
        folder("private", mode=0, uid=7, gid=8),
        entry("private/key", "secret", mode=0, uid=2**32 - 2, gid=70000, pax_headers=attributes),
        entry("implied/su", "program", mode=0o6755),
        link("same", "implied/su", tarfile.LNKTYPE),
        link("absolute", "/etc/passwd"),
        entry("pipe", kind=tarfile.FIFOTYPE),
        folder("tmp", mode=0o1777),
    ]
    _, tree = await import_archive(as_saved(Image([tar_of(entries)]), tmp_path), tmp_path)
    make_read_only_disk(tmp_path / "unconfined", tree, label="sandmesh-root")

    names = ["", "lost+found", "implied", *(member.name for member, _ in entries)]
    facts = facts_on(tmp_path / "disk", names)
    assert facts == facts_on(tmp_path / "unconfined", names)
    assert facts["same"] == facts["implied/su"]
    assert re.search(r"Mode: 06755 .* Links: 2", facts["same"])
    for fact in ("Mode: 0000", "Group: 70000", "security.capability", 'user.note (2) = "hi"'):
        assert fact in facts["private/key"]
    assert all("User: 0 Group: 0" in facts[name] for name in ("", "implied"))


def test_a_check_runs_from_code_and_an_interpreter_that_only_another_user_can_read(tmp_path):
    private = tmp_path / "private"
    for package in (sandmesh, sandmesh_worker, zstandard):
        shutil.copytree(package.__path__[0], private / package.__name__)
    python = shutil.copy(Path(sys.executable).resolve(), private / "python")
    subprocess.run(["chown", "-R", "4321:4321", private], check=True)
    subprocess.run(["chmod", "-R", "go=", private], check=True)
    (tmp_path / "layer").write_bytes(zstandard.compress(tar_of([entry("file")])))

    command = [python, "-c", WORKER, tmp_path / "layer", tmp_path / "plain"]
    paths = os.pathsep.join([str(private), *sys.path])
    env = os.environ | {"PYTHONPATH": paths, "PYTHONHOME": sys.base_prefix}
    found, code = subprocess.check_output(command, env=env, text=True, umask=0o077).split()
    assert (found, Path(code).is_relative_to(private)) == ("tar", True)
    with tarfile.open(tmp_path / "plain") as tar:
        assert tar.getnames() == ["file"]


async def test_a_tool_sees_and_writes_only_its_folder(tmp_path):
    spec = ToolSpec(job := make_tool_folder(tmp_path / "job"))
    script = f"touch /job/made; ls {tmp_path} /etc/passwd /usr/local /proc; echo ran"
    assert await run_confined(spec, "dash", "-c", script) == b"ran\n"
    assert (job / "made").stat().st_uid == TOOL_ID
    for path in ("/made", "/usr/lib/made", "/dev/shm/made"):
        with pytest.raises(ValueError, match="Read-only"):
            await run_confined(spec, "touch", path)


async def test_a_tool_is_refused_more_memory_or_time_than_it_was_given():
    buffer = ("dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1")
    await run_confined(ToolSpec(), *buffer)
    with pytest.raises(ValueError, match="memory exhausted"):
        await run_confined(ToolSpec(memory_bytes=32 << 20), *buffer)
    with pytest.raises(ValueError, match=r"sleep took more than 0\.1 seconds"):
        await run_confined(ToolSpec(seconds=0.1), "sleep", "infinity")
    assert not find("sleep")


async def test_a_tar_whose_headers_grow_when_rewritten_is_bounded(tmp_path):
    shared = {f"SCHILY.xattr.user.{number}": "x" * 1000 for number in range(10)}
    with tarfile.open(tmp_path / "layer", "w", pax_headers=shared) as tar:
        for number in range(900):
            tar.addfile(tarfile.TarInfo(str(number)))
    with pytest.raises(ValueError, match="unpacks to more than 1 MiB"):
        await tar_jobs.rewrite("layer", tmp_path / "layer", tmp_path / "out", Budget(1 << 20, 1000))
    assert (tmp_path / "out").stat().st_size <= limits.TAR_GROWTH << 20


async def test_layers_share_one_budget(tmp_path):
    (source := tmp_path / "layer").write_bytes(tar_of(entry(str(number)) for number in range(6)))
    shared = Budget(1 << 20, 10)
    await tar_jobs.rewrite("layer", source, tmp_path / "out", shared)
    with pytest.raises(ValueError, match="more than 10 files"):
        await tar_jobs.rewrite("layer", source, tmp_path / "out", shared)


async def test_a_full_disk_is_not_blamed_on_the_tar(tmp_path):
    (source := tmp_path / "layer").write_bytes(tar_of([entry("file")]))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        await tar_jobs.rewrite("layer", source, Path("/dev/full"), budget())


async def test_a_file_for_add_is_unpacked_only_if_it_is_a_tar(tmp_path):
    source, plain = tmp_path / "file", tmp_path / "plain"
    source.write_bytes(gzip.compress(b"text" * 1000))
    assert not await tar_jobs.rewrite("attachment", source, plain, budget())
    source.write_bytes(gzip.compress(tar_of([entry("inside")])))
    assert await tar_jobs.rewrite("attachment", source, plain, budget())
    with tarfile.open(plain, "r:") as tar:
        assert tar.getnames() == ["inside"]
