"""Confines a job, such as a migration, that root runs on a `sandmesh up` service's files.

The service may have left anything there, and must be able to open what the job writes.
"""

import os
from pathlib import Path
from typing import TypeVar

from sandmesh_common.confinement.ownership import hand_over, service_folder_on
from sandmesh_common.confinement.view import Confinement, confine
from sandmesh_common.errors import StartupError
from sandmesh_common.keyring import Keys
from sandmesh_common.settings.database import DatabaseSettings

S = TypeVar("S", bound=DatabaseSettings)


def confine_to_file(path: Path) -> Path:
    """Becomes the service whose folder holds `path`, if one does. Returns the path to use."""
    if os.geteuid() or not (found := service_folder_on(path)):
        return path
    folder, rest = found
    _become_owner(folder, folder)
    return folder / rest


def confine_to_database(settings: S, service: str) -> S:
    """Becomes the service that owns the SQLite file, if one does. Returns the settings to use."""
    folder = settings.home / service
    if not _is_root_in_a_services_folder(settings, service):
        return settings
    setting = f"{service}_key_file"
    key_file: Path | None = getattr(settings, setting)
    keys = None
    if key_file and (found := service_folder_on(key_file)):
        key_file = folder / found[1]
    elif key_file:
        # Root may be the only one who can read it. The copy is in this process's own /tmp.
        keys, key_file = Keys.read(key_file), Path("/tmp", key_file.name)
    _become_owner(folder, settings.home)
    if keys and key_file:
        keys.write(key_file)
    return settings.model_copy(update={setting: key_file})


def refuse_root(settings: DatabaseSettings, service: str) -> None:
    """Raises if root is about to open a SQLite file that an unprivileged service owns."""
    if _is_root_in_a_services_folder(settings, service):
        raise StartupError(
            f"{settings.home / service} belongs to a user of `sandmesh up`, and root does not open"
            " its database; use `sandmesh up`, or another SANDMESH_HOME"
        )


def _is_root_in_a_services_folder(settings: DatabaseSettings, service: str) -> bool:
    if os.geteuid() or settings.database_url:
        return False
    return service_folder_on(settings.home / service) is not None


def _become_owner(folder: Path, hidden: Path) -> None:
    uid = folder.stat().st_uid
    # Root may have restored a file there since the service last started.
    hand_over(folder, uid)
    confine(Confinement(uid=uid, writable={str(folder): str(folder)}, hidden=[str(hidden)]))
