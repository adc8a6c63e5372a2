"""Puts our wrapper ahead of the sandbox's own runc on the `PATH`, for as long as it has one."""

import os
from contextlib import suppress

from sandmesh_guest.descriptors import AGENT_PATH
from sandmesh_guest.system_files import write_file

FOLDERS = ("/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# For each container, what was changed in it.
CONTAINER_RECORDS = "/run/sandmesh/containers"
_LINK = "/usr/local/sbin/runc"
_WRAPPER = f"{AGENT_PATH}/runc"
# Their init scripts put /usr/local last, and then read this.
_INIT_HOOKS = "/lib/lsb/init-functions.d"
_INIT_HOOK = b'case "$0" in *docker | *containerd) PATH=/usr/local/sbin:$PATH ;; esac\n'


def has_runc() -> bool:
    return any(os.path.isfile(f"{folder}/runc") for folder in FOLDERS)


def update() -> None:
    with suppress(OSError):
        if has_runc():
            os.makedirs(os.path.dirname(_LINK), exist_ok=True)
            os.symlink(_WRAPPER, _LINK)
            if os.path.isdir("/etc/init.d"):
                write_file(f"{_INIT_HOOKS}/90-sandmesh", _INIT_HOOK)
        elif os.readlink(_LINK) == _WRAPPER:
            os.unlink(_LINK)
