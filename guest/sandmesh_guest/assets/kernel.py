"""Fetches the guest's kernel, and unpacks it to the form that both VMMs boot."""

import lzma
import shutil
import struct
import zlib
from pathlib import Path

from sandmesh_guest.assets.tools import AssetError, architecture, bootstrap, run_tool


def options() -> tuple[str, ...]:
    return ("--variant=extract", f"--include=linux-image-cloud-{architecture()}")


def build(folder: Path) -> None:
    bootstrap(folder / "root", options())
    convert(max((folder / "root/boot").glob("vmlinuz-*")), folder)


def index_modules(folder: Path, kernel_root: Path, runtime: Path) -> None:
    """Copies the modules to `folder/usr/lib/modules`, with the indexes that `modprobe` reads."""
    modules = max(kernel_root.glob("usr/lib/modules/*"))
    tree = folder / "tree"
    shutil.copytree(runtime / "tree", tree, symlinks=True)
    shutil.copytree(modules, tree / "usr/lib/modules" / modules.name)
    (tree / "usr/bin/depmod").symlink_to("kmod")
    run_tool("chroot", tree, "/usr/bin/depmod", modules.name, label="indexing the modules")
    (folder / "usr/lib").mkdir(parents=True)
    (tree / "usr/lib/modules").rename(folder / "usr/lib/modules")
    shutil.rmtree(tree)


def convert(image: Path, folder: Path) -> None:
    try:
        (folder / "vmlinux").write_bytes(unpack(image.read_bytes()))
    except (ValueError, struct.error, lzma.LZMAError, zlib.error) as error:
        raise AssetError(
            f"{image} is not a kernel ({error}); set SANDMESH_GUEST_KERNEL to a vmlinux or bzImage"
        ) from error


def unpack(image: bytes) -> bytes:
    """Takes off a bzImage's wrapper and compression, down to an ELF file or an arm64 Image."""
    if image.startswith(b"\x7fELF") or image[0x38:0x3C] == b"ARM\x64":
        return image
    if image[0x202:0x206] == b"HdrS":
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        return unpack(image[start : start + length])
    if image.startswith(b"\x28\xb5\x2f\xfd"):
        # The kernel's build appends the unpacked size, which zstd would call garbage.
        return unpack(run_tool("zstd", "--decompress", "--stdout", stdin=image[:-4]))
    if image.startswith(b"\xfd7zXZ"):
        return unpack(lzma.LZMADecompressor().decompress(image))
    if image.startswith(b"\x1f\x8b"):
        return unpack(zlib.decompressobj(wbits=31).decompress(image))
    raise ValueError("unknown format")
