"""Hashes and packs the files that a `COPY` chose. All of it blocks."""

import copy
import hashlib
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandmesh.dockerignore import Ignore
from sandmesh_common.dockerfile.modes import changed_mode
from sandmesh_guest.file_facts import Facts
from sandmesh_worker.storage.sparse import CHUNK_BYTES
from sandmesh_worker.templates import tars
from sandmesh_worker.templates.context import Context, Source, content_of, to_hex


@dataclass(frozen=True)
class Placing:
    """The owner, mode and name that copied files get."""

    # Unset to keep what the tar says.
    owner: tuple[int, int] | None = None
    mode: str = ""
    # For a single file.
    rename: str = ""

    def applied(self, name: str, member: tarfile.TarInfo) -> tarfile.TarInfo:
        placed = copy.copy(member)
        placed.name = self.rename or name
        placed.uid, placed.gid = self.owner or (member.uid, member.gid)
        if self.mode:
            placed.mode = changed_mode(member.mode, self.mode, is_folder=member.isdir())
        return placed

    def facts(self, folder: str, name: str, member: tarfile.TarInfo) -> Facts:
        placed = self.applied(name, member)
        attributes = {
            to_hex(key.removeprefix(tars.ATTRIBUTE)): to_hex(value)
            for key, value in member.pax_headers.items()
        }
        path = to_hex(posixpath.join(folder, placed.name))
        return path, placed.mode, placed.uid, placed.gid, attributes


@dataclass
class Selection:
    """Files of a context, by their names below the destination."""

    context: Context
    files: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    # Of each hard link among them, the name that its file has first.
    links: dict[str, str] = field(default_factory=dict)
    # Folders that were not chosen, but have files that were. They are made only if missing.
    parents: dict[str, tarfile.TarInfo] = field(default_factory=dict)

    def digest(self, budget: tars.Budget) -> str:
        """Hashes names, modes and contents. As with Docker, times and owners do not count."""
        checksum = hashlib.sha256()
        with self.context.open() as tar:
            for name, member in (*self.parents.items(), *self.files.items()):
                facts = (name, member.type, member.mode, member.linkname, member.size)
                checksum.update(ascii((facts, member.pax_headers, self.links.get(name))).encode())
                has_content = member.isreg() and name not in self.links
                content = content_of(tar, member) if has_content else None
                budget.spend()
                while content and (data := content.read(CHUNK_BYTES)):
                    budget.spend(len(data))
                    checksum.update(data)
        return checksum.hexdigest()

    def pack(self, placing: Placing, target: Path, budget: tars.Budget) -> None:
        """Writes the tar that a guest extracts in the destination folder."""
        with self.context.open() as tar, target.open("wb") as file, tars.writing(file) as output:
            for name, member in self.files.items():
                placed = placing.applied(name, member)
                placed.pax_headers = {}
                if name in self.links:
                    placed.type, placed.size = tarfile.LNKTYPE, 0
                    placed.linkname = self.links[name]
                budget.spend(placed.size)
                output.addfile(placed, content_of(tar, member) if placed.isreg() else None)


def select(
    context: Context, sources: Sequence[Source], excludes: Sequence[str], budget: tars.Budget
) -> Selection:
    """Lists what the sources stand for. Of two files with one name, the later counts."""
    ignore, selection = Ignore("\n".join(excludes).encode()), Selection(context)
    source_of: dict[str, int] = {}
    for index, source in enumerate(sources):
        for name, member in context.entries(source):
            budget.spend(files=1)
            if not ignore.excludes(name):
                selection.files[name], source_of[name] = member, index
    first: dict[tuple[int, int], str] = {}
    for name, member in selection.files.items():
        # Hard links share their place in the tar. Two sources are two copies, even of one file.
        place = (source_of[name], member.offset_data)
        if member.isreg() and first.setdefault(place, name) != name:
            selection.links[name] = first[place]
        while (name := posixpath.dirname(name)) and name not in selection.files:
            if name in selection.parents:
                break
            selection.parents[name] = member = context.parent_of(member)
    return selection
