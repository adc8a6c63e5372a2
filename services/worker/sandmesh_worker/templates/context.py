"""The files that `COPY` and `ADD` choose from. Its methods block; a mistake is a `ValueError`.

They stay in a tar, and leave as one: nothing is ever extracted on the host.
"""

import copy
import hashlib
import posixpath
import tarfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from sandmesh.dockerignore import (
    IGNORE_FILE,
    MAX_IGNORE_BYTES,
    Ignore,
    Pattern,
    clean,
    has_wildcards,
)
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage.sparse import CHUNK_BYTES
from sandmesh_worker.templates import limits, tar_jobs, tars


@dataclass(frozen=True)
class Source:
    """What one argument, or one match of a wildcard, stands for."""

    # What it is called at the destination.
    name: str
    member: tarfile.TarInfo


@dataclass(frozen=True)
class Placing:
    """The owner, mode and name that copied files get."""

    # Unset to keep what the tar says.
    owner: tuple[int, int] | None = None
    mode: int | None = None
    # For a single file.
    rename: str = ""


class Context:
    """An index of a checked tar, from which sources are found, hashed and packed."""

    def __init__(self, plain: Path, budget: tars.Budget, aliases: Mapping[str, str] = {}) -> None:
        """`plain` is from `tar_jobs.rewrite`. `aliases` are paths whose links were followed."""
        self._path = plain
        self._aliases = aliases
        self._members = {"": _folder("")}
        self._budget = budget
        self._name_bytes = 0
        with self._open() as tar:
            for member in tar:
                member.name = folder = clean(member.name)
                member.pax_headers = {}
                self._hold(member.name + member.linkname)
                if member.islnk():
                    member = self._linked(member)
                self._members[member.name] = member
                while (folder := posixpath.dirname(folder)) not in self._members:
                    self._members[folder] = _folder(folder)
                    self._hold(folder)
                    budget.spend(files=1)
        self._names = sorted(self._members)

    def apply_ignore_file(self, budget: tars.Budget) -> None:
        member = self._members.get(IGNORE_FILE)
        if member is None or not member.isreg():
            return
        with self._open() as tar:
            ignore = Ignore(_content(tar, member).read(MAX_IGNORE_BYTES + 1))
        kept = {""}
        for name in self._members:
            budget.spend()
            if not ignore.excludes(name):
                while name not in kept:
                    kept.add(name)
                    name = posixpath.dirname(name)
        self._members = {name: each for name, each in self._members.items() if name in kept}
        self._names = sorted(self._members)

    def find(self, arguments: Sequence[str]) -> list[Source]:
        sources: list[Source] = []
        for argument in arguments:
            names = [clean(argument)]
            if has_wildcards(argument) and names[0] not in self._members:
                fixed = fixed_part(argument)
                pattern = Pattern(clean(argument).removeprefix(fixed))
                below = self._below(self._follow(fixed))
                names = [posixpath.join(fixed, name) for name, _ in below if pattern.matches(name)]
            for name in names:
                if (member := self._members.get(self._follow(name))) is None:
                    raise ValueError(f"{name[:200]!r} does not exist, or is in {IGNORE_FILE}")
                sources.append(Source(posixpath.basename(name), member))
            if len(sources) > self._budget.max_files:
                raise ValueError(f"its sources are more than {self._budget.max_files} files")
        if not sources:
            raise ValueError(f"nothing matches {' '.join(arguments)[:200]!r}")
        return sources

    def digest(self, sources: Sequence[Source], budget: tars.Budget) -> str:
        """Hashes names, modes and contents. As with Docker, times and owners do not count."""
        checksum = hashlib.sha256(repr([source.member.isdir() for source in sources]).encode())
        with self._open() as tar:
            for name, member in self._entries(sources):
                budget.spend(files=1)
                facts = (name, member.type, member.mode, member.linkname, member.size)
                checksum.update(ascii(facts).encode())
                content = _content(tar, member) if member.isreg() else None
                while content and (data := content.read(CHUNK_BYTES)):
                    budget.spend(len(data))
                    checksum.update(data)
        return checksum.hexdigest()

    def pack(
        self, sources: Sequence[Source], placing: Placing, target: Path, budget: tars.Budget
    ) -> bool:
        """Writes the tar that a guest extracts in the destination folder. False if it is empty."""
        with self._open() as tar, target.open("wb") as file, tars.writing(file) as output:
            for name, member in self._entries(sources):
                placed = copy.copy(member)
                placed.name = placing.rename or name
                placed.uid, placed.gid = placing.owner or (member.uid, member.gid)
                placed.mode = member.mode if placing.mode is None else placing.mode
                budget.spend(member.size, files=1)
                output.addfile(placed, _content(tar, member) if member.isreg() else None)
            return bool(output.getmembers())

    def save(self, source: Source, target: Path) -> None:
        with self._open() as tar, target.open("wb") as file:
            content = _content(tar, source.member)
            while data := content.read(CHUNK_BYTES):
                file.write(data)

    def _entries(self, sources: Sequence[Source]) -> Iterator[tuple[str, tarfile.TarInfo]]:
        for source in sources:
            if source.member.isdir():
                yield from self._below(source.member.name)
            else:
                yield source.name, source.member

    def _below(self, folder: str) -> Iterator[tuple[str, tarfile.TarInfo]]:
        prefix = f"{folder}/" if folder else ""
        # The first name is the root's.
        for index in range(bisect_left(self._names, prefix, lo=1), len(self._names)):
            if not (name := self._names[index]).startswith(prefix):
                return
            self._budget.check(0)
            yield name.removeprefix(prefix), self._members[name]

    def _hold(self, text: str) -> None:
        self._name_bytes += len(text.encode(errors="surrogateescape"))
        if self._name_bytes > limits.MAX_CONTEXT_NAME_BYTES:
            raise ValueError(
                f"the names of its files are over {limits.MAX_CONTEXT_NAME_BYTES >> 20} MiB"
            )

    def _follow(self, path: str) -> str:
        """Resolves links as if the context were the root, so that none leads out of it."""
        for alias, real in self._aliases.items():
            if f"{path}/".startswith(f"{alias}/"):
                path = real + path.removeprefix(alias)
                break
        resolved, rest, hops = "", path.split("/"), 0
        while rest:
            step = clean(posixpath.join(resolved, rest.pop(0)))
            member = self._members.get(step)
            if member is None or not member.issym():
                resolved = step
                continue
            if (hops := hops + 1) > limits.MAX_LINK_HOPS:
                raise ValueError(f"{path[:200]!r} is a loop of links")
            resolved = "" if member.linkname.startswith("/") else resolved
            rest[:0] = member.linkname.split("/")
        return resolved

    def _linked(self, link: tarfile.TarInfo) -> tarfile.TarInfo:
        if link.linkname not in self._members:
            raise ValueError(f"{link.name[:200]!r} is a hard link to nothing")
        member = copy.copy(self._members[link.linkname])
        member.name = link.name
        return member

    def _open(self) -> tarfile.TarFile:
        return tars.reading(self._path)


async def load_context(
    source: Path, plain: Path, budget: tars.Budget, aliases: Mapping[str, str] = {}
) -> Context:
    """Reads an untrusted tar through a checked copy at `plain`."""
    await tar_jobs.rewrite("context", source, plain, budget)
    return await in_thread(Context, plain, budget, aliases)


def fixed_part(argument: str) -> str:
    """The path up to its first name with a wildcard."""
    path = clean(argument)
    while has_wildcards(path):
        path = posixpath.dirname(path)
    return path


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], tar.extractfile(member))


def _folder(name: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return member
