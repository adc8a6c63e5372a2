"""Makes the kernel's modules, which are on the agent's disk, load on demand in any image."""

import os
import stat
from contextlib import suppress

from sandmesh_guest.agent import linux
from sandmesh_guest.descriptors import AGENT_PATH, WRITABLE_PATH
from sandmesh_guest.system_files import list_folder, read_file, write_file

_RELEASE = os.uname().release
_MODULES = f"{AGENT_PATH}/usr/lib/modules/{_RELEASE}"
_MOUNT_POINT = f"/lib/modules/{_RELEASE}"
_NO_KVM = "".join(
    f"install {name} echo 'a sandbox cannot run KVM; use software emulation' >&2; exit 1\n"
    for name in ("kvm", "kvm_amd", "kvm_intel")
)


def enable(layers: list[str]) -> None:
    """Does nothing under a kernel of another release, which must have its drivers built in."""
    if not os.path.isdir(_MODULES):
        return
    linux.write_setting("/proc/sys/kernel/modprobe", f"{AGENT_PATH}/modprobe")
    write_file("/run/modprobe.d/sandmesh.conf", _NO_KVM.encode())
    _make_devices()
    # An empty image gets no /lib, since a build may yet make that a link.
    if os.path.isdir("/lib"):
        # The disk may be full.
        with suppress(OSError):
            _mount(layers)


def load(names: list[str]) -> None:
    if names:
        linux.call(f"{AGENT_PATH}/modprobe", "-a", "--", *names)


def hide() -> None:
    """Takes the modules out of the root. They still load on demand."""
    with suppress(OSError):
        linux.unmount(_MOUNT_POINT)
        os.rmdir(_MOUNT_POINT)


def _mount(layers: list[str]) -> None:
    """Shows them where the image's own `modprobe` looks. Packages of headers write there too."""
    changes = f"{WRITABLE_PATH}/modules/{_RELEASE}"
    for name in ("upper", "work"):
        os.makedirs(f"{changes}/{name}", exist_ok=True)
    earlier = filter(list_folder, (f"{layer}/modules/{_RELEASE}/upper" for layer in layers))
    lower = ":".join([_MOUNT_POINT, *earlier, _MODULES])
    options = f"lowerdir={lower},upperdir={changes}/upper,workdir={changes}/work"
    linux.mount("modules", _MOUNT_POINT, "overlay", options=options)


def _make_devices() -> None:
    """Makes the device nodes whose opening loads their driver, such as /dev/net/tun."""
    for line in read_file(f"{_MODULES}/modules.devname").decode().splitlines():
        if line.startswith("#"):
            continue
        _, name, numbers = line.split()
        path = f"/dev/{name}"
        if name != "kvm" and not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            kind = stat.S_IFCHR if numbers[0] == "c" else stat.S_IFBLK
            os.mknod(path, kind | 0o600, os.makedev(*map(int, numbers[1:].split(":"))))
    os.chmod("/dev/net/tun", 0o666)
