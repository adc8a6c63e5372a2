"""The files that `COPY` and `ADD` choose from. Its methods block; a mistake is a `ValueError`.

They stay in a tar, and leave as one: nothing is ever extracted on the host.
"""

import copy
import posixpath
import re
import tarfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

from sandmesh.dockerignore import (
    IGNORE_FILE,
    MAX_IGNORE_BYTES,
    Ignore,
    Pattern,
    clean,
    has_wildcards,
)
from sandmesh_guest.file_facts import Facts
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage.sparse import CHUNK_BYTES
from sandmesh_worker.templates import limits, tar_jobs, tars


@dataclass(frozen=True)
class Source:
    """What one argument, or one match of a wildcard, stands for."""

    # What it is called at the destination.
    name: str
    member: tarfile.TarInfo
    # A folder is copied under that name too. Otherwise only its contents are.
    keeps_name: bool = False


class Context:
    """An index of a checked tar, in which sources are found."""

    def __init__(self, plain: Path, budget: tars.Budget, aliases: Mapping[str, str] = {}) -> None:
        """`plain` is from `tar_jobs.rewrite`. `aliases` are paths whose links were followed."""
        self._path = plain
        self._aliases = aliases
        self._members = {"": _folder("")}
        self._budget = budget
        self._name_bytes = 0
        self._has_rules = False
        # As in Docker, a source that is a link stands for its target.
        self.follows_links = True
        with self.open() as tar:
            for member in tar:
                member.name = folder = clean(member.name)
                self._hold(member.name + member.linkname)
                self._set_attributes(member, member.pax_headers)
                if member.islnk():
                    member = self._linked(member)
                self._members[member.name] = member
                while (folder := posixpath.dirname(folder)) not in self._members:
                    self._members[folder] = _folder(folder)
                    self._hold(folder)
                    budget.spend(files=1)
        self._names = sorted(self._members)

    @classmethod
    def of_files(
        cls, plain: Path, files: Iterable[tuple[tarfile.TarInfo, IO[bytes]]], budget: tars.Budget
    ) -> Self:
        """Writes `plain` from files whose headers the worker made itself."""
        with plain.open("wb") as target, tars.writing(target) as tar:
            for member, content in files:
                tar.addfile(member, content)
        return cls(plain, budget)

    def amend(self, described: Iterable[Facts]) -> None:
        """Adds what a guest's `tar` left out: attributes, and the folders above its files."""
        for path, mode, uid, gid, attributes in described:
            if member := self._members.get(clean(_from_hex(path))):
                member.mode, member.uid, member.gid = mode & 0o7777, uid % 2**32, gid % 2**32
                pairs = ((_from_hex(key), _from_hex(value)) for key, value in attributes.items())
                self._set_attributes(member, {tars.ATTRIBUTE + key: text for key, text in pairs})

    def apply_ignore_file(self, budget: tars.Budget, rules: bytes | None = None) -> None:
        """Leaves out what `rules` exclude, or else what the context's own file does."""
        member = self._members.get(IGNORE_FILE)
        if rules is None and member and member.isreg():
            with self.open() as tar:
                rules = content_of(tar, member).read(MAX_IGNORE_BYTES + 1)
        if not rules:
            return
        ignore, self._has_rules = Ignore(rules), True
        kept = {""}
        for name in self._members:
            budget.spend()
            if not ignore.excludes(name):
                while name not in kept:
                    kept.add(name)
                    name = posixpath.dirname(name)
        self._members = {name: each for name, each in self._members.items() if name in kept}
        self._names = sorted(self._members)

    def find(self, arguments: Sequence[str], *, parents: bool = False) -> list[Source]:
        """A wildcard may match nothing, but a plain path must exist."""
        sources: list[Source] = []
        for argument in arguments:
            sources += self._with_parents(argument) if parents else self._matches(argument)
            if len(sources) > self._budget.max_files:
                raise ValueError(f"its sources are more than {self._budget.max_files} files")
        return sources

    def links_to_elsewhere(self, arguments: Sequence[str]) -> list[str]:
        """The matches of wildcards that are links to something that is not in the tar."""
        names = (name for each in arguments if has_wildcards(each) for name in self._expand(each))
        return [name for name in names if self._follow(name) not in self._members]

    def entries(self, source: Source) -> Iterator[tuple[str, tarfile.TarInfo]]:
        """What a source stands for, by the names below the destination."""
        if source.keeps_name or not source.member.isdir():
            yield source.name, source.member
        if source.member.isdir():
            prefix = f"{source.name}/" * source.keeps_name
            yield from ((prefix + name, each) for name, each in self._below(source.member.name))

    def parent_of(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        return self._members[posixpath.dirname(member.name)]

    def open(self) -> tarfile.TarFile:
        return tars.reading(self._path)

    def save(self, source: Source, target: Path) -> None:
        with self.open() as tar, target.open("wb") as file:
            content = content_of(tar, source.member)
            while data := content.read(CHUNK_BYTES):
                file.write(data)

    def _matches(self, argument: str) -> Iterator[Source]:
        for name in self._expand(argument):
            real = self._follow(name) if self.follows_links else name
            yield Source(posixpath.basename(name), self._existing(real, name))

    def _with_parents(self, argument: str) -> Iterator[Source]:
        """Matches that keep their path, from the root or from a `/./` in the argument."""
        before, pivot, after = argument.partition("/./")
        wanted = clean(after if pivot else argument)
        for root in self._expand(before) if pivot else [""]:
            if not wanted:
                yield from self._matches(root)
                continue
            last = None
            for path in self._expand(posixpath.join(root, wanted), deep=True):
                above, name = posixpath.split(path)
                real = posixpath.join(self._follow(above), name)
                is_inside = last is not None and path.startswith(f"{last}/")
                if not is_inside and (real in self._members or not has_wildcards(argument)):
                    last, kept = path, clean(path.removeprefix(root))
                    yield Source(kept, self._existing(real, path), keeps_name=True)

    def _expand(self, argument: str, *, deep: bool = False) -> list[str]:
        """The paths that wildcards match. Only with `deep` does `**` cross folders."""
        if not has_wildcards(path := clean(argument)) or path in self._members:
            return [path]
        fixed = fixed_part(path)
        rest = path.removeprefix(fixed)
        pattern = Pattern(rest if deep else re.sub(r"\*+", "*", rest))
        below = self._below(self._follow(fixed))
        return [posixpath.join(fixed, name) for name, _ in below if pattern.matches(name)]

    def _existing(self, real: str, written: str) -> tarfile.TarInfo:
        if real not in self._members:
            hint = f", or is in {IGNORE_FILE}" * self._has_rules
            raise ValueError(f"{written[:200]!r} does not exist{hint}")
        return self._members[real]

    def _set_attributes(self, member: tarfile.TarInfo, headers: Mapping[str, str]) -> None:
        pairs = headers.items() if member.isreg() or member.isdir() else ()
        member.pax_headers = {key: text for key, text in pairs if key.startswith(tars.KEPT_HEADERS)}
        for key, text in member.pax_headers.items():
            self._hold(key + text)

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
                f"the names and attributes of its files are over "
                f"{limits.MAX_CONTEXT_NAME_BYTES >> 20} MiB"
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


async def load_context(
    source: Path, plain: Path, budget: tars.Budget, aliases: Mapping[str, str] = {}
) -> Context:
    """Reads an untrusted tar through a checked copy at `plain`."""
    await tar_jobs.rewrite("context", source, plain, budget)
    return await in_thread(Context, plain, budget, aliases)


async def load_parts(
    source: Path, parts: Mapping[str, int], plain: Path, budget: tars.Budget
) -> Context:
    """As `load_context`, of several tars. A link's target is often in none of them."""
    await tar_jobs.rewrite("context", source, plain, budget, parts)
    context = await in_thread(Context, plain, budget)
    context.follows_links = False
    return context


def fixed_part(argument: str) -> str:
    """The path up to its first name with a wildcard."""
    path = clean(argument)
    while has_wildcards(path):
        path = posixpath.dirname(path)
    return path


def content_of(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], tar.extractfile(member))


def new_file(name: str, size: int, mode: int, change_time: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = size, mode, change_time
    return member


def to_hex(text: str) -> str:
    return text.encode(errors="surrogateescape").hex()


def _from_hex(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="surrogateescape")


def _folder(name: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return member
