"""Finds the files that a step reads: in the context, another stage, a here-document or a URL."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from sandmesh_common.dockerfile.copies import Copy, Download, Inline, Repository
from sandmesh_common.dockerfile.scope import Origin
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.templates import exporting, remote_sources
from sandmesh_worker.templates.build_env import BuildEnv, BuildState
from sandmesh_worker.templates.context import Context, Source, new_file
from sandmesh_worker.templates.selection import select

# The digits of a commit's whole id.
_COMMIT_LENGTH = 40

_Part = list[str] | Inline | Download | Repository


@dataclass(frozen=True)
class Files:
    """Some of a step's sources, ready to be placed."""

    context: Context
    sources: Sequence[Source]
    keeps_owners: bool = False
    # Those that are tars.
    unpacks: bool = False
    # Stands for the content in a cache key, where a hash would differ each time.
    version: str = ""


@dataclass(frozen=True)
class Origins:
    """Where a build's paths lead: its context, and the stages, templates and images so far."""

    context: Context | None
    states: Mapping[Origin, BuildState]

    def find_in_context(self, paths: Sequence[str], *, parents: bool = False) -> Files:
        if self.context is None:
            raise ValueError("the build has no context to take files from")
        return Files(self.context, self.context.find(paths, parents=parents))


class CopyInputs:
    """The sources of one copy. Each is read once, when the cache key or the step needs it."""

    def __init__(
        self, build: BuildEnv, origins: Origins, state: BuildState, copy: Copy, folder: Path
    ) -> None:
        self._build = build
        self._origins = origins
        self._state = state
        self._copy = copy
        self._folder = folder
        self._parts = list(_parts(copy))
        self._loaded: dict[int, Files] = {}

    async def identity(self) -> list[object]:
        """What the instruction's own text does not say about the files."""
        build, origin, found = self._build, self._copy.origin, list[object]()
        for index, part in enumerate(self._parts):
            if isinstance(part, list) and origin is not None:
                found.append(self._origins.states[origin].files_id)
            elif not _is_pinned(part):
                files = await self._files(index)
                found.append(files.version or await in_thread(self._digest, build, files))
        return found

    async def load(self) -> list[Files]:
        """It may boot other guests, so call it before changing the step's own."""
        return [await self._files(index) for index in range(len(self._parts))]

    def _digest(self, build: BuildEnv, files: Files) -> object:
        choosing, reading = build.budget(), build.budget()
        digests = []
        # A tar is unpacked even if its name is excluded, or is that of a later source too.
        for batch in [[each] for each in files.sources] if files.unpacks else [files.sources]:
            may_be_tar = files.unpacks and batch[0].member.isreg()
            excludes = () if may_be_tar else self._copy.excludes
            digests.append(select(files.context, batch, excludes, choosing).digest(reading))
        return [source.member.isdir() for source in files.sources], digests

    async def _files(self, index: int) -> Files:
        if index not in self._loaded:
            (folder := self._folder / self._build.new_path().name).mkdir()
            self._loaded[index] = await self._read(self._parts[index], folder)
        return self._loaded[index]

    async def _read(self, part: _Part, folder: Path) -> Files:
        build, copy, parents = self._build, self._copy, self._copy.keeps_parents
        if isinstance(part, Inline):
            data = part.content.encode()
            file = new_file(part.name, len(data), 0o644, int(time.time())), io.BytesIO(data)
            context = await in_thread(Context.of_files, folder / "plain", [file], build.budget())
            return Files(context, context.find([part.name]))
        if isinstance(part, Download):
            context, sources = await remote_sources.fetch_file(build, self._state, part, folder)
            return Files(context, sources, unpacks=part.unpacks)
        if isinstance(part, Repository):
            context, sources, commit = await remote_sources.fetch_repository(build, part, folder)
            return Files(context, sources, version=commit)
        if copy.origin is None:
            found = await in_thread(lambda: self._origins.find_in_context(part, parents=parents))
            return Files(found.context, found.sources, unpacks=copy.unpacks)
        async with build.guest_at(self._origins.states[copy.origin]) as commands:
            context = await exporting.export(build, commands, part, folder, parents=parents)
        sources = await in_thread(lambda: context.find(part, parents=parents))
        return Files(context, sources, keeps_owners=True)


def _parts(copy: Copy) -> Iterator[_Part]:
    """The sources in order, with neighbouring paths together."""
    for _, group in groupby(copy.sources, key=lambda source: isinstance(source, str)):
        sources = list(group)
        if paths := [source for source in sources if isinstance(source, str)]:
            yield paths
        yield from (source for source in sources if not isinstance(source, str))


def _is_pinned(part: _Part) -> bool:
    if isinstance(part, Repository):
        return len(part.checksum) >= _COMMIT_LENGTH
    return isinstance(part, Inline) or (isinstance(part, Download) and bool(part.checksum))
