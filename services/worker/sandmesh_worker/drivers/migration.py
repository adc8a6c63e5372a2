"""Moves the VMMs of a home that 0.1.0 wrote into the library.

That release kept one copy of each driver's VMM, and its snapshots and VM records name no digest.
"""

import shutil
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_worker.drivers import host
from sandmesh_worker.drivers.firecracker import release
from sandmesh_worker.drivers.library import MachineDefinition, VmmFiles, VmmLibrary
from sandmesh_worker.drivers.qemu import runtime

# The machines that it ran. These never change.
FIRST_MACHINES = {
    "firecracker": MachineDefinition(revision=1),
    "qemu": MachineDefinition(
        revision=3,
        options=(
            (
                "-machine",
                "microvm,acpi=on,pcie=off,usb=off,rtc=on,pit=off,memory-backend=ram,mem-merge=off,"
                "dump-guest-core=off,suppress-vmdesc=on",
            ),
            ("-cpu", "max,svm=off,la57=off,erms=off,fsrm=off"),
            ("-global", "migration.send-configuration=off"),
            ("-global", "virtio-mmio.force-legacy=off"),
            ("-device", "virtio-blk-device,drive=disk0,werror=report"),
            ("-device", "virtio-blk-device,drive=disk1,werror=report"),
            ("-device", "virtio-blk-device,drive=disk2,werror=report"),
            ("-device", "virtio-net-device,netdev=net"),
            ("-device", "virtio-serial-device,max_ports=2"),
            ("-device", "virtserialport,chardev=agent,name=sandmesh.agent"),
            ("-device", "virtio-rng-device"),
        ),
    ),
}


def inherit_vmms(folder: Path, library: VmmLibrary) -> None:
    """Moves that release's copies into the library. Safe to interrupt and to repeat."""
    for old, find in ((folder / "programs", _firecracker), (folder / "qemu", _qemu)):
        if old.exists():
            try:
                if files := find(old):
                    library.add(files, FIRST_MACHINES[files.driver], inherit=True)
            except StartupError:
                # It is damaged. It stays where it is, and the worker's own VMM may do instead.
                continue
            # Renamed first, so that half of one is never taken for a VMM.
            old.rename(folder / f".inherited-{old.name}")
    for leftover in folder.glob(".inherited-*"):
        shutil.rmtree(leftover)


def _firecracker(old: Path) -> VmmFiles | None:
    program = old / "firecracker"
    if not program.exists():
        return None
    return release.vmm_files(program, release.version_of(program, "Firecracker"))


def _qemu(old: Path) -> VmmFiles | None:
    for root in old.glob("[0-9a-f]" * 16):
        paths = runtime.paths_in_root(root)
        output = host.output_of(
            *runtime.qemu_argv(paths[runtime.LOADER], root / "lib", paths[runtime.QEMU]),
            "--version",
        )
        return VmmFiles("qemu", runtime.version_in(output, root), paths)
    return None
