"""Finds the files that QEMU and `setpriv` need, and links them into a jail."""

import os
import re
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_worker.drivers.host import copy_program, output_of, require_program
from sandmesh_worker.drivers.library import KeptVmm, VmmFiles

PACKAGE = "qemu-system-x86"
OLDEST_VERSION = (7, 2)
# Names in a kept copy, whose libraries and firmware lie beside these.
QEMU = "qemu"
LOADER = "qemu-loader"
# In the jail. The copy has a folder of its own, where `setpriv`, still root, looks for nothing.
VMM_FOLDER = Path("/vmm")
SETPRIV = "/bin/setpriv"
LIBRARIES = "/lib"

_FIRMWARE_FILES = ("bios-microvm.bin", "linuxboot_dma.bin", "pvh.bin", "kvmvapic.bin")
# Some builds keep the emulator itself in a module.
_MODULE = "accel-tcg-x86_64.so"
_MODULE_FOLDERS = ("lib/x86_64-linux-gnu/qemu", "lib64/qemu", "lib/qemu")


def find_files(qemu: Path) -> VmmFiles:
    """Lists an installed QEMU, with its libraries and firmware."""
    version = version_in(output_of(qemu, "--version"), qemu)
    paths = {QEMU: qemu.resolve()}
    module_folders = [paths[QEMU].parent.parent / folder for folder in _MODULE_FOLDERS]
    if module := _first_with(_MODULE, module_folders):
        paths[_MODULE] = module
    for name, path in needed_libraries(*paths.values()).items():
        paths.setdefault(LOADER if os.path.isabs(name) else name, path)
    firmware_folders = [Path(line) for line in output_of(qemu, "-L", "help").splitlines()]
    for name in _FIRMWARE_FILES:
        if not (firmware := _first_with(name, firmware_folders)):
            raise StartupError(f"QEMU's firmware {name} is missing; reinstall {PACKAGE}")
        paths[name] = firmware
    return VmmFiles("qemu", version, paths)


def paths_in_root(root: Path) -> dict[str, Path]:
    """Lists the QEMU in a jail of 0.1.0, which had each file at its usual path."""
    paths = {path.name: path for path in (*root.glob("lib/*"), *root.glob("firmware/*"))}
    return {QEMU: root / "bin/qemu", LOADER: root / "lib64/ld-linux-x86-64.so.2", **paths}


def version_in(output: str, qemu: Path) -> str:
    """Parses the output of `--version`, and refuses a QEMU that is too old."""
    found = re.search(r"QEMU emulator version (\d+)\.(\d+)\.(\d+)", output)
    if not found or tuple(map(int, found.groups())) < OLDEST_VERSION:
        raise StartupError(f"{qemu} is not QEMU 7.2 or newer; install the package {PACKAGE}")
    return ".".join(found.groups())


def qemu_argv(loader: Path, libraries: Path, qemu: Path) -> list[str | Path]:
    """The argv that runs a copy of QEMU on its own libraries, whatever the host's are by now."""
    return [loader, "--library-path", libraries, qemu]


def copy_setpriv(folder: Path) -> dict[str, Path]:
    """Copies `setpriv` and its libraries beside the jails. Returns each by its path in a jail."""
    setpriv = require_program("setpriv", "util-linux")
    libraries = needed_libraries(setpriv).items()
    sources = {SETPRIV: setpriv} | {os.path.join(LIBRARIES, name): path for name, path in libraries}
    return {name: copy_program(path, folder / Path(name).name) for name, path in sources.items()}


def link_into(root: Path, kept: KeptVmm, setpriv: dict[str, Path]) -> None:
    files = {f"{VMM_FOLDER}/{name}": path for name, path in kept.paths.items()} | setpriv
    for parent in {os.path.dirname(name) for name in files}:
        folder = root
        for part in parent.split("/")[1:]:
            folder /= part
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    for name, path in files.items():
        os.link(path, f"{root}{name}")


def needed_libraries(*programs: Path) -> dict[str, Path]:
    """Each library by the name that it is asked for: a plain name, or the loader's whole path."""
    listing = output_of(require_program("ldd", "libc-bin"), *programs)
    lines = re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x\w+\)$", listing, re.MULTILINE)
    return {name or path: Path(path) for name, path in lines}


def _first_with(name: str, folders: list[Path]) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).exists()), None)
