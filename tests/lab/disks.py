"""The lab's disks: a cached system, and the checkout as it is now."""

import fcntl
import hashlib
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandmesh_guest.assets import Assets, initramfs
from sandmesh_worker.drivers.host import find_program, require_program
from tests.lab.tree import Tree

CHECKOUT = Path(__file__).resolve().parents[2]
SYSTEM_GIB = 64
# Busybox supplies everything else.
PROGRAMS = (
    *("sh", "bash", "bwrap", "chroot", "cp", "git", "ip", "ldd", "mke2fs", "nft", "nsenter"),
    *("prlimit", "rm", "setpriv", "mkfs.xfs"),
)
PROGRAMS_IF_INSTALLED = ("conntrack", "debugfs", "e2fsck", "mount", "ss", "umount", "unshare")
FILES = ("/etc/ld.so.cache", "/etc/mke2fs.conf", "/etc/protocols", "/etc/services")
FILES_OF_TRUST = "/etc/ssl/certs/ca-certificates.crt"
# Large, and of no use to a test.
UNUSED = ("ruff", "buf", "mypy", "mypyc", "*__mypyc.*", "pip")
UNUSED_IN_STANDARD_LIBRARY = ("site-packages", "test", "config-3.*", "idlelib", "*.opt-?.pyc")
MODULES = (
    *(
        "crc32c_generic",
        "kvm_amd",
        "loop",
        "xfs",
        "tun",
        "sch_tbf",
        "veth",
        "dummy",
        "tcp_diag",
        "udp_diag",
        "nf_conntrack_netlink",
    ),
    *("nf_tables", "nft_chain_nat", "nft_connlimit", "nft_ct", "nft_fib_inet", "nft_fib_ipv4"),
    *("nft_limit", "nft_log", "nf_log_syslog", "nfnetlink_log", "nft_masq", "nft_nat"),
    *("nft_quota", "nft_redir", "nft_reject_inet", "nft_reject_ipv4", "nft_socket", "nft_tproxy"),
)

FIRST_INIT = """#!/busybox sh
set -e
/busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t ext4 -o noatime /dev/vda /root
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root /lab/init
"""
# Each request is a line, a script in base64. Each answer is its status and length, then its output.
INIT = """#!/lab/busybox sh
set -e
export PATH=/lab/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 -o favordynmods cgroup2 /sys/fs/cgroup
mkdir /dev/shm /dev/pts
ln -s /proc/self/fd /dev/fd
mount -t devpts devpts /dev/pts
for folder in /run /dev/shm; do mount -t tmpfs tmpfs $folder; done
for module in /lab/modules/*; do insmod "$module"; done
ip link set lo up
mount -t ext4 -o noatime /dev/vdb /lab/checkout
. /lab/checkout/mounts
exec 3<>"$(echo /dev/vport*p1)"
set +e
while read -r request <&3; do
    echo "$request" | base64 -d > /run/lab-script
    sh /run/lab-script > /lab/output 2>&1 < /dev/null 3>&-
    status=$?
    cp /lab/output /lab/answer
    rm /lab/output
    { echo "$status $(stat -c %s /lab/answer)"; cat /lab/answer; } >&3
done
"""


def system_disk(cache: Path, assets: Assets) -> Path:
    """A folder with `system.ext4` and `initramfs`. It is rebuilt when anything in it changes."""
    recipe = [Path(__file__).read_text(), Path(__file__).with_name("tree.py").read_text()]
    sources = [*_programs(), Path(sys.executable), Path(sysconfig.get_path("purelib"))]
    stamps = [(str(path), path.stat().st_mtime_ns) for path in sources]
    key = hashlib.sha256(repr((recipe, stamps, sorted(assets.parts))).encode()).hexdigest()[:16]
    folder = cache / "lab" / f"system-{key}"
    with (cache / "lab" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for old in (cache / "lab").glob("system-*"):
                shutil.rmtree(old)
            partial = cache / "lab" / "system-partial"
            _fill(Tree(partial / "tree"), assets)
            # Inodes for a whole 64 GiB would only slow the build down.
            _pack(partial / "system.ext4", partial / "tree", f"{SYSTEM_GIB}G", inodes=200_000)
            (partial / "initramfs").write_bytes(_initramfs(assets))
            shutil.rmtree(partial / "tree")
            partial.rename(folder)
    return folder


def checkout_disk(path: Path, programs: Mapping[str, Path], folders: Sequence[Path]) -> None:
    """The checkout's sources, compiled, and the commands that put them at their own path.

    The lab has each of `programs` at its name below `/lab/checkout`, and `folders` at their own.
    """
    with tempfile.TemporaryDirectory() as scratch:
        for name, program in programs.items():
            Tree(Path(scratch)).write(name, program.read_bytes(), 0o755)
        copy = Path(scratch, "tree")
        shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=_not_source)
        _compile(copy, str(copy), str(CHECKOUT))
        mounts = [["mkdir", "-p", CHECKOUT]]
        if (environment := Path(sys.prefix).resolve()).is_relative_to(CHECKOUT):
            inside = Path("/lab/checkout/tree", environment.relative_to(CHECKOUT))
            mounts += [["mkdir", "-p", inside], ["mount", "--bind", environment, inside]]
        mounts.append(["mount", "--rbind", "/lab/checkout/tree", CHECKOUT])
        extra = Tree(Path(scratch, "folders"))
        for folder in folders:
            # A part of the asset cache needs only its files, and not what it was built from.
            extra.add(folder, without=["root"])
            inside = Path("/lab/checkout/folders", folder.relative_to("/"))
            mounts += [["mkdir", "-p", folder], ["mount", "--bind", inside, folder]]
        Path(scratch, "mounts").write_text("".join(shlex.join(map(str, m)) + "\n" for m in mounts))
        _pack(path, Path(scratch), "8G", inodes=50_000)


