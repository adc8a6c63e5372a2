"""A home gets the best filesystem that it can, and one that has a volume never starts without."""

import fcntl
import os
import shutil
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.host.volume import has_reflinks
from sandmesh_local.host.volume import check_volume
from sandmesh_worker.documents import NewerFormatError
from sandmesh_worker.drivers import host
from sandmesh_worker.storage.records import WorkerRecord
from sandmesh_worker.volume import VolumeError, limits, open_volume, tearing_down, xfs
from tests.volume.homes import MIB, write


def test_a_home_on_ext4_gets_a_private_volume_that_can_hold_a_jail(home):
    assert "will make" in check_volume(home.settings).detail
    assert home.open().kind == "image"
    assert has_reflinks(home.folder)
    assert not os.statvfs(home.folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC)
    for path in (home.folder, home.files.folder, home.files.image):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    (device,) = leaks.loop_devices(home.settings)
    assert Path("/sys/block", Path(device).name, "loop/dio").read_text() == "1\n"
    assert str(home.files.image) in check_volume(home.settings).detail


def test_a_home_with_reflinks_is_used_as_it_is(home):
    home.open().provide(200 * MIB, 0)
    inner = home.settings.model_copy(update={"home": home.folder / "home"})
    volume = open_volume(inner)
    assert (volume.kind, volume.host_free_bytes()) == ("native", 0)
    assert volume.free_bytes() == shutil.disk_usage(home.folder).free
    assert not os.listdir(inner.home / "volume")
    assert "needs no volume" in check_volume(inner).detail


def test_a_home_without_a_volume_copies_and_doctor_says_why(home, monkeypatch):
    def assert_plain(cause, **changes):
        volume = home.open(**changes)
        assert volume.kind == "plain"
        assert cause in volume.reason
        finding = check_volume(home.settings.model_copy(update=changes))
        assert finding.result == "warning"
        assert cause in finding.detail
        assert not os.listdir(home.folder)
        assert os.listdir(home.files.folder) == ["reason"]
        assert not leaks.loop_devices(home.settings)

    assert_plain("SANDMESH_WORKER_VOLUME", worker_volume="off")
    with home.disk.full(leaving=100 * MIB):
        assert_plain("MiB free")
    with monkeypatch.context() as faults:
        faults.setattr(xfs, "mkfs_options", lambda *_: ["-m", "unheard=1"])
        assert_plain("mkfs.xfs failed: unknown option")
    with monkeypatch.context() as faults:
        faults.setenv("PATH", "/nonexistent")
        faults.setattr(host, "_SYSTEM_PATH", "/nonexistent")
        assert_plain("not installed")
    assert home.open().kind == "image"
    assert check_volume(home.settings).result == "ok"


def test_a_worker_folder_on_a_disk_of_its_own_stays_there(home):
    home.folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", home.folder], check=True)
    assert "is a mount point" in home.open().reason


def test_turning_the_volume_off_hides_no_data(home):
    home.open()
    write(home.folder / "kept", b"data")
    home.down()
    assert home.open(worker_volume="off").kind == "image"
    assert (home.folder / "kept").read_bytes() == b"data"


def test_the_bare_mount_point_is_refused_by_a_reader_of_the_old_layout(home):
    home.open()
    home.down()
    with pytest.raises(NewerFormatError):
        WorkerRecord.advance(home.folder / "worker.json")
    # As from a backup that stayed on one filesystem.
    shutil.rmtree(home.folder)
    home.open()
    home.down()
    with pytest.raises(NewerFormatError):
        WorkerRecord.advance(home.folder / "worker.json")


def test_a_volume_that_is_missing_damaged_or_doubled_is_refused_and_down_still_works(home):
    home.open()
    WorkerRecord.advance(home.folder / "worker.json")
    record = (home.folder / "worker.json").read_bytes()
    home.down()

    home.files.image.rename(away := home.disk.folder / "away")
    with pytest.raises(VolumeError, match="is missing"):
        home.open()
    home.down()
    away.rename(home.files.image)

    write(home.files.image, b"junk")
    with pytest.raises(VolumeError, match=r"cannot mount .*worker\.xfs"):
        home.open()
    home.down()
    write(home.files.image, b"XFSB")

    (home.folder / "worker.json").write_bytes(record)
    with pytest.raises(VolumeError, match="move one of them away"):
        home.open()
    (home.folder / "worker.json").unlink()
    home.open()
    assert (home.folder / "worker.json").read_bytes() == record


