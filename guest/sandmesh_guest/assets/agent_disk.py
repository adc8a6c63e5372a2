"""Makes the agent's disk: its code, the kernel's modules, and programs that need no image."""

import hashlib
import shutil
from pathlib import Path

import google.protobuf

import sandmesh_guest
from sandmesh_guest.assets import scripts
from sandmesh_guest.assets.disks import make_read_only_disk
from sandmesh_guest.assets.tools import AssetError, bootstrap, run_tool

RUNTIME_OPTIONS = (
    "--variant=extract",
    "--include=python3-minimal,libpython3-stdlib,libstdc++6,busybox-static,ca-certificates",
    "--include=coreutils,e2fsprogs,kmod",
)
PROGRAMS = ("bin/cp", "bin/kmod", "bin/python3", "sbin/e2fsck", "sbin/resize2fs")
_COMPILE = ("-I", "-S", "-m", "compileall", "-qf", "--invalidation-mode", "unchecked-hash")


def build_runtime(folder: Path) -> None:
    """Downloads what never changes with the agent's code, so that a rebuild needs no network."""
    packages, tree = folder / "packages", folder / "tree"
    bootstrap(packages, RUNTIME_OPTIONS)
    shutil.copy(packages / "usr/bin/busybox", folder / "busybox")
    for name in PROGRAMS:
        (tree / "usr" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(packages / "usr" / name, tree / "usr" / name)
    for name in ("lib", "lib64"):
        if (packages / "usr" / name).exists():
            (packages / "usr" / name).rename(tree / "usr" / name)
            (tree / name).symlink_to(f"usr/{name}")
    for unused in tree.glob("usr/lib/*/gconv"):
        shutil.rmtree(unused)
    roots = sorted(packages.glob("usr/share/ca-certificates/mozilla/*.crt"))
    (tree / "roots.pem").write_bytes(b"".join(path.read_bytes() for path in roots))
    shutil.rmtree(packages)
    _compile(tree, _library(tree))


def sources() -> dict[str, Path]:
    """What the agent imports beyond the standard library, by its path on the disk."""
    package = Path(sandmesh_guest.__file__).parent
    protobuf = Path(google.protobuf.__file__).parent
    native = protobuf.parent / "_upb/_message.abi3.so"
    if not native.exists():
        raise AssetError("protobuf lacks its native module; reinstall it from a manylinux wheel")
    globs = ("*.py", "agent/**/*.py", "changes/*.py", "kernels/*.*", "trust/*.py", "v1/*.py")
    ours = [path for glob in globs for path in package.glob(glob)]
    theirs = [native, *protobuf.rglob("*.py")]
    return {
        **{str(path.relative_to(package.parent)): path for path in ours},
        **{str(path.relative_to(protobuf.parent.parent)): path for path in theirs},
    }


def fingerprint(files: dict[str, Path]) -> list[tuple[str, str]]:
    return [(name, hashlib.sha256(files[name].read_bytes()).hexdigest()) for name in sorted(files)]


def build(folder: Path, runtime: Path, modules: Path, files: dict[str, Path]) -> None:
    tree = folder / "tree"
    shutil.copytree(runtime / "tree", tree, symlinks=True)
    shutil.copyfile(runtime / "busybox", tree / "busybox")
    (tree / "busybox").chmod(0o755)
    scripts.write(tree)
    shutil.copytree(modules / "usr", tree / "usr", dirs_exist_ok=True)
    library = _library(tree)
    for name, source in files.items():
        (library / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, library / name)
    _compile(tree, library / "google", library / "sandmesh_guest")
    make_read_only_disk(folder / "agent.ext4", tree, label="sandmesh-agent")
    shutil.rmtree(tree)


def _library(tree: Path) -> Path:
    return max(tree.glob("usr/lib/python3.*"))


def _compile(tree: Path, *folders: Path) -> None:
    inside = [f"/{folder.relative_to(tree)}" for folder in folders]
    run_tool("chroot", tree, "/usr/bin/python3", *_COMPILE, *inside, label="compiling the agent")
