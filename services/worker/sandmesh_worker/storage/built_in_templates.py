"""This release's built-in templates other than `base`, which come into the library on first use.

Copying a disk out of the asset cache takes seconds, so a start-up only notes which are there.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.assets import Recipe, find_template
from sandmesh_guest.assets.cache import part_name
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Platform, Template, shape_of


class _Disks(Document):
    """By the name of a recipe's part, the digest of the disk that the library has for it."""

    digests: dict[str, str]


@dataclass(frozen=True)
class Available:
    """A built-in template whose disk exists, in the cache or the library."""

    template: Template
    disk: Path
    size_bytes: int
    create_time: float

    def boot_spec(self, platform: Platform) -> BootSpec:
        """What a create of the default size restores."""
        return BootSpec(platform=platform, template=self.template.digest, shape=self.template.shape)


def template_of(recipe: Recipe, disk: str = "") -> Template:
    return Template(
        disk=disk,
        user=recipe.user,
        cwd=recipe.cwd,
        env=dict(recipe.env),
        service=recipe.service,
        labels=dict(recipe.labels),
        shape=shape_of(recipe),
    )


def recipe_id(recipe: Recipe) -> str:
    """Names a recipe by its packages, script and defaults, alike on every worker of a release."""
    return f"{recipe.name}-{template_of(recipe, part_name(recipe.part)).digest[-16:]}"


class BuiltInTemplates:
    """Knows which recipes have a disk, and copies each into the library when it is wanted."""

    def __init__(
        self,
        recipes: Iterable[Recipe],
        cache: Path,
        library: AssetLibrary,
        reserving: Callable[[int, str], contextlib.AbstractAsyncContextManager[None]],
        record: Path,
    ) -> None:
        self.recipes = {recipe.name: recipe for recipe in recipes}
        self.available: dict[str, Available] = {}
        self._cache = cache
        self._library = library
        self._reserving = reserving
        self._record = record
        self._copying = asyncio.Lock()
        self._recorded: dict[str, str] = {}
        with contextlib.suppress(FileNotFoundError, DamagedError, NewerFormatError):
            self._recorded = _Disks.read(record).digests
        for name in self.recipes:
            self.look_for(name)

    @property
    def digests(self) -> set[str]:
        return {each.template.digest for each in self.available.values()}

    @property
    def copying(self) -> bool:
        """Whether the library may have a file that no template names yet."""
        return self._copying.locked()

    def look_for(self, name: str) -> Available | None:
        """Finds a recipe's disk. The cache comes first, since it may have a newer build."""
        recipe = self.recipes[name]
        cached = find_template(self._cache, recipe)
        digest = cached.digest if cached else self._recorded.get(part_name(recipe.part), "")
        self.available.pop(name, None)
        if self._library.has_file(digest):
            disk = self._library.file(digest)
            self._library.trust(digest)
        elif cached:
            disk = cached.path
        else:
            return None
        with contextlib.suppress(FileNotFoundError):
            self.available[name] = Available(
                template_of(recipe, digest),
                disk,
                sparse.allocated_bytes(disk),
                min((cached.path if cached else disk).stat().st_mtime, time.time()),
            )
        return self.available.get(name)

    def forget_vanished(self) -> None:
        """Looks again for each disk that is no longer where it was. The cache may be emptied."""
        for name in [name for name, found in self.available.items() if not found.disk.exists()]:
            self.look_for(name)

    async def fetch(self, digest: str) -> None:
        """Brings a template into the library, if it is one of these."""
        for name, found in list(self.available.items()):
            if found.template.digest == digest and not self._is_kept(name, found.template):
                async with self._copying:
                    await self._keep(name, found)

    def _is_kept(self, name: str, template: Template) -> bool:
        return (
            self._recorded.get(part_name(self.recipes[name].part)) == template.disk
            and template.digest in self._library.templates
            and self._library.has_file(template.disk)
        )

    async def _keep(self, name: str, found: Available) -> None:
        library, template = self._library, found.template
        if not library.has_file(template.disk):
            try:
                async with self._reserving(found.size_bytes, f"copy the {name} template"):
                    await in_thread(library.add_file, found.disk, template.disk)
            except FileNotFoundError:
                self.look_for(name)
                message = f"the {name} template has gone from the worker's cache; try again"
                raise ServiceError(Reason.UNAVAILABLE, message) from None
        library.add_template(template)
        digests = {
            part_name(self.recipes[name].part): each.template.disk
            for name, each in self.available.items()
        }
        _Disks(digests=digests).write(self._record)
        self._recorded = digests
