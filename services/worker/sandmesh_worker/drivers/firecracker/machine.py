"""The machine that Firecracker gives new VMs. A snapshot's device state keeps its own."""

from sandmesh_worker.drivers import jail, limits
from sandmesh_worker.drivers.firecracker.api import Body
from sandmesh_worker.drivers.interface import VmSpec
from sandmesh_worker.drivers.library import MachineDefinition
from sandmesh_worker.drivers.vmm import kernel_arguments

MACHINE = MachineDefinition(revision=3)
VSOCK_SOCKET = "vsock.sock"
GUEST_CID = 3
# The keyboard controller is there only to reset the machine, and probing it takes a second.
_NO_KEYBOARD = "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
# Before 1.18, a restore can give each vCPU's time stamp counter another offset. A clock that read
# the counter directly would then jump back whenever a task moved between them.
_CLOCK = "clocksource=kvm-clock"
# The CPUID leaf, and the bit of its ECX, for Intel's VMX and AMD's SVM. KVM refuses the
# instructions to a guest without them, which closes the host's nested virtualization.
_NESTED_VIRTUALIZATION = ((0x1, 5), (0x8000_0001, 2))
_BUCKET_MILLISECONDS = 1000
# An older Firecracker refuses a request with a field that it does not know.
FIRST_WITH_FREE_PAGE_REPORTING = (1, 14)
FIRST_WITH_DISCARD = (1, 17)
# The balloon is never inflated. It is there so that the guest can report the memory that it frees.
_BALLOON: Body = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}


def boot_requests(spec: VmSpec, version: tuple[int, ...]) -> dict[str, Body]:
    """The body for each route to PUT, in order."""
    arguments = f"{kernel_arguments(spec)} {_NO_KEYBOARD} {_CLOCK} pci=off sandmesh.channel=vsock"
    devices = rate_limit_requests(spec)
    for number, name in enumerate(jail.DISKS):
        writable = name == jail.WRITABLE_DISK
        devices[f"/drives/disk{number}"] |= {
            "path_on_host": f"/{name}",
            "is_root_device": False,
            "is_read_only": not writable,
            # Only with `Writeback` is the guest offered a flush.
            "cache_type": "Writeback" if writable else "Unsafe",
        }
        if writable and version >= FIRST_WITH_DISCARD:
            # The other engine has no discard.
            devices[f"/drives/disk{number}"] |= {"discard": True, "io_engine": "Sync"}
    if version >= FIRST_WITH_FREE_PAGE_REPORTING:
        devices["/balloon"] = _BALLOON
    if not spec.offline:
        devices["/network-interfaces/eth0"] |= {"host_dev_name": spec.tap, "guest_mac": spec.mac}
    return {
        "/machine-config": {"vcpu_count": spec.vcpus, "mem_size_mib": spec.memory_mib},
        "/cpu-config": {"cpuid_modifiers": [_without(*each) for each in _NESTED_VIRTUALIZATION]},
        "/boot-source": {
            "kernel_image_path": f"/{jail.KERNEL}",
            "initrd_path": f"/{jail.INITRAMFS}",
            "boot_args": arguments,
        },
        **devices,
        "/vsock": {"guest_cid": GUEST_CID, "uds_path": f"/{VSOCK_SOCKET}"},
        "/actions": {"action_type": "InstanceStart"},
    }


def rate_limit_requests(spec: VmSpec) -> dict[str, Body]:
    """The body for each route to PATCH. A restored VM starts with the limits that were saved."""
    rates = spec.rates
    disk = {
        "bandwidth": _bucket(rates.disk_mib_per_second * limits.MIB),
        "ops": _bucket(rates.disk_operations_per_second),
    }
    requests: dict[str, Body] = {
        f"/drives/disk{number}": {"drive_id": f"disk{number}", "rate_limiter": disk}
        for number in range(len(jail.DISKS))
    }
    if not spec.offline:
        network = {"bandwidth": _bucket(rates.network_mib_per_second * limits.MIB)}
        requests["/network-interfaces/eth0"] = {
            "iface_id": "eth0",
            "rx_rate_limiter": network,
            "tx_rate_limiter": network,
        }
    return requests


def _bucket(per_second: int) -> Body:
    return {"size": per_second, "refill_time": _BUCKET_MILLISECONDS}


def _without(leaf: int, bit: int) -> Body:
    bitmap = "0b" + "x" * (31 - bit) + "0" + "x" * bit
    modifiers = [{"register": "ecx", "bitmap": bitmap}]
    return {"leaf": hex(leaf), "subleaf": "0x0", "flags": 0, "modifiers": modifiers}
