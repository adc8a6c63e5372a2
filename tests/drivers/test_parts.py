"""The parts that both drivers share, without a VM."""

import ctypes
import json
import mmap
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh_common.errors import StartupError
from sandmesh_worker import reflinks
from sandmesh_worker.drivers import jail, limits, pages
from sandmesh_worker.drivers.cgroups import find_hierarchies, find_root_join_files, limit_files
from sandmesh_worker.drivers.console import explain_end, has_halted, printable
from sandmesh_worker.drivers.interface import DriverError, Extent
from sandmesh_worker.drivers.pages import PAGE_BYTES
from sandmesh_worker.drivers.record import FILE_NAME, read_record
from sandmesh_worker.drivers.uids import Uids

PAGES = 320
page_sets = st.sets(st.integers(0, PAGES - 1))
chunk_sets = st.sets(st.integers(0, PAGES * PAGE_BYTES // limits.MEMORY_CHUNK_BYTES - 1))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(read=page_sets, written=page_sets, zeroed=page_sets, given_back=chunk_sets)
def test_a_copy_of_the_image_is_made_equal_to_ram(read, written, zeroed, given_back):
    chunk = limits.MEMORY_CHUNK_BYTES
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.NamedTemporaryFile() as image,
        tempfile.TemporaryFile(buffering=0) as target,
    ):
        patch.setattr(limits, "SCAN_BYTES", 7 * chunk)
        patch.setattr(limits, "COPY_BYTES", 3 * chunk)
        for file in (image, target):
            os.pwrite(file.fileno(), b"i" * PAGES * PAGE_BYTES, 0)
        with mmap.mmap(image.fileno(), 0, mmap.MAP_PRIVATE) as memory:
            (region,) = regions = pages.mapped_regions(os.getpid(), Path(image.name).name)
            assert pages.cover(regions, PAGES * PAGE_BYTES)
            assert all(memory[page * PAGE_BYTES] for page in read)
            for number in given_back:
                map_anonymous(region.address + number * chunk, chunk)
            for page in written:
                memory[page * PAGE_BYTES + page] = 1
            cleared = {page * PAGE_BYTES // chunk for page in zeroed}
            for number in cleared:
                memory[number * chunk : (number + 1) * chunk] = bytes(chunk)
            extents = pages.copy_written(os.getpid(), regions, target.fileno())
            assert os.pread(target.fileno(), len(memory) + 1, 0) == memory[:]
            wanted = sorted({page * PAGE_BYTES // chunk for page in written} - cleared)
            assert extents == pages.join(Extent(number * chunk, chunk) for number in wanted)
            for number in cleared:
                assert os.lseek(target.fileno(), number * chunk, os.SEEK_HOLE) == number * chunk


def test_a_guest_that_gives_back_every_other_page_does_not_fragment_its_image(tmp_path):
    chunk, size = limits.MEMORY_CHUNK_BYTES, 16 << 20
    for name in ("image", "target"):
        (tmp_path / name).write_bytes(b"i" * size)
    with (
        (tmp_path / "image").open("r+b") as image,
        (tmp_path / "target").open("r+b", buffering=0) as target,
        mmap.mmap(image.fileno(), 0, mmap.MAP_PRIVATE) as memory,
    ):
        (region,) = regions = pages.mapped_regions(os.getpid(), f"{tmp_path.name}/image")
        for offset in range(0, size, 2 * PAGE_BYTES):
            map_anonymous(region.address + offset, PAGE_BYTES)
        map_anonymous(region.address + chunk - PAGE_BYTES, 2 * chunk)
        memory[9 * chunk] = 1
        pages.copy_written(os.getpid(), regions, target.fileno())
        kept = list(reflinks.data_ranges(target.fileno(), 0, size))
        assert kept == [(0, chunk), (2 * chunk, size)]
        assert os.pread(target.fileno(), chunk, 9 * chunk) == memory[9 * chunk : 10 * chunk]


def map_anonymous(address, length):
    """What Firecracker does to memory that its guest reports as free."""
    fixed, function = 0x10, ctypes.CDLL(None).mmap
    function.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
    arguments = (
        ctypes.c_size_t(length),
        mmap.PROT_READ | mmap.PROT_WRITE,
        flags,
        -1,
        ctypes.c_long(0),
    )
    assert function(ctypes.c_void_p(address), *arguments) == address


@settings(derandomize=True)
@given(st.binary() | st.text().map(str.encode))
def test_any_console_output_is_safe_to_print(raw):
    assert printable(raw).replace("\n", "").replace("\t", "").isprintable()


def test_a_guest_cannot_forge_what_the_host_knows_or_flood_a_reason():
    panic = "[    1.000000] Kernel panic - not syncing: " + "x" * 5000
    assert len(explain_end(0, False, panic, "")) == limits.MAX_REASON_CHARACTERS
    assert explain_end(-31, False, panic, "") == "the VMM was ended by signal 31"
    signalled = "qemu: terminating on signal 15 from pid 1"
    assert explain_end(0, False, "", signalled) == "the VMM was ended by signal 15, from the host"
    assert "memory limit" in explain_end(-9, True, panic, "")


def test_an_agent_that_gives_up_its_boot_is_quoted_in_place_of_the_panic():
    panic = "[    1.000000] Kernel panic - not syncing: Attempted to kill init!"
    assert explain_end(0, False, f"sandmesh: no disk\n{panic}", "").endswith("boot: no disk")
    assert "kill init" in explain_end(0, False, f"sandmesh: a warning\nmore\n{panic}", "")


def test_a_panic_after_an_oops_says_where_the_kernel_failed():
    oops, place = "Oops: int3: 0000 [#1] PREEMPT SMP NOPTI", "RIP: 0010:schedule+0x5/0xd0"
    lines = [oops, place, "RIP: 0033:0x4011", place, "Kernel panic - not syncing: Fatal exception"]
    reason = explain_end(0, False, "".join(f"[    9.000000] {line}\n" for line in lines), "")
    assert reason == f"the guest kernel panicked: Fatal exception; {oops}; {place}"


def test_only_a_line_like_the_kernels_is_a_halt():
    assert has_halted(b"[   12.000001] reboot: Power off not available: System halted instead\r\n")
    assert not has_halted(b"$ grep 'reboot: System halted' log\r\n")


def test_controllers_are_found_in_v1_hybrid_and_v2(tmp_path):
    (tmp_path / "a b").mkdir()
    offered = tmp_path / "a b/cgroup.controllers"
    v2 = f"cgroup2 {tmp_path}/a\\040b cgroup2 rw 0 0\n"
    cpu = "cgroup /c/cpuset cgroup rw,cpuset 0 0\ncgroup /c/cpu cgroup rw,cpu,cpuacct 0 0\n"
    rest = "cgroup /c/memory cgroup rw,memory 0 0\ncgroup /c/pids cgroup rw,pids 0 0\n"

    def files(mounts: str, controllers: str) -> dict[str, set[str]]:
        offered.write_text(controllers)
        return {h.mount.name: set(limit_files(h, 2, 512)) for h in find_hierarchies(mounts)}

    assert list(files(v2 + cpu + rest, "")) == ["cpu", "memory", "pids"]
    assert files(cpu + v2, "memory pids") == {
        "cpu": {"cpu.cfs_period_us", "cpu.cfs_quota_us"},
        "a b": {"memory.max", "memory.swap.max", "pids.max"},
    }
    assert "cpu.max" in files(v2, "cpuset cpu memory pids")["a b"]
    with pytest.raises(StartupError, match="the memory controller"):
        files(v2, "cpu pids")


def test_a_vm_leaves_the_workers_cgroups_in_the_hierarchies_that_set_no_limit():
    names = ("cpu,cpuacct", "memory", "pids", "freezer", "blkio", "name=systemd")
    mounts = "".join(f"cgroup /c/{name} cgroup rw,{name} 0 0\n" for name in names)
    mounts += "cgroup2 /c/unified cgroup2 rw 0 0\n"
    membership = "".join(
        f"1:{name}:{'/' if name == 'blkio' else '/pod'}\n" for name in (*names, "")
    )
    exits = find_root_join_files(mounts, membership, find_hierarchies(mounts))
    assert list(map(str, exits)) == [
        "/c/freezer/tasks",
        "/c/name=systemd/tasks",
        "/c/unified/cgroup.procs",
    ]


def test_two_stacks_never_hold_one_uid(tmp_path):
    folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    one, other = (Uids(tmp_path / "run/uids", range(5000, 5003)) for _ in range(2))
    uids = [one.claim(folders[0]), other.claim(folders[1]), one.claim(folders[2])]
    assert sorted(uids) == [5000, 5001, 5002]
    with pytest.raises(OSError, match="SANDMESH_VM_UID_COUNT"):
        other.claim(folders[3])
    other.release(folders[1])
    assert one.claim(folders[3]) == uids[1]
    # A repeated release must not free what is now another's.
    other.release(folders[1])
    assert len(os.listdir(tmp_path / "run/uids")) == 3


def test_a_torn_record_is_no_vm_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"\0\0\0")
    assert read_record(tmp_path) is None
    (tmp_path / FILE_NAME).write_text(json.dumps({"format": 99}))
    with pytest.raises(DriverError, match="newer Sandmesh"):
        read_record(tmp_path)


async def test_a_socket_is_reached_by_a_long_path_but_not_through_a_link(tmp_path):
    folder = tmp_path / ("long" * 40)
    folder.mkdir()
    (folder / "link").symlink_to("real")
    with jail.listen(folder / "real"):
        _, writer = await jail.connect(folder / "real")
        writer.close()
        await writer.wait_closed()
        with pytest.raises(ConnectionError, match="not a socket"):
            await jail.connect(folder / "link")
