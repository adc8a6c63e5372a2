"""A stack's own files: its lock, its logs, and the settings that it was started with."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.rpc import Service
from sandmesh_common.settings import PREFIX, Settings, load_settings, settings_file
from sandmesh_common.settings.base import StackSettings
from sandmesh_local.terminal import say

# A shell opened with `su` or by cron lacks these, and `nft` and `mke2fs` are in them.
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def locate_stack() -> Settings:
    """Loads the settings or, if they are invalid, only the home.

    A mistake in a setting must not keep a stack from being found and stopped.
    """
    try:
        return load_settings()
    except StartupError:
        return load_settings({PREFIX + "HOME": os.environ.get(PREFIX + "HOME", "")}, file=False)


def search_path() -> str:
    """`PATH` without entries that depend on the working directory, and with the system's."""
    folders = [f for f in os.environ.get("PATH", "").split(os.pathsep) if os.path.isabs(f)]
    return os.pathsep.join(dict.fromkeys([*folders, *_SYSTEM_FOLDERS]))


def log_path(settings: StackSettings, name: str) -> Path:
    return settings.home / "logs" / f"{name}.log"


def private_folder(settings: StackSettings, service: Service) -> Path:
    """Holds `run`, in which an unprivileged service writes, and `copies`, which it reads."""
    return settings.run_dir / "services" / service


@contextlib.contextmanager
def command_lock(settings: StackSettings) -> Iterator[None]:
    """Makes the home, and lets one `up` or `down` at a time act on it."""
    try:
        if not settings.home.exists():
            settings.home.mkdir(parents=True, exist_ok=True)
            # Its user can reach the profile by name. Each folder inside is its owner's alone.
            settings.home.chmod(0o711)
        settings.make_state_dir("logs")
        lock = (settings.make_state_dir(Service.LOCAL) / "lock").open("a")
    except OSError as error:
        raise StartupError(
            f"cannot write in {settings.home}: {error.strerror}; choose another SANDMESH_HOME"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another `sandmesh up` or `sandmesh down` to finish")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def freeze_settings(settings: Settings) -> None:
    """Records the settings for as long as the stack runs.

    A restarted service must agree with its peers, whatever has been edited since, and `down` must
    work from a shell that knows only the home.
    """
    folder = settings.make_run_dir(Service.LOCAL, mode=0o700)
    source = settings_file()
    write_atomically(folder / "sandmesh.toml", source.read_bytes() if source else b"")
    variables = {PREFIX + "CONFIG": str(folder / "sandmesh.toml")}
    for name, value in settings:
        variable = PREFIX + name.upper()
        if isinstance(value, Path):
            # Already absolute, which matters because services start in `/`.
            variables[variable] = str(value)
        elif variable in os.environ:
            variables[variable] = os.environ[variable]
    write_atomically(_variables_path(settings), json.dumps(variables).encode())


def frozen_settings(settings: StackSettings) -> Settings | None:
    """What `freeze_settings` recorded, if this version can read it."""
    try:
        return load_settings(json.loads(_variables_path(settings).read_bytes()))
    except (FileNotFoundError, StartupError):
        return None


def service_environment(settings: StackSettings) -> dict[str, str]:
    """This process's environment, with the frozen settings in place of its own."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    frozen: dict[str, str] = json.loads(_variables_path(settings).read_bytes())
    return inherited | frozen | {"PATH": search_path()}


def _variables_path(settings: StackSettings) -> Path:
    return settings.run_dir / Service.LOCAL / "variables.json"