def _not_source(folder: str, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if name in (".git", ".tools")
        or name.endswith("_cache")
        or Path(folder, name, "pyvenv.cfg").exists()
    ]


def _programs() -> list[Path]:
    optional = filter(None, map(find_program, PROGRAMS_IF_INSTALLED))
    return [*(require_program(name, f"that has {name}") for name in PROGRAMS), *optional]


def _fill(tree: Tree, assets: Assets) -> None:
    for name in ("dev", "proc", "sys", "run", "root", "lab/bin", "lab/checkout", "tmp", "var/tmp"):
        tree.at(name).mkdir(parents=True)
    for name in ("tmp", "var/tmp"):
        tree.at(name).chmod(0o1777)
    tree.at("var/run").symlink_to("../run")

    python = [Path(sysconfig.get_path("stdlib")).resolve(), Path(sys.prefix).resolve()]
    tree.add(python[0], without=UNUSED_IN_STANDARD_LIBRARY)
    tree.add(python[1], without=UNUSED)
    programs = [*_programs(), Path("/bin/sh"), Path(sys.executable)]
    for path in (*programs, *map(Path, (*FILES, FILES_OF_TRUST))):
        if path.exists():
            tree.add(path)
    native = [path for folder in python for path in folder.rglob("*.so")]
    tree.add_libraries([*programs, *native])
    for folder in python:
        _compile(tree.at(folder), str(tree.root), "/")

    for folder in sorted(assets.parts):
        for path in folder.iterdir():
            if path.is_file():
                tree.add(path)
    for name, content in _modules(assets, MODULES).items():
        tree.write(f"/lab/modules/{name}", content)

    tree.write("/lab/busybox", assets.busybox.path.read_bytes(), 0o755)
    applets = subprocess.run([tree.at("/lab/busybox"), "--list"], capture_output=True, text=True)
    for applet in applets.stdout.split():
        tree.at(f"/lab/bin/{applet}").symlink_to("../busybox")
    if not tree.at("/usr/bin/env").exists():
        tree.at("/usr/bin/env").symlink_to("../../lab/busybox")
    tree.write("/lab/init", INIT.encode(), 0o755)
    tree.write("/etc/passwd", b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
    tree.write("/etc/group", b"root:x:0:\nnogroup:x:65534:\n")
    tree.write("/etc/hosts", b"127.0.0.1 localhost\n")
    tree.write("/etc/resolv.conf", b"nameserver 127.0.0.1\n")


def _modules(assets: Assets, names: tuple[str, ...]) -> dict[str, bytes]:
    folder = max(assets.kernel_root.glob("usr/lib/modules/*"))
    ordered = initramfs.load_order(folder, names)
    return {f"{index:02}-{name}.ko": ordered[name] for index, name in enumerate(ordered)}


def _initramfs(assets: Assets) -> bytes:
    modules = _modules(assets, ("virtio_mmio", "virtio_blk", "virtio_console"))
    return initramfs.pack(
        [
            *((name, stat.S_IFDIR | 0o755, b"") for name in ("dev", "root", "modules")),
            ("init", stat.S_IFREG | 0o755, FIRST_INIT.encode()),
            ("busybox", stat.S_IFREG | 0o755, assets.busybox.path.read_bytes()),
            *((f"modules/{name}", stat.S_IFREG | 0o644, data) for name, data in modules.items()),
        ]
    )


def _compile(folder: Path, staged_prefix: str, real_prefix: str) -> None:
    """Compiling is twenty times slower inside. Some packages ship files that do not compile."""
    options = ["-qq", "-s", staged_prefix, "-p", real_prefix]
    subprocess.run([sys.executable, "-Wignore", "-m", "compileall", *options, folder], check=False)


def _pack(path: Path, tree: Path, size: str, inodes: int) -> None:
    options = ["-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal,^resize_inode,^metadata_csum"]
    mke2fs = require_program("mke2fs", "e2fsprogs")
    command = [mke2fs, *options, "-N", str(inodes), "-d", tree, path, size]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
