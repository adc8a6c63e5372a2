"""Gives a `RUN` its mounts and its `--network=none`, and takes them away before the disk is saved.

Each mount is prepared in a folder outside the root filesystem, and then bound to its target.
Secrets and scripts are only ever in the guest's memory. Bind and cache mounts are on its writable
disk, from which they are deleted, and so erased with all other deleted files.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from sandmesh_common.dockerfile.copies import Copy
from sandmesh_common.dockerfile.runs import Mount, Run
from sandmesh_guest.descriptors import WRITABLE_PATH
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.templates import copying, guest_tools
from sandmesh_worker.templates.build_env import BuildEnv
from sandmesh_worker.templates.cache import Entry
from sandmesh_worker.templates.copy_inputs import Files, Origins
from sandmesh_worker.templates.guest_tools import succeed

_IN_MEMORY = "/dev/.mounts"
_ON_DISK = f"{WRITABLE_PATH}/mounts"
_BEGIN = f"mkdir -m 700 {_IN_MEMORY} {_ON_DISK} && mount -t tmpfs -o mode=700 tmpfs {_IN_MEMORY}"
_END = f"set -e; umount -l {_IN_MEMORY}; rmdir {_IN_MEMORY}; rm -rf {_ON_DISK}"
_WRITE = 'set -e; cat > "$1"; chown "$2" "$1"; chmod "$3" "$1"'
_OWN = 'set -e; mkdir -p "$1"; chown "$2" "$1"; chmod "$3" "$1"'
_TMPFS = 'set -e; mkdir "$1"; mount -t tmpfs -o "$2" tmpfs "$1"'
# Prints how many of the target's last names it had to make.
_BIND = """set -e; made=0 path=$2
while [ ! -e "$path" ]; do made=$((made + 1)) path=${path%/*}; path=${path:-/}; done
if [ -d "$1" ]; then mkdir -p "$2"; elif [ $made != 0 ]; then mkdir -p "${2%/*}/"; : > "$2"; fi
mount -o bind "$1" "$2"; echo $made"""
_UNBIND = """umount -l "$1" || exit; path=$1
for level in $(seq "$2"); do
    if [ -d "$path" ]; then rmdir "$path"; elif [ ! -s "$path" ]; then rm "$path"; fi
    path=${path%/*}
done 2> /dev/null; true"""
# The rule for the guest's own addresses comes before it, so loopback still works.
_NO_ROUTES = ("pref", "1", "type", "unreachable")


def copy_of(mount: Mount) -> Copy | None:
    """The files that a mount shows, or that a new cache begins with."""
    if mount.kind == "bind" or (mount.kind == "cache" and mount.origin is not None):
        return Copy((mount.source or ".",), "", to_folder=False, origin=mount.origin)
    return None


class Mounter:
    """Mounts for one build. It keeps each cache mount as a tar that only guests read."""

    def __init__(self, build: BuildEnv, origins: Origins) -> None:
        self._build = build
        self._origins = origins
        # A build with `no_cache` begins with empty caches, but its steps still share them.
        self._saved: dict[str, Entry] = {}

    def saved(self, mount: Mount) -> Entry | None:
        if mount.kind != "cache":
            return None
        key = self._key(mount)
        return self._saved.get(key) or self._build.cached(key)

    @asynccontextmanager
    async def mounted(
        self, commands: Commands, run: Run, files: Mapping[Mount, Sequence[Files]]
    ) -> AsyncIterator[None]:
        """Undoes nothing if the block raises, since the guest is then thrown away."""
        # A mount inside another must come after it.
        mounts = sorted((each for each in run.mounts if each.target), key=lambda each: each.target)
        paths, made = [], []
        if mounts:
            await succeed(commands, "sh", "-c", _BEGIN)
        for index, mount in enumerate(mounts):
            paths.append(await self._prepare(commands, mount, index, files.get(mount, ())))
            printed = bytearray()
            sink = guest_tools.collecting(printed, "the output of mount")
            await succeed(commands, "sh", "-c", _BIND, "sh", paths[-1], mount.target, stdout=sink)
            made.append(printed.decode(errors="replace").strip())
        for mount in mounts:
            if mount.read_only:
                await succeed(commands, "mount", "-o", "remount,bind,ro", "none", mount.target)
        if run.offline:
            await succeed(commands, "ip", "rule", "add", *_NO_ROUTES)
        yield
        if run.offline:
            await succeed(commands, "ip", "rule", "del", *_NO_ROUTES)
        for mount, path, count in reversed(list(zip(mounts, paths, made, strict=True))):
            await succeed(commands, "sh", "-c", _UNBIND, "sh", mount.target, count)
            if mount.kind == "cache" and not mount.read_only:
                await self._save(commands, mount, path)
        if mounts:
            await succeed(commands, "sh", "-c", _END)

    async def _prepare(
        self, commands: Commands, mount: Mount, index: int, files: Sequence[Files]
    ) -> str:
        """Makes what the mount shows, and returns its path."""
        path = f"{_ON_DISK if mount.kind in ('bind', 'cache') else _IN_MEMORY}/{index}"
        if mount.kind == "tmpfs":
            options = "nosuid" + f",size={mount.size_bytes}" * bool(mount.size_bytes)
            await succeed(commands, "sh", "-c", _TMPFS, "sh", path, options)
        elif mount.kind in ("secret", "script"):
            secrets = self._build.secrets
            content = secrets[mount.id] if mount.kind == "secret" else mount.script.encode()
            await succeed(commands, "sh", "-c", _WRITE, "sh", path, *_access(mount), stdin=content)
        elif files and (copy := copy_of(mount)):
            await copying.place(self._build, commands, replace(copy, destination=path), files)
            if not files[0].sources:
                raise ValueError(f"the mount's source {mount.source[:200]!r} does not exist")
            if (top := files[0].sources[0].member).isdir():
                owner = (top.uid, top.gid) if files[0].keeps_owners else (0, 0)
                access = _access(replace(mount, owner=owner, mode=top.mode))
                await succeed(commands, "sh", "-c", _OWN, "sh", path, *access)
        else:
            await self._restore(commands, mount, path)
        return path

    async def _restore(self, commands: Commands, mount: Mount, path: str) -> None:
        make = ("sh", "-c", _OWN, "sh", path, *_access(mount))
        await succeed(commands, *make)
        if entry := self.saved(mount):
            try:
                await guest_tools.unpack(commands, path, self._build.file_of(entry))
            except ValueError as error:
                # An earlier build may have had a larger disk.
                self._build.log.say(f"the cache at {mount.target} begins empty, since {error}")
                await succeed(commands, "rm", "-rf", path)
                await succeed(commands, *make)

    async def _save(self, commands: Commands, mount: Mount, path: str) -> None:
        build, packed, earlier = self._build, self._build.new_path(), self.saved(mount)
        await guest_tools.pack(commands, path, ["."], packed, build.budget())
        key = self._key(mount)
        self._saved[key] = await build.remember(key, packed.stat().st_size, disk=packed)
        if earlier:
            build.forget(earlier)

    def _key(self, mount: Mount) -> str:
        seed = None if mount.origin is None else self._origins.states[mount.origin].files_id
        return self._build.key("cache mount", mount.id, mount.owner, mount.mode, seed, mount.source)


def _access(mount: Mount) -> tuple[str, str]:
    return "{}:{}".format(*mount.owner), f"{mount.mode:o}"
