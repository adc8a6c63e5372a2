"""A home from before volumes is moved into one, and loses nothing wherever that is cut short."""

import itertools
import os
import shutil
import signal
import socket
import stat
import subprocess
import threading
from types import SimpleNamespace

import pytest

from sandmesh_common.errors import StartupError
from sandmesh_common.host.volume import VolumeFiles, read_line
from sandmesh_common.settings import Settings
from sandmesh_local.commands import readiness
from sandmesh_local.host.volume import check_volume
from sandmesh_worker.documents import NewerFormatError
from sandmesh_worker.storage.records import WorkerRecord
from sandmesh_worker.volume import VolumeError, open_volume
from tests.volume.homes import MIB, describe, write

# For each number that it reads, a child opens the volume and is killed before that system call.
KILLED_AT_A_CALL = """
import signal, structlog
structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
CHANGING = {"ioctl", "fsync", "sendfile", "rename", "replace", "unlink", "rmdir", "link", "mkdir"}
CHANGING |= {"ftruncate", "truncate", "fork_exec", "_call", "call_libc"}

def count(frame, event, function):
    global left
    name = function.__name__ if event == "c_call" else frame.f_code.co_name
    if event in ("c_call", "call") and name in CHANGING and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    if not (child := os.fork()):
        left = int(line)
        sys.setprofile(count)
        open_volume(settings)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def make_old_home(folder) -> dict:
    (jail := folder / "vms/jails/vm_1/root").mkdir(parents=True)
    WorkerRecord.advance(folder / "worker.json")
    write(disk := folder / "disk", os.urandom(MIB), 5 * MIB)
    write(disk, bytes(8192), 100 * MIB)
    os.truncate(disk, 4096 * MIB)
    os.link(disk, jail / "disk")
    os.mknod(jail / "null", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    write(folder / ".balloon", b"from a copy of a mounted volume")
    (jail.parent / "uid").symlink_to("70001")
    with socket.socket(socket.AF_UNIX) as listener, open(jail / "program", "wb") as program:
        listener.bind(f"/proc/self/fd/{(at := os.open(jail, os.O_PATH))}/api.sock")
        os.close(at)
        os.chown(program.fileno(), 70001, 70002)
        os.chmod(program.fileno(), 0o4750)
    os.chown(jail, 70001, 70001)
    jail.chmod(0o500)
    return describe(folder)


def assert_migrated(home, expected) -> None:
    assert home.open().kind == "image"
    assert describe(home.folder) == expected
    home.down()
    assert os.listdir(home.folder) == ["worker.json"]
    assert [path.name for path in home.files.folder.glob("[!.]*")] == ["worker.xfs"]


def test_holes_zeros_links_owners_modes_and_times_are_kept(home):
    assert_migrated(home, make_old_home(home.folder))
    home.check_filesystem()


@pytest.mark.parametrize(
    ("every", "power_cut"),
    [
        (9, False),
        pytest.param(1, False, marks=pytest.mark.slow),
        pytest.param(1, True, marks=pytest.mark.slow),
    ],
)
def test_a_migration_that_is_killed_anywhere_loses_nothing(home, every, power_cut):
    outcomes = set()
    with home.worker(KILLED_AT_A_CALL) as worker:
        for call in itertools.count(0, every):
            expected = make_old_home(home.folder)
            subprocess.run(["sync", "--file-system", home.folder], check=True)
            worker.stdin.write(b"%d\n" % call)
            worker.stdin.flush()
            status = int(worker.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            if power_cut:
                home.cut_power()
            # An older release finds either all of its data, or a refusal.
            try:
                WorkerRecord.read(home.folder / "worker.json")
                assert describe(home.folder) == expected
                outcomes.add("whole")
            except NewerFormatError:
                outcomes.add("refused")
            assert_migrated(home, expected)
            shutil.rmtree(home.folder)
            shutil.rmtree(home.files.folder)
            if status == 0:
                break
    assert outcomes == {"whole", "refused"}


def test_a_migration_that_is_told_to_stop_leaves_the_home_as_it_was(home):
    expected, stop = make_old_home(home.folder), threading.Event()
    stop.set()
    with pytest.raises(VolumeError, match="stopped"):
        open_volume(home.settings, stop)
    assert describe(home.folder) == expected
    assert not os.listdir(home.files.folder)
    assert not home.loop_devices()


def test_a_migration_waits_for_room_and_doctor_says_how_much(home):
    home.folder.mkdir()
    write(home.folder / "large", b"x" * 100 * MIB)
    expected = make_old_home(home.folder)
    with home.disk.full(leaving=280 * MIB):
        assert home.open().kind == "plain"
        assert "for the 101 MiB" in check_volume(home.settings).detail
        assert describe(home.folder) == expected
    needed = int(read_line(home.files.reason).partition("needs ")[2].split()[0])
    with home.disk.full(leaving=(needed + 1) * MIB):
        assert_migrated(home, expected)


def test_up_waits_for_as_long_as_a_migration_advances_and_says_how_far_it_is(
    tmp_path, monkeypatch, capsys
):
    files, clock = VolumeFiles(tmp_path), SimpleNamespace(now=0)
    files.folder.mkdir()

    def pass_a_minute(within):
        clock.now += 60
        files.progress.write_text(f"moving {min(clock.now, 3600)} MiB")

    monkeypatch.setattr(readiness, "time", SimpleNamespace(monotonic=lambda: clock.now))
    fake_supervisor = SimpleNamespace(pid=0, ended=pass_a_minute)
    with pytest.raises(StartupError, match="not ready"):
        readiness.wait_until_healthy(Settings(home=tmp_path), fake_supervisor, ["worker"], 600)
    assert clock.now == 3600 + 600 + 60
    assert "(the worker is moving 1200 MiB)" in capsys.readouterr().err
