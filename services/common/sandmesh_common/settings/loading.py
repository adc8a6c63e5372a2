"""Loads settings with pydantic-settings: `SANDMESH_*` variables over one TOML file over defaults.

The key `egress_dns` in the file is the variable `SANDMESH_EGRESS_DNS`.
"""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, InitSettingsSource

from sandmesh._text import decode_saved
from sandmesh._toml import parse_toml
from sandmesh_common.errors import StartupError
from sandmesh_common.settings.base import PREFIX, StackSettings
from sandmesh_common.settings.services import Settings

FILE_NAME = "sandmesh.toml"
# The client's variables that are spelt much like a setting.
_LOOKALIKES = ("data_url",)

S = TypeVar("S", bound=StackSettings)


def load_settings(environment: Mapping[str, str] = os.environ, *, file: bool = True) -> Settings:
    """Loads every service's settings."""
    return load_declared(Settings, environment, file=file)


def load_declared(
    kind: type[S], environment: Mapping[str, str] = os.environ, *, file: bool = True
) -> S:
    """Loads the settings that `kind` declares. Raises `StartupError`, which names the bad one.

    Other services' settings are ignored, so that one file or ConfigMap can serve them all.
    """
    variables = EnvSettingsSource(kind)
    variables.env_vars = {
        name.lower(): bare(value)
        for name, value in environment.items()
        if name.isupper() and bare(value)
    }
    path = settings_file(environment) if file else None
    table = _read_file(path) if path else {}
    keys = InitSettingsSource(kind, {n: v for n, v in table.items() if n in kind.model_fields})
    try:
        return kind(_build_sources=((variables, keys), {}))  # type: ignore[call-arg]
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise StartupError(f"the settings disagree: {cause}") from None
        name = str(problem["loc"][0])
        where = PREFIX + name.upper() if name in variables() else f"{name!r} in {path}"
        raise StartupError(f"{where}: {cause}") from None
    except (OSError, RuntimeError) as error:
        raise StartupError(f"a path in the settings cannot be used: {error}") from None


def bare(variable: str) -> str:
    """A variable that is filled from a file has that file's byte order mark and line end."""
    return variable.removeprefix("\ufeff").strip()


def settings_file(environment: Mapping[str, str] = os.environ) -> Path | None:
    """The file that `SANDMESH_CONFIG` names, or else the one in the home, if there is one."""
    if named := environment.get(PREFIX + "CONFIG", "").strip():
        return Path(os.path.expanduser(named)).absolute()
    home = environment.get(PREFIX + "HOME", "").strip() or Settings.model_fields["home"].default
    path = Path(os.path.expanduser(home)).absolute() / FILE_NAME
    return path if os.path.lexists(path) else None


def unknown_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Each variable that looks like a misspelt setting, and the setting.

    They are not errors, since the client and users' own scripts share the prefix.
    """
    names = (name.removeprefix(PREFIX).lower() for name in environment if name.startswith(PREFIX))
    return {
        PREFIX + name.upper(): PREFIX + nearest.upper()
        for name in names
        if name not in (*Settings.model_fields, *_LOOKALIKES)
        and (nearest := _nearest_setting(name))
    }


def _nearest_setting(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, cutoff=0.75)), None)


def _read_file(path: Path) -> dict[str, object]:
    """Reads the file's keys as the settings' names. One that no service declares is an error."""
    try:
        table = parse_toml(decode_saved(path.read_bytes()))
    except OSError as error:
        raise StartupError(f"cannot read the settings file {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from None
    settings: dict[str, object] = {}
    for key, value in _flatten(table):
        name = key.lower().replace("-", "_").removeprefix(PREFIX.lower())
        if name not in Settings.model_fields:
            hint = f"; did you mean {nearest!r}?" if (nearest := _nearest_setting(name)) else ""
            raise StartupError(f"{key!r} in {path}: no such setting{hint}")
        if name in settings:
            raise StartupError(f"{path} gives {name!r} twice, in different spellings")
        kind = Settings.model_fields[name].annotation
        # Validation would read `true` as the number 1.
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise StartupError(f"{key!r} in {path}: this setting is not true or false")
        if isinstance(value, str):
            value = value.strip()
            if value and Path in (kind, *get_args(kind)):
                # The file means the same from any working directory.
                value = path.parent / os.path.expanduser(value)
        settings[name] = value
    # As with a variable, empty means the default.
    return {name: value for name, value in settings.items() if value != ""}


def _flatten(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Reads `dns` under `[egress]` as `egress_dns`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key.strip()}_")
        else:
            yield prefix + key.strip(), value
