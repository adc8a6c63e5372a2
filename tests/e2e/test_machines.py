"""Offline sandboxes, cold starts and rate limits, on real guests."""

import subprocess
import time
from pathlib import Path

import pytest

from sandmesh import SandmeshError
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.vm_location import digest, vmm_pid
from sandmesh_worker.sandbox.registry import SANDBOXES


def host_interfaces(stack, box):
    """Those in the network namespace of the sandbox's VMM."""
    lines = Path(f"/proc/{vmm_pid(stack, box)}/net/dev").read_text().splitlines()[2:]
    return {line.partition(":")[0].strip() for line in lines}


def test_an_offline_sandbox_has_no_way_to_the_hosts_network_and_otherwise_works(create, stack):
    box = create(offline=True)
    counter = Counter.start(box)
    assert counter.next() == 1
    box.suspend()
    child = counter.copied_into(box.fork()[0])
    assert (counter.next(), child.next()) == (2, 2)
    for each in (box, child.box):
        assert each.run("ls /sys/class/net").text == "lo\n"
        assert "tap0" not in host_interfaces(stack, each)
    assert "tap0" in host_interfaces(stack, create())

    next(iter(box.start("python3 -u -m http.server 8000").output()))
    with box.connect(8000) as connection:
        connection.write(b"GET /counts HTTP/1.0\r\n\r\n")
        assert connection.read().startswith(b"HTTP/1.0 200")


@pytest.mark.slow
def test_a_cold_start_has_the_snapshots_disk_and_none_of_its_memory(create):
    counter = Counter.start(create())
    assert counter.next() == 1
    snapshot = counter.box.snapshot()
    with pytest.raises(SandmeshError, match="cold"):
        create(snapshot=snapshot.id, offline=True)
    cold = create(snapshot=snapshot.id, cold=True, memory_mib=256)
    assert (cold.processes(), cold.run("cat ~/counts").text) == ([], "1\n")
    cold.run("echo remembered > /dev/shm/mark")
    cold.suspend()
    assert cold.run("cat /dev/shm/mark").text == "remembered\n"


def test_a_sandbox_keeps_its_own_disk_limit_through_a_wake(create):
    box = create(disk_mib_per_second=2)
    box.suspend()
    box.run("true")
    began = time.monotonic()
    read = "dd if=/dev/vdc of=/dev/null bs=256K count=40 iflag=direct"
    assert box.run(read, user="root").exit_code == 0
    # A floor, which a busy host only helps.
    assert time.monotonic() - began > 2.5


def size_seen_by(box):
    """The guest's CPUs, and its memory and filesystem in MiB."""
    script = "nproc; awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo; df -m --output=size /"
    cpus, memory, _, disk = box.run(script).text.split()
    return int(cpus), int(memory), int(disk)


@pytest.mark.slow
def test_a_restart_with_a_new_size_keeps_the_files_of_a_full_disk(create):
    box = create(disk_mib=64)
    full = box.run("mkdir many; seq 200 | split -l1 - many/; cat /dev/urandom > filler")
    assert "No space left" in full.stderr.decode()
    checksum = "cat filler many/* | md5sum"
    before = box.run(checksum).text

    # Far enough that the table of block groups outgrows its place.
    box.restart(vcpus=2, memory_mib=384, disk_mib=20480)
    cpus, memory, disk = size_seen_by(box)
    assert (cpus, 256 < memory <= 384, 19_000 < disk <= 20480) == (2, True, True)
    assert box.run(f"head -c 8M /dev/zero > more && {checksum}").text == before
    assert box.usage().disk_bytes < 100 << 20
    box.suspend()
    assert size_seen_by(box.fork()[0]) == (cpus, memory, disk)


@pytest.mark.slow
def test_a_suspended_sandbox_grows_and_its_template_has_the_new_size(create, client):
    box = create()
    box.run("echo kept > note")
    box.suspend()
    box.restart(memory_mib=256, disk_mib=102400)
    with pytest.raises(SandmeshError, match="cannot shrink"):
        box.restart(disk_mib=4096)
    template = client.templates.build("grown", sandbox=box.id)
    try:
        copy = create(template="grown")
        assert template.resources == copy.info.resources == box.info.resources
        for each in (box, copy):
            _, memory, disk = size_seen_by(each)
            assert (memory <= 256, disk > 95_000, each.run("cat note").text) == (
                True,
                True,
                "kept\n",
            )
    finally:
        client.templates.delete("grown")


@pytest.mark.slow
def test_a_disk_that_cannot_be_grown_safely_is_left_as_it_was(create, stack):
    box = create(disk_mib=128)
    box.run("echo kept > note; echo lost > orphan")
    box.pause()
    disk = stack.home / "worker" / SANDBOXES / box.id / "disk"
    subprocess.run(["e2fsck", "-p", "-E", "journal_only", disk], check=True)
    subprocess.run(["debugfs", "-w", "-R", "unlink upper/home/user/orphan", disk], check=True)
    before = digest(disk)

    with pytest.raises(SandmeshError, match=r"not grown.*e2fsck found damage"):
        box.restart(disk_mib=256)
    assert digest(disk) == before
    box.restart()
    assert (box.info.resources.disk_mib, box.run("cat note").text) == (128, "kept\n")
