"""Lists what a stack has on the host, to find leaks. Each function gives one entry for each thing.

They ask the kernel, not the product, so they also see what the product has forgotten.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from sandmesh_common.settings import Settings


def everything(settings: Settings) -> list[str]:
    """Describes all that the stack has on the host. Empty once the stack is down."""
    return [
        *(f"process {pid}: {cmdline}" for pid, cmdline in processes(settings).items()),
        *(f"mount {path}" for path in mounts(settings)),
        *(f"loop device {name}" for name in loop_devices(settings)),
        *(f"interface {name}" for name in interfaces(settings)),
        *(f"nftables table {name}" for name in nft_tables(settings)),
        *(f"cgroup {path}" for path in cgroups(settings)),
        *(f"jail {path}" for path in jails(settings)),
        *([f"folder {settings.run_dir}"] if settings.run_dir.exists() else []),
    ]


def processes(settings: Settings) -> dict[int, str]:
    """The command line of each live process that names the stack or runs inside it."""
    found = {}
    marks = (settings.stack_id.encode(), bytes(settings.home) + b"/")
    variable = b"SANDMESH_HOME=" + bytes(settings.home)
    ours = _this_process_and_its_parents()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            cmdline = (folder / "cmdline").read_bytes()
            if not cmdline or int(folder.name) in ours:
                continue
            places = cmdline + (folder / "cgroup").read_bytes()
            places += bytes((folder / "root").readlink())
            environment = (folder / "environ").read_bytes().split(b"\0")
            if variable in environment or any(mark in places for mark in marks):
                found[int(folder.name)] = cmdline.replace(b"\0", b" ").decode(errors="replace")
    return found


def mounts(settings: Settings) -> list[str]:
    """Mounts below the home or the run folder. A named network namespace is one."""
    points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    return [p for p in points if settings.stack_id in p or p.startswith(f"{settings.home}/")]


def loop_devices(settings: Settings) -> list[str]:
    """The loop devices whose file is in the home."""
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        # It may detach meanwhile.
        with contextlib.suppress(OSError):
            if backing.read_bytes().startswith(bytes(settings.home) + b"/"):
                found.append(f"/dev/{backing.parts[-3]}")
    return found


def interfaces(settings: Settings) -> list[str]:
    links = _json("ip", "-json", "link", "show")
    return [
        link["ifname"]
        for link in links
        if settings.stack_id in " ".join([link["ifname"], link.get("ifalias", "")])
    ]


def nft_tables(settings: Settings) -> list[str]:
    entries = _json("nft", "--json", "list", "tables")["nftables"]
    tables = [entry["table"] for entry in entries if "table" in entry]
    return [f"{t['family']} {t['name']}" for t in tables if settings.stack_id in t["name"]]


def cgroups(settings: Settings) -> list[Path]:
    """The stack's cgroups, deepest first, which is the order in which they can be removed."""
    walk = os.walk("/sys/fs/cgroup", topdown=False)
    return [Path(folder) for folder, _, _ in walk if settings.stack_id in folder]


def jails(settings: Settings) -> list[Path]:
    """The VMs' chroots: folders named `root`, below the worker's own."""
    walk = os.walk(settings.home / "worker")
    return [Path(folder) for folder, _, _ in walk if Path(folder).name == "root"]


def _this_process_and_its_parents() -> set[int]:
    pids = set()
    pid = os.getpid()
    while pid:
        pids.add(pid)
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pids


def _json(*argv: str) -> Any:
    return json.loads(subprocess.run(argv, check=True, capture_output=True).stdout)
