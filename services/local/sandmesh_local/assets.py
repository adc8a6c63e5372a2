"""Fills the cache of guest assets. `python -m sandmesh_local.assets` does only that.

With `--templates`, it also builds every built-in template.
"""

import contextlib
import sys
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.rpc import Service
from sandmesh_common.settings import load_declared
from sandmesh_common.settings.guest import GuestSettings
from sandmesh_guest.assets import AssetError, ensure_assets, ensure_templates, recipe_digest
from sandmesh_local.terminal import say


def fill_cache(settings: GuestSettings, *, templates: bool = False) -> None:
    try:
        ensure_assets(settings.cache, kernel=settings.guest_kernel, progress=say)
        if templates:
            ensure_templates(settings.cache, say)
    except AssetError as error:
        raise StartupError(str(error)) from None


def prepare_assets(settings: GuestSettings) -> None:
    """Builds what the worker will need, here where the user sees the progress."""
    if not home_has_assets(settings):
        fill_cache(settings)
        with contextlib.suppress(OSError):
            recipe = recipe_digest(kernel=settings.guest_kernel)
            write_atomically(_recipe_path(settings), recipe.encode())
    elif any((settings.cache / "guest").glob("[!.]*")):
        # Deleting one part is how a user asks for it to be built from current packages.
        try:
            fill_cache(settings)
        except StartupError as error:
            say(f"Warning: {error}. Going on with the guest that the home has.")


def home_has_assets(settings: GuestSettings) -> bool:
    """Whether the last start had the same assets, of which the worker keeps copies.

    Only a hint, since the worker's folder may not be mounted yet. The worker builds what it lacks.
    """
    try:
        return (
            _recipe_path(settings).read_bytes()
            == recipe_digest(kernel=settings.guest_kernel).encode()
        )
    except (OSError, AssetError):
        return False


def _recipe_path(settings: GuestSettings) -> Path:
    return settings.home / Service.LOCAL / "assets-recipe"


if __name__ == "__main__":
    try:
        fill_cache(load_declared(GuestSettings), templates="--templates" in sys.argv[1:])
    except StartupError as error:
        sys.exit(f"sandmesh: {error}")
