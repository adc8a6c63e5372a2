"""Fills the cache of guest assets. `python -m sandmesh_local.assets` does only that."""

import sys

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import load_declared
from sandmesh_common.settings.guest import GuestSettings
from sandmesh_guest.assets import AssetError, ensure_assets
from sandmesh_local.terminal import say


def prepare_assets(settings: GuestSettings) -> None:
    try:
        ensure_assets(settings.cache, kernel=settings.guest_kernel, progress=say)
    except AssetError as error:
        raise StartupError(str(error)) from None


if __name__ == "__main__":
    try:
        prepare_assets(load_declared(GuestSettings))
    except StartupError as error:
        sys.exit(f"sandmesh: {error}")
