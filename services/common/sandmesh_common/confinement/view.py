"""Builds the root folder that a confined process sees, from bind mounts in a namespace of its own.

The path to each mount is made anew, so it does not matter who may enter the folders above it on
the host, and none of their permissions has to change.
"""

import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandmesh_common.confinement import linux
from sandmesh_common.errors import StartupError

# Holds a `Confinement`, which the supervisor of `sandmesh up` has chosen for this process.
VARIABLE = "SANDMESH_CONFINEMENT"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", "/nix/store")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_READ = linux.READ_ONLY | linux.NO_SETUID | linux.NO_DEVICES
_WRITE = linux.NO_SETUID | linux.NO_DEVICES | linux.NO_EXEC


@dataclass(frozen=True)
class Confinement:
    """The user that a process runs as, and the folders that it sees."""

    uid: int
    # Each maps a path that the process sees to the host's.
    writable: dict[str, str]
    readable: dict[str, str] = field(default_factory=dict)
    # Folders that look empty, even where they lie in one that is shown.
    hidden: list[str] = field(default_factory=list)

    def dumps(self) -> str:
        return json.dumps(asdict(self))


class _Mount(NamedTuple):
    """A detached mount, and where to attach it."""

    target: Path
    # Without one, an empty folder.
    tree: int | None


def confine_if_asked() -> None:
    """Applies the confinement in `VARIABLE`, if there is one."""
    if asked := os.environ.get(VARIABLE):
        confine(Confinement(**json.loads(asked)))


def confine(confinement: Confinement) -> None:
    """Moves this process into its own root folder, and drops its privileges.

    Call it before any thread starts, since one would keep the host's root folder.
    """
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("a thread was started before the service was confined")
    code = list(_installed_code())
    umask = os.umask(0o022)
    try:
        with contextlib.ExitStack() as descriptors:
            linux.unshare_mounts()
            mounts = _clone_all(confinement, code, descriptors)
            linux.enter_empty_root()
            os.mkdir("/tmp")
            linux.mount_tmpfs(Path("/tmp"), 0o1777)
            for mount in sorted(mounts, key=lambda mount: len(mount.target.parts)):
                _attach(mount, confinement.uid)
        linux.become(confinement.uid)
    except OSError as error:
        raise StartupError(
            f"cannot run a service as user {confinement.uid}: {error};"
            " run Sandmesh as the host's root, or in a privileged container"
        ) from None
    finally:
        os.umask(umask)
    if closed := [path for path in code if not os.access(path, os.R_OK)]:
        raise StartupError(
            f"the services' users cannot read {closed[0]}, and its filesystem has no ID-mapped"
            f" mounts; run `chmod -R o+rX {closed[0]}`"
        )


def _clone_all(
    confinement: Confinement, code: list[Path], descriptors: contextlib.ExitStack
) -> list[_Mount]:
    mounts = []
    mappings: dict[int, int] = {}

    def clone(target: str | Path, source: str | Path, attributes: int) -> int:
        tree = linux.clone_tree(Path(source), attributes)
        descriptors.callback(os.close, tree)
        mounts.append(_Mount(Path(target), tree))
        return tree

    clone("/proc", "/proc", _WRITE)
    for device in _DEVICES:
        clone(device, device, linux.READ_ONLY | linux.NO_SETUID)
    for folder in _public_folders():
        clone(folder, folder, _READ)
    mounts += [_Mount(Path(folder), None) for folder in confinement.hidden]
    for path in code:
        tree, owner = clone(path, path, _READ), path.stat().st_uid
        # The service reads code as its owner would, so it may be installed under any umask.
        # Where the filesystem cannot do that, the files' own modes decide.
        with contextlib.suppress(OSError):
            if owner not in mappings:
                mappings[owner] = linux.open_mapping(owner, confinement.uid)
                descriptors.callback(os.close, mappings[owner])
            linux.map_owner(tree, mappings[owner])
    for target, source in confinement.readable.items():
        clone(target, source, _READ)
    for target, source in confinement.writable.items():
        clone(target, source, _WRITE)
    return mounts


def _public_folders() -> list[str]:
    """The system folders, in which a service may read what any user of the host may."""
    folders = [
        *_SYSTEM,
        # It is often a link into /run, to a file that is replaced when the network changes.
        os.path.dirname(os.path.realpath("/etc/resolv.conf")),
        os.path.join(sys.base_prefix, "lib"),
        *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep),
        *os.environ.get("SSL_CERT_DIR", "").split(os.pathsep),
        *sys.path,
    ]
    named = dict.fromkeys(os.path.normpath(folder) for folder in folders if os.path.isabs(folder))
    return [
        folder
        for folder in named
        if folder != "/" and os.path.isdir(folder) and os.stat(folder).st_mode & stat.S_IXOTH
    ]


def _installed_code() -> Iterator[Path]:
    """Yields the folders of installed code, which is needed for late imports and Envoy.

    Any other folder on `sys.path` may hold more than code.
    """
    standard_library = Path(os.__file__).parent
    for folder in dict.fromkeys(Path(entry).absolute() for entry in sys.path):
        if not folder.is_dir():
            continue
        if folder.is_relative_to(standard_library) or any(folder.glob("*.dist-info")):
            yield folder
        else:
            yield from (marker.parent for marker in folder.glob("sandmesh*/__init__.py"))


def _attach(mount: _Mount, uid: int) -> None:
    target = Path(os.path.realpath(mount.target))
    for folder in reversed(target.parents):
        if not folder.exists():
            folder.mkdir()
        elif (status := folder.stat()).st_uid != uid and not status.st_mode & stat.S_IXOTH:
            # The user could see nothing in it anyway.
            linux.mount_tmpfs(folder)
    if not target.exists():
        is_folder = mount.tree is None or stat.S_ISDIR(os.fstat(mount.tree).st_mode)
        (target.mkdir if is_folder else target.touch)()
    if mount.tree is None:
        linux.mount_tmpfs(target)
    else:
        linux.attach_tree(mount.tree, target)
