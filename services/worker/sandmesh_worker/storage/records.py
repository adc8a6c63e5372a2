"""What a worker writes down, so that the next one can carry on."""

from enum import StrEnum
from pathlib import Path

from pydantic import Field

from sandmesh_common.errors import StartupError
from sandmesh_common.ids import new_id
from sandmesh_worker.documents import Document, Value
from sandmesh_worker.storage.assets import Build

RECORD_NAME = "record.json"


class State(StrEnum):
    """Named as in `sandmesh.v1.State`. A sandbox that has yet to run has no record on disk."""

    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    SUSPENDED = "suspended"
    FAILED = "failed"


class Housing(Value):
    """A sandbox's VM, and what its memory is a difference over."""

    vm_id: str
    slot: int
    build: Build
    base_id: str | None
    # The unpacked snapshot that the VM maps, if it does not map the base itself.
    snapshot_id: str | None


class Stored(Value):
    id: str
    size_bytes: int
    store_id: str = ""
    compatibility: str = ""


class SandboxRecord(Document):
    id: str
    generation: int = 0
    sequence: int = 0
    # Written before the VM is made to match it, except for a pause and a suspend.
    state: State = State.PENDING
    # A serialised `google.rpc.Status`.
    failure: bytes = b""
    has_run: bool = False
    has_disk: bool = False
    template: str = ""
    env: dict[str, str] = Field(default_factory=dict)
    placeholders: dict[str, str] = Field(default_factory=dict)
    housing: Housing | None = None
    suspended_in: Stored | None = None
    # Opens that snapshot in a shared store.
    snapshot_key: bytes = Field(default=b"", repr=False)


class WorkerRecord(Document):
    id: str
    # How many workers have started in this folder. It leads every observation's version.
    epoch: int

    @classmethod
    def advance(cls, path: Path, certified_id: str = "") -> "WorkerRecord":
        """In a fleet, the id comes from the node's key."""
        last = cls.read(path) if path.exists() else cls(id=certified_id or new_id("wrk"), epoch=0)
        if certified_id and last.id != certified_id:
            raise StartupError(
                f"{path.parent} belongs to {last.id}, and its node.key does not; restore that key,"
                " or give this node an empty SANDMESH_HOME"
            )
        record = cls(id=last.id, epoch=last.epoch + 1)
        record.write(path)
        return record
