"""Where a stack keeps its things."""

import hashlib
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from sandmesh_common.errors import StartupError

PREFIX = "SANDMESH_"
# A socket's whole path has 107 bytes.
MAX_RUN_FOLDER_BYTES = 64


class StackSettings(BaseSettings):
    """What every service reads. The groups build on it, since most code also needs a folder."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        # A list in a variable has commas, and is not JSON.
        enable_decoding=False,
        str_strip_whitespace=True,
        validate_default=False,
        # A value may be a secret.
        hide_input_in_errors=True,
        # A process builds the validator of only the class that it loads.
        defer_build=True,
    )

    home: Path = Field(
        Path("/var/lib/sandmesh"), description="State: databases, keys, disks and snapshots."
    )
    cache: Path = Field(Path("/var/cache/sandmesh"), description="Assets that can be rebuilt.")
    run_folder: Path = Field(
        Path("/run/sandmesh"),
        description="Sockets, and what else ends with a boot. All stacks of a machine that run "
        "VMs must have the same.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe event that services log."
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """A constructor reads only its arguments. `loading` supplies the variables and the file."""
        return (init_settings,)

    @field_validator("home", "cache", "run_folder")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @field_validator("run_folder")
    @classmethod
    def _short(cls, path: Path) -> Path:
        if len(bytes(path)) > MAX_RUN_FOLDER_BYTES:
            raise ValueError(f"must be at most {MAX_RUN_FOLDER_BYTES} bytes, as it holds sockets")
        return path

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.strip().lower() if isinstance(level, str) else level

    @property
    def stack_id(self) -> str:
        """Eight hex digits that keep this stack's host-wide names apart from another's."""
        return hashlib.sha256(bytes(self.home)).hexdigest()[:8]

    @property
    def run_dir(self) -> Path:
        """What ends with a boot. Not under `home`, since a socket's path must be short."""
        return self.run_folder / self.stack_id

    def make_run_dir(self, name: str, *, mode: int) -> Path:
        """Makes a folder under `run_dir`, below parents that an unprivileged child can cross."""
        folder = self.run_dir / name
        for path, path_mode in (
            (self.run_dir.parent, 0o711),
            (self.run_dir, 0o711),
            (folder, mode),
        ):
            try:
                path.mkdir(mode=path_mode, parents=True, exist_ok=True)
                # A pod's volume is root's, and already as open as it should be.
                if path != self.run_folder or path.stat().st_uid == os.geteuid():
                    path.chmod(path_mode)
            except OSError as error:
                raise StartupError(
                    f"SANDMESH_RUN_FOLDER: cannot make {path}: {error.strerror}"
                ) from None
        return folder

    def make_state_dir(self, service: str) -> Path:
        """Makes the folder under `home` that belongs to one service."""
        folder = self.home / service
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder
