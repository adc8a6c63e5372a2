"""Finds this release's kernel, initramfs, agent and `base`, and keeps them in the library.

The worker records which files the release's recipe gave, so it starts with an empty cache.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from sandmesh_common.settings.guest import GuestSettings
from sandmesh_guest.assets import Asset, BootAssets, ensure_assets, find_assets, recipe_digest
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError
from sandmesh_worker.storage.assets import AssetLibrary

_FILES = ("kernel", "initramfs", "agent_disk", "base")


class _Resolved(Document):
    """The digests of the files that a recipe gave, and the defaults of its `base`."""

    recipe: str
    files: dict[str, str]
    user: str
    cwd: str
    env: dict[str, str]


def resolve_assets(
    settings: GuestSettings, library: AssetLibrary, record: Path, progress: Callable[[str], None]
) -> BootAssets:
    """Returns the assets, as files of the library. Builds them only if they are nowhere. Blocks.

    The cache comes first, since a part may have been built again from newer packages.
    """
    cache, kernel = settings.cache, settings.guest_kernel
    recipe, recorded = recipe_digest(kernel=kernel), _read(record)
    assets = find_assets(cache, kernel=kernel)
    usable = recorded and recorded.recipe == recipe
    if not assets and recorded and usable and all(map(library.has_file, recorded.files.values())):
        return _in_library(recorded, library)
    assets = assets or ensure_assets(cache, kernel=kernel, progress=progress)
    files: dict[str, Asset] = {name: getattr(assets, name) for name in _FILES}
    resolved = _Resolved(
        recipe=recipe,
        files={name: library.add_file(file.path, file.digest) for name, file in files.items()},
        user=assets.user,
        cwd=assets.cwd,
        env=dict(assets.env),
    )
    if resolved != recorded:
        resolved.write(record)
    return _in_library(resolved, library)


def _read(record: Path) -> _Resolved | None:
    with contextlib.suppress(FileNotFoundError, DamagedError, NewerFormatError):
        return _Resolved.read(record)
    return None


def _in_library(resolved: _Resolved, library: AssetLibrary) -> BootAssets:
    files = {name: Asset(library.file(digest), digest) for name, digest in resolved.files.items()}
    return BootAssets(**files, user=resolved.user, cwd=resolved.cwd, env=resolved.env)
