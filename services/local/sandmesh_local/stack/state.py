"""The status files that the supervisor and `up` publish.

Anyone may read them, so they hold no secret and no log text.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.settings.base import StackSettings


class ProcessState(BaseModel):
    """The health and restarts of one service, or of the supervisor."""

    name: str
    pid: int | None = None
    healthy: bool = False
    restarts: int = 0
    # How it last ended. Empty once it is healthy again.
    problem: str = ""
    # It ended by saying that the host or a setting is wrong, and `problem` is what it said.
    misconfigured: bool = False
    # Where in its log the last process that ended began to write.
    log_offset: int = 0


class StackState(BaseModel):
    """The content of `status.json`."""

    version: Literal[1] = 1
    url: str
    data_url: str
    supervisor: ProcessState
    services: list[ProcessState]
    stopping: bool = False


class DriverChoice(BaseModel):
    """What the worker reported to the last `up`."""

    name: str
    version: str
    isolation: str
    reason: str


def read_state(settings: StackSettings) -> StackState | None:
    path = _state_path(settings)
    try:
        return StackState.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise StartupError(
            f"{path} is from another version of Sandmesh; run that version's `sandmesh down`"
        ) from None


def write_state(settings: StackSettings, state: StackState) -> None:
    _publish(_state_path(settings), state)


def read_driver(settings: StackSettings) -> DriverChoice | None:
    try:
        return DriverChoice.model_validate_json(_driver_path(settings).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def write_driver(settings: StackSettings, driver: DriverChoice) -> None:
    _publish(_driver_path(settings), driver)


def _publish(path: Path, model: BaseModel) -> None:
    write_atomically(path, model.model_dump_json().encode(), mode=0o644, durable=False)


def _state_path(settings: StackSettings) -> Path:
    return settings.run_dir / "status.json"


def _driver_path(settings: StackSettings) -> Path:
    return settings.run_dir / "driver.json"
