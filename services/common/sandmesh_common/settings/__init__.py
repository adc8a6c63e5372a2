"""Settings: a file for each group, `services` for who reads which, and `loading`."""

from sandmesh_common.settings.base import PREFIX
from sandmesh_common.settings.loading import (
    bare,
    load_declared,
    load_settings,
    settings_file,
    unknown_variables,
)
from sandmesh_common.settings.services import Settings

__all__ = [
    "PREFIX",
    "Settings",
    "bare",
    "load_declared",
    "load_settings",
    "settings_file",
    "unknown_variables",
]