def test_a_restarted_worker_keeps_the_mount_and_the_loop_device(home):
    home.open()
    before = leaks.mounts(home.settings), home.loop_devices()
    home.close()
    home.open()
    assert (leaks.mounts(home.settings), home.loop_devices()) == before


def test_a_new_container_without_loop_nodes_joins_the_filesystem_that_a_vmm_still_uses(home):
    container = ["unshare", "--mount", "sh", "-c"]
    container += ['mount -t tmpfs tmpfs /dev && mknod /dev/null c 1 3 && exec "$@"', "sh"]
    vmm = """
open_volume(settings).close()
disk = open(settings.home / "worker/disk", "wb", buffering=0)
os.system(f"umount --lazy {settings.home}/worker")
disk.write(b"not flushed")
print("ready", flush=True)
input()
"""
    successor = """
open_volume(settings)
print((settings.home / "worker/disk").read_text(), flush=True)
input()
"""
    with home.worker(vmm, *container) as first:
        assert b"ready\n" in first.stdout
        with home.worker(successor, *container) as second:
            assert b"not flushed\n" in second.stdout
            assert (
                len(subprocess.check_output(["losetup", "-j", home.files.image]).splitlines()) == 1
            )
    home.down()


def test_a_copy_of_a_home_mounts_beside_its_original(home):
    home.open()
    write(home.folder / "kept", b"data")
    home.down()
    (copy := home.disk.folder / "copy").mkdir()
    subprocess.run(["cp", "-a", home.folder, home.files.folder, copy], check=True)
    home.open()
    open_volume(home.settings.model_copy(update={"home": copy})).close()
    assert (copy / "worker/kept").read_bytes() == b"data"


def test_down_waits_for_a_brief_holder_and_names_a_lasting_one(home, monkeypatch):
    home.open()
    with ThreadPoolExecutor(1) as pool:
        with (home.folder / "held").open("w"):
            down = pool.submit(home.down)
            wait_until(lambda: not os.path.ismount(home.folder), "the volume to be unmounted")
            assert not down.done()
        down.result()

    home.open()
    monkeypatch.setattr(limits, "RELEASE_SECONDS", 0.1)
    with (home.folder / "held").open(), pytest.raises(VolumeError, match="still uses"):
        home.down()
    wait_until(lambda: not home.loop_devices(), "the loop device to detach itself")


def test_a_teardown_that_fails_still_unmounts(home):
    home.open()
    home.close()
    with pytest.raises(TimeoutError), tearing_down(home.settings):
        raise TimeoutError
    assert not leaks.mounts(home.settings)
    wait_until(lambda: not home.loop_devices(), "the loop device to detach itself")


def test_a_volume_that_has_shut_down_says_so_and_works_again_after_down(home):
    volume = home.open()
    write(home.folder / "kept", b"data")
    with (home.folder / "kept").open() as file:
        fcntl.ioctl(file, 0x8004587D, struct.pack("I", 2))
    with pytest.raises(VolumeError, match="has shut down"):
        volume.provide(0, 0)
    home.close()
    with pytest.raises(VolumeError, match="has shut down"):
        home.open()
    assert check_volume(home.settings).result == "failed"
    home.down()
    home.open()
    assert (home.folder / "kept").read_bytes() == b"data"


def test_groups_are_sized_for_the_host_and_mkfs_gets_only_options_that_it_knows():
    assert [xfs.group_bytes(gib << 30) >> 30 for gib in (5, 4000, 100_000)] == [4, 15, 64]
    old, new = (" ".join(xfs.mkfs_options(version, 4 << 30)) for version in ((5, 13), (6, 18)))
    for option in ("nrext64=0", "exchange=0", "parent=0"):
        assert option in new
        assert option not in old
