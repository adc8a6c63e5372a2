"""Applies the image's configuration for a boot: tmpfiles.d, modules-load.d and sysctl.d."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandmesh_guest.agent import modules, run_folder
from sandmesh_guest.agent.linux import write_setting
from sandmesh_guest.system_files import list_folder, read_file

# An image may have these for a larger machine. They could starve the agent at every boot.
_NOT_APPLIED = (
    *("vm/nr_", "vm/min_free_kbytes", "vm/overcommit_", "vm/panic_on_oom", "kernel/panic"),
    *("kernel/modprobe", "kernel/modules_disabled", "kernel/threads-max", "fs/nr_open"),
)


def apply() -> None:
    run_folder.make_declared(_lines(_files("/usr/lib/tmpfiles.d", "/etc/tmpfiles.d")))
    wanted = _lines([*_files("/etc/modules-load.d"), "/etc/modules"])
    modules.load([line.split()[0] for line in wanted])
    for line in _lines([*_files("/etc/sysctl.d"), "/etc/sysctl.conf"]):
        name, _, value = map(str.strip, line.removeprefix("-").partition("="))
        path = name if "/" in name else name.replace(".", "/")
        if not path.startswith(_NOT_APPLIED):
            with suppress(OSError):
                write_setting(f"/proc/sys/{path}", value)


def _files(*folders: str) -> list[str]:
    """Their `.conf` files by name. Of two with one name, the later folder's counts."""
    paths = {os.path.basename(path): path for folder in folders for path in list_folder(folder)}
    return [paths[name] for name in sorted(paths) if name.endswith(".conf")]


def _lines(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        for line in map(str.strip, read_file(path).decode("utf-8", "replace").splitlines()):
            if line and line[0] not in "#;" and "\0" not in line:
                yield line
