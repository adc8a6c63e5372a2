"""What a guest deletes goes back to the host, and leaves no trace in a template's layer."""

import asyncio
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_worker.drivers.firecracker import release
from sandmesh_worker.drivers.host import require_program
from sandmesh_worker.drivers.interface import Rates
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.storage import sparse
from sandmesh_worker.templates.scrubbing import copy_scrubbed
from tests.drivers.fixtures import MIB
from tests.drivers.shell import open_shell, run

pytestmark = pytest.mark.asyncio(loop_scope="session")

WRITE_BIG = "perl -e 'print q(x) x 2**20 for 1..32' > /big; sync"
WRITE_SMALL = """mkdir /small; cd /small
perl -e 'for (1..400) { open F, ">$_"; print F q(x) x 8192; close F }'; sync"""
# Every other one.
DELETE_SMALL = "rm /small/*[02468]"

# Each way in which ext4 keeps something of a deleted file, by the mark that is left there.
LEAVE_SECRETS = r"""
set -e; mkdir /s; cd /s
mark() { perl -e 'print "$ARGV[0]-" x ($ARGV[1] / 16)' "secret-in-$1" "$2"; }
mark large 3000000 > large; mark small 100 > small; echo kept-in-small > kept
mark cut 100000 > cut; mark open 100000 > open; mark reserved 3000000 > reserved
touch secret-in-name; ln -s secret-in-inode link; ln -s "$(mark link 500)" long-link
# So many extents that they need a block of their own.
perl -e 'open F, ">pieces"; for (1..20) { seek F, $_ * 2**16, 0; print F "kept-in-piece-$_" }'
sync
"""
DELETE_SECRETS = r"""
set -e; cd /s
sleep 600 < open > /dev/null 2>&1 &
until [ /proc/$!/fd/0 -ef open ]; do :; done
# It takes every free block, and writes none.
rm reserved; sync; ! fallocate -l 2G allocated 2> /dev/null
rm large small open secret-in-name link long-link; truncate -s 0 cut
"""
PLACES = {"large", "small", "cut", "open", "reserved", "name", "inode", "link"}
READ_KEPT = "cd /s; ls; cat kept; cksum pieces; stat -c %b allocated"


def has_discard(host) -> bool:
    return host.driver.name == "qemu" or release.number(host.driver.version) >= (1, 17)


def secrets_in(disk: Path) -> set[str]:
    data = b"".join(chunk for _, chunk in sparse.read_chunks(disk))
    return {place for place in PLACES if f"secret-in-{place}".encode() in data}


async def test_a_flush_gives_back_what_was_deleted_but_makes_no_small_holes(host, saved):
    machine = await host.restore(saved)
    disk = machine.spec.writable_disk
    async with open_shell(machine.vm) as shell:
        offered = await shell.run("cat /sys/block/vdc/queue/discard_max_bytes")
        assert (offered != "0") == has_discard(host)
        await shell.run(f"{WRITE_BIG}; {WRITE_SMALL}")
        full = sparse.allocated_bytes(disk)
        await shell.run(f"rm /big; {DELETE_SMALL}")
        await shell.guest.flush()
        assert (full - sparse.allocated_bytes(disk) > 30 * MIB) == has_discard(host)
        kept = "echo 3 > /proc/sys/vm/drop_caches; cat /small/* | tr -dc x | wc -c"
        assert await shell.run(kept) == str(200 * 8192)
    with disk.open("rb") as file:
        assert len(sparse.data_extents(file.fileno())) < 50


@pytest.mark.slow
async def test_deleted_blocks_are_given_back_unasked(host, saved):
    machine = await host.restore(saved)
    disk = machine.spec.writable_disk
    await run(machine.vm, WRITE_BIG)
    full = sparse.allocated_bytes(disk)
    assert full > 32 * MIB
    assert await run(machine.vm, "rm /big; test -e /big || echo gone") == "gone"
    if has_discard(host):
        await async_wait_until(lambda: sparse.allocated_bytes(disk) < full - 30 * MIB, "a trim")


async def test_a_discard_does_not_count_as_bytes_against_the_disks_rate(host, saved):
    """The guest's first trim is of its whole disk, which would then take 17 minutes."""
    spec = replace(await host.spec_for(saved), rates=Rates(1, 50_000, 1))
    vm = await host.driver.restore(spec, saved.image)
    await vm.resume()
    async with open_shell(vm) as shell:
        await shell.guest.flush()
        await shell.run("echo written > /after; sync")
        sectors = int((await shell.run("cat /sys/block/vdc/stat")).split()[13])
    assert (sectors * 512 > 900 * MIB) == has_discard(host)


async def test_a_layer_has_every_file_and_nothing_of_the_deleted_ones(host, saved):
    machine = await host.restore(saved)
    disk, layer = machine.spec.writable_disk, host.new_path("layer")
    async with open_shell(machine.vm) as shell:
        await shell.run(LEAVE_SECRETS)
        assert secrets_in(disk) == PLACES
        await shell.run(DELETE_SECRETS)
        await copy_scrubbed(Commands(shell.guest, shell.processes), disk, layer)
        kept = await shell.run(READ_KEPT)
    await machine.vm.destroy()
    assert secrets_in(layer) == set()

    # Not `-n`, which would take the open file for a fault. Any repair but that gives 1.
    checked = await host.copy(layer)
    command = [require_program("e2fsck", "e2fsprogs"), "-fp", checked]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    booted = await host.boot(writable_disk=layer, memory_mib=256)
    assert await run(booted.vm, READ_KEPT) == kept
