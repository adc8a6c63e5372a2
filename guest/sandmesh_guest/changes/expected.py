"""Works out what Sandmesh itself would have written, so that just that is not a change.

It runs the agent's own code on a scratch overlay of the earlier tree. A path is then passed over
only if it holds exactly the result.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandmesh_guest.agent import logins
from sandmesh_guest.agent.identity import write_name_files, write_resolver_file
from sandmesh_guest.agent.trust import add_ca
from sandmesh_guest.changes.entries import Entry
from sandmesh_guest.changes.selection import Names
from sandmesh_guest.descriptors import PUBLIC_ROOTS
from sandmesh_guest.system_files import read_file
from sandmesh_guest.trust.locations import CERTIFICATE
from sandmesh_guest.v1.comparison_pb2 import Job


class Expected:
    """The earlier tree with the platform's writes. `written` is that overlay's upper folder."""

    def __init__(self, root: str, written: str, platform: Job.Platform) -> None:
        if not (child := os.fork()):
            try:
                _write_in(root, platform)
            finally:
                # Whatever it has not written is only listed as a change.
                os._exit(0)
        os.waitpid(child, 0)
        self._root = root
        self._paths = set(_paths_in(os.fsencode(written)))

    @contextmanager
    def entry(self, path: Names) -> Iterator[Entry | None]:
        """What the platform would have put at a path, if anything."""
        if path not in self._paths:
            yield None
            return
        with ExitStack() as opened:
            # Each of its folders is a real one, since the upper folder has it.
            folder = os.open(os.path.join(os.fsencode(self._root), *path[:-1]), os.O_RDONLY)
            opened.callback(os.close, folder)
            yield Entry.find(folder, path[-1])


def _write_in(root: str, platform: Job.Platform) -> None:
    # No module may be imported from the sandbox's files.
    sys.meta_path.clear()
    public_roots = read_file(PUBLIC_ROOTS) if platform.rebooted else b""
    os.chroot(root)
    os.chdir("/")
    os.umask(0o022)
    if platform.gateway:
        with suppress(OSError):
            write_resolver_file(platform.gateway)
    certificate = platform.ca_certificate
    if certificate and (platform.rebooted or read_file(CERTIFICATE).strip() != certificate.strip()):
        with suppress(OSError):
            add_ca(certificate, public_roots, platform.env, platform.cwd)
    logins.write_script()
    write_name_files(platform.hostname.encode(), platform.machine_id.encode())


def _paths_in(folder: bytes, path: Names = ()) -> Iterator[Names]:
    with os.scandir(folder) as listing:
        for entry in listing:
            yield (*path, entry.name)
            if entry.is_dir(follow_symlinks=False):
                yield from _paths_in(entry.path, (*path, entry.name))
