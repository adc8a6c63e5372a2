"""Mounts the sandbox's root and sets up the system that commands expect."""

import os
import resource
from contextlib import suppress

from sandmesh_guest import descriptors, runc_link
from sandmesh_guest.agent import boot_config, disk_folders, limits, modules, network, run_folder
from sandmesh_guest.agent.growth import grow_filesystem
from sandmesh_guest.agent.linux import (
    MS_ALL_SHARED,
    MS_MOVE,
    MS_NOATIME,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_RDONLY,
    mount,
    write_setting,
)
from sandmesh_guest.system_files import read_file

_NO_SUID_DEV_EXEC = MS_NOSUID | MS_NODEV | MS_NOEXEC
_LABEL_OFFSET = 1024 + 120
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/etc/mtab": "/proc/self/mounts",
}
_SETTINGS = {
    "kernel/panic_on_oops": 1,
    # The serial console is slow, and the list of tasks is long.
    "vm/oom_dump_tasks": 0,
    # Each would wake an idle guest every second or so.
    "vm/compaction_proactiveness": 0,
    "vm/stat_interval": 10,
    "kernel/watchdog": 0,
    "net/ipv4/ip_unprivileged_port_start": 0,
    "net/ipv4/ping_group_range": "0 2147483647",
    "fs/inotify/max_user_watches": 65536,
    # As on Debian.
    "vm/max_map_count": 1048576,
}


def kernel_argument(name: str) -> str:
    words = read_file("/proc/cmdline").decode().split()
    return dict(word.partition("=")[::2] for word in words).get(name, "")


def enter_root() -> list[int]:
    """Lays the writable disk over the template, and makes that the root of the mount tree.

    Returns the template's upper layers as open folders, topmost first, for `set_up_system`.
    """
    template, writable = _find_disks()
    if kernel_argument("sandmesh.grow"):
        grow_filesystem(writable)
    layers = _mount_template(template)
    # The disk is sparse, so its inode tables are zero already.
    mount(writable, "/writable", "ext4", MS_NOATIME, "noinit_itable")
    new_disk = not os.path.exists("/writable/upper")
    for folder in ("/writable/upper", "/writable/work"):
        os.makedirs(folder, exist_ok=True)
    _hold_open("/agent", descriptors.AGENT_FOLDER)
    _hold_open("/writable", descriptors.WRITABLE_FOLDER)
    _hold_open(writable, descriptors.WRITABLE_DISK)
    lower = ":".join([*(f"{layer}/upper" for layer in layers), "/template"])
    options = f"lowerdir={lower},upperdir=/writable/upper,workdir=/writable/work"
    mount("overlay", "/sandbox", "overlay", MS_NOATIME, f"{options},redirect_dir=on,xino=auto")
    disk_folders.mount_all("/sandbox", "/writable", layers, new_disk=new_disk)
    opened = [os.open(layer, os.O_PATH) for layer in layers]
    # After a chroot alone, the kernel would refuse to make user namespaces.
    os.chdir("/sandbox")
    mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    os.chdir("/")
    return opened


def set_up_system(layers: list[int]) -> None:
    os.umask(0o022)
    mount("proc", "/proc", "proc", _NO_SUID_DEV_EXEC)
    mount("sysfs", "/sys", "sysfs", _NO_SUID_DEV_EXEC)
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", _NO_SUID_DEV_EXEC)
    mount("devtmpfs", "/dev", "devtmpfs", MS_NOSUID, "mode=755")
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")
    mount("shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777")
    # A kernel may lack any of these, and a kept disk may be full.
    with suppress(OSError):
        mount("mqueue", "/dev/mqueue", "mqueue", _NO_SUID_DEV_EXEC)
    with suppress(OSError):
        os.chmod("/dev/fuse", 0o666)
    with suppress(OSError):
        run_folder.mount()
    with suppress(OSError):
        modules.enable([f"/proc/self/fd/{layer}" for layer in layers])
    for layer in layers:
        os.close(layer)
    for folder, mode in (("/tmp", 0o1777), ("/etc", 0o755)):
        with suppress(OSError):
            os.mkdir(folder)
            os.chmod(folder, mode)
    for link, target in _LINKS.items():
        with suppress(OSError):
            os.symlink(target, link)
    for name, value in _SETTINGS.items():
        with suppress(OSError):
            write_setting(f"/proc/sys/{name}", value)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits.OPEN_FILES)
    # Cgroups count tasks instead, for root as well.
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    network.bring_up("lo")
    boot_config.apply()
    # As under systemd. Container engines expect it.
    mount("", "/", flags=MS_ALL_SHARED)


def uncover_image() -> None:
    """Unmounts what covers an image's own files, so that a build's steps can change them."""
    run_folder.unmount()
    modules.hide()
    disk_folders.unmount_empty([disk_folders.FOR_USERS])
    if not runc_link.has_runc():
        disk_folders.unmount_empty(disk_folders.FOR_CONTAINERS)


def _mount_template(disk: str) -> list[str]:
    """Mounts the template's first layer at /template, and returns the others, topmost first.

    Each of those was once a guest's writable disk.
    """
    count = 0
    while os.path.exists(f"{disk}{count + 1}"):
        count += 1
    mount(f"{disk}1" if count else disk, "/template", "ext4", MS_RDONLY)
    for number in range(2, count + 1):
        mount(f"{disk}{number}", f"/layer{number}", "ext4", MS_RDONLY, "noload")
    return [f"/layer{number}" for number in range(count, 1, -1)]


def _hold_open(path: str, number: int) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.dup2(descriptor, number, inheritable=False)
    os.close(descriptor)


def _find_disks() -> tuple[str, str]:
    """The template and the writable disk, by label: the kernel may name them in any order."""
    labels = {}
    for name in os.listdir("/dev"):
        if name.startswith("vd") and name.isalpha():
            with open(f"/dev/{name}", "rb", buffering=0) as disk:
                labels[os.pread(disk.fileno(), 16, _LABEL_OFFSET).rstrip(b"\0")] = disk.name
    labels.pop(b"sandmesh-agent", None)
    writable = labels.pop(b"sandmesh-write", None)
    if writable is None or len(labels) != 1:
        raise SystemExit("sandmesh: the VM needs a template disk and a writable disk")
    return labels.popitem()[1], writable
