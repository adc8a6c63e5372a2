"""Makes the initramfs, which loads the virtio drivers, mounts the agent's disk and starts it."""

import lzma
import re
import stat
from collections.abc import Iterable
from pathlib import Path

MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "vmgenid",
    "crc32c_generic",
    "ext4",
    "overlay",
)
# QEMU loads the archive at a page boundary, as high in RAM as it fits, after the firmware has put
# the ACPI tables there. Only a whole number of pages leaves them all of the last page.
ALIGNMENT = 4096
# An emulated kernel that the host stalls for 100 ms, just as it begins to measure its only timer,
# turns that timer off, and would never wake from a sleep. The driver resets it at this line.
NO_TIMER = "sandmesh: the kernel has no timer"
# A kernel of another release must have these drivers built in, and finds no modules here.
INIT = f"""#!/busybox sh
set -e
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mount -t proc proc /proc
! /busybox grep -q "^ *LOC: *0 " /proc/interrupts || echo "{NO_TIMER}"
read -r release < /proc/sys/kernel/osrelease
for module in /modules/"$release"/*; do
    [ ! -e "$module" ] || /busybox insmod "$module" || echo "sandmesh: cannot load $module"
done
/busybox mount -t ext4 -o ro LABEL=sandmesh-agent /agent
/busybox rm -r /modules /busybox
export LC_ALL=C
exec /usr/bin/python3 -I -S -B -X utf8 -m sandmesh_guest.agent
"""


def build(folder: Path, kernel_root: Path, busybox: Path) -> None:
    modules = max(path.parent for path in kernel_root.glob("**/lib/modules/*/kernel"))
    folders = ("agent", "dev", "proc", "modules", f"modules/{modules.name}")
    entries = [
        *((name, stat.S_IFDIR | 0o755, b"") for name in folders),
        *((name, stat.S_IFLNK | 0o777, b"agent/usr/" + name.encode()) for name in ("lib", "lib64")),
        ("usr", stat.S_IFLNK | 0o777, b"agent/usr"),
        ("init", stat.S_IFREG | 0o755, INIT.encode()),
        ("busybox", stat.S_IFREG | 0o755, busybox.read_bytes()),
        *(
            (f"modules/{modules.name}/{index:02}-{name}.ko", stat.S_IFREG | 0o644, content)
            for index, (name, content) in enumerate(load_order(modules, MODULES).items())
        ),
    ]
    (folder / "initramfs.cpio").write_bytes(pack(entries))


def load_order(folder: Path, wanted: Iterable[str]) -> dict[str, bytes]:
    """The wanted modules that are not built in, unpacked, each after those that it needs."""
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in folder.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in paths:
            return
        content = paths[name].read_bytes()
        if paths[name].suffix == ".xz":
            content = lzma.decompress(content)
        if depends := re.search(rb"\0depends=([^\0]+)", content):
            for dependency in depends[1].decode().replace("-", "_").split(","):
                add(dependency)
        ordered[name] = content

    for name in wanted:
        add(name)
    return ordered


def pack(entries: Iterable[tuple[str, int, bytes]]) -> bytes:
    """A `newc` cpio archive of (name, mode, content). Uncompressed, which boots sooner."""
    archive = bytearray()
    for inode, (name, mode, content) in enumerate([*entries, ("TRAILER!!!", 0, b"")], start=1):
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for piece in (header.encode(), content):
            archive += piece
            archive += bytes(-len(archive) % 4)
    return bytes(archive + bytes(-len(archive) % ALIGNMENT))
