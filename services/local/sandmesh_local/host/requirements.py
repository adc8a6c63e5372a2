"""What a host must have before `up` changes anything on it. `doctor` shows the same checks."""

import errno
import os
import re
import shutil
import socket
import stat
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.host.facts import ROOT, kvm_absence
from sandmesh_common.host.findings import Finding
from sandmesh_common.host.fitness import check_emulation, may_use_kvm
from sandmesh_common.host.flaws import check_flaws
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_common.settings.gateway import split_listen
from sandmesh_local import limits
from sandmesh_local.assets import home_has_assets
from sandmesh_local.host.firewall import check_firewall
from sandmesh_local.stack import processes
from sandmesh_local.stack.credentials import calling_user
from sandmesh_local.stack.processes import SUPERVISOR
from sandmesh_local.stack.state import read_driver
from sandmesh_local.terminal import say

MIN_KERNEL = (5, 15)
_QEMU = "qemu-system-x86_64"
# Each program, and the Debian or Ubuntu package that has it.
_TO_RUN = {"nft": "nftables", "setpriv": "util-linux", "mke2fs": "e2fsprogs"}
_TO_BUILD_ASSETS = {"mmdebstrap": "mmdebstrap", "zstd": "zstd", "unshare": "util-linux"}


def require(*findings: Finding) -> None:
    """Raises one error, with a line for each failure. If none failed, prints the warnings."""
    if failures := [str(finding) for finding in findings if finding.result == "failed"]:
        raise StartupError(*failures)
    for finding in findings:
        if finding.result == "warning":
            say(f"Warning: {finding}")


def check_all(settings: Settings) -> list[Finding]:
    findings = [*check_machine(settings), *check_ports(settings), *check_listeners(settings)]
    if may_use_kvm(settings):
        findings += check_flaws(ROOT, allowed=settings.allow_vulnerable_kernel)
    # Another firewall only takes traffic away, and many sandboxes need none.
    return [*findings, *(finding.as_warning() for finding in check_firewall())]


def check_listeners(settings: Settings, *, node: bool = False) -> list[Finding]:
    """Checks the listeners' addresses if VMs would be emulated.

    `auto` emulates where there is no KVM, and for as long as emulated VMs are running.
    """
    running = read_driver(settings)
    if may_use_kvm(settings) and (running is None or running.isolation == "KVM"):
        return []
    return check_emulation(settings, fleet=node or settings.tls_folder is not None)


def check_machine(settings: Settings) -> list[Finding]:
    return [
        check_platform(os.uname().machine, os.uname().release),
        check_programs(settings),
        check_tun(),
        check_home(settings),
        check_disk(settings),
    ]


def check_root(command: str) -> Finding:
    if os.geteuid():
        return Finding("root", "failed", f"`sandmesh {command}` needs root", "run it with sudo")
    return Finding("root", "ok", "running as root")


def check_platform(machine: str, release: str) -> Finding:
    if machine != "x86_64":
        return Finding("platform", "failed", f"this host is {machine}", "use an x86-64 host")
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < MIN_KERNEL:
        fix = "upgrade it to {}.{} or later".format(*MIN_KERNEL)
        return Finding("platform", "failed", f"Linux {release} is too old", fix)
    return Finding("platform", "ok", f"Linux {release} on {machine}")


def check_programs(settings: Settings) -> Finding:
    wanted = dict(_TO_RUN)
    # Assets that were built elsewhere need no tools for building them.
    if not os.path.exists(settings.cache / "guest") and not home_has_assets(settings):
        wanted |= _TO_BUILD_ASSETS
    emulates = settings.driver == "qemu" or (settings.driver == "auto" and kvm_absence())
    if emulates and settings.qemu is None:
        wanted[_QEMU] = "qemu-system-x86"
    missing = {name: package for name, package in wanted.items() if not shutil.which(name)}
    if missing:
        packages = " ".join(dict.fromkeys(missing.values()))
        detail = f"not installed: {', '.join(missing)}"
        return Finding("programs", "failed", detail, f"run `sudo apt-get install {packages}`")
    return Finding("programs", "ok", ", ".join(wanted))


def check_tun() -> Finding:
    if os.path.exists("/dev/net/tun"):
        return Finding("tun", "ok", "/dev/net/tun exists")
    fix = "run `sudo modprobe tun`, or give the device to the container"
    return Finding("tun", "failed", "/dev/net/tun is missing", fix)


def check_home(settings: Settings) -> Finding:
    """Checks that the home is usable, and that no other user can write in it.

    Root runs programs from the home, so whoever else can write in it can become root.
    """
    home = settings.home
    existing = _nearest_existing(home)
    status = existing.stat()
    user = calling_user()
    fix = "set SANDMESH_HOME to another folder"
    if not stat.S_ISDIR(status.st_mode):
        return Finding("home", "failed", f"{existing} is not a folder", fix)
    if os.statvfs(existing).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
        return Finding("home", "failed", f"{existing} is mounted read-only or noexec", fix)
    trusted = {0, os.getuid(), user.pw_uid if user else 0}
    if existing == home and (status.st_uid not in trusted or status.st_mode & stat.S_IWOTH):
        return Finding("home", "failed", f"another user can write in {home}", fix)
    return Finding("home", "ok", str(home))


def check_disk(settings: Settings) -> Finding:
    free = shutil.disk_usage(_nearest_existing(settings.home)).free
    used = any(os.path.exists(settings.home / s) for s in (Service.CONTROLLER, Service.WORKER))
    needed = limits.MIN_FREE_BYTES_FOR_USED_HOME if used else limits.MIN_FREE_BYTES_FOR_NEW_HOME
    detail = f"the disk of {settings.home} has {free >> 20} MiB free"
    if free < needed:
        fix = "free some space, or set SANDMESH_HOME to a larger disk"
        finding = Finding("disk", "failed", f"{detail} and needs {needed >> 20} MiB", fix)
        return finding.as_warning() if used else finding
    return Finding("disk", "ok", detail)


def check_ports(settings: Settings) -> list[Finding]:
    if settings.listen == settings.data_listen:
        detail = f"both listeners are set to {settings.listen}"
        return [Finding("ports", "failed", detail, "set SANDMESH_DATA_LISTEN to another port")]
    findings = [
        _check_port(settings.listen, "SANDMESH_LISTEN"),
        _check_port(settings.data_listen, "SANDMESH_DATA_LISTEN"),
    ]
    # Asked second, since a concurrent `up` may take the ports at any moment before.
    if processes.find(settings, SUPERVISOR) or processes.find(settings, Service.GATEWAY):
        return [Finding("ports", "ok", "this stack is running, and holds its own")]
    return findings


def _check_port(listen: str, variable: str) -> Finding:
    address, port = split_listen(listen)
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            # As the gateway does: connections that are still closing do not hold the port.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fix = f"stop what listens there, or set {variable} to a free address:port"
            return Finding("ports", "failed", f"{listen} is in use", fix)
        fix = f"set {variable} to an address of this machine, on an interface that is up"
        return Finding("ports", "failed", f"cannot listen on {listen} ({error.strerror})", fix)
    return Finding("ports", "ok", f"{listen} is free")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))
