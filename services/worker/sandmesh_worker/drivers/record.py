"""Reads and writes the record with which a later worker adopts a VM."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from sandmesh_common.files import write_atomically
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.drivers.pages import Region
from sandmesh_worker.drivers.process import Identity

FORMAT = 2
FILE_NAME = "record.json"


@dataclass(frozen=True)
class Record:
    """A VM's process, memory layout and VMM. It is written once the VM has fully started."""

    driver: str
    process: Identity
    restored: bool
    # Found at the start, so that a save relies on nothing that the VMM says later.
    regions: list[Region]
    # The digest of its own VMM. Format 1 had none.
    vmm: str


def write_record(folder: Path, record: Record) -> None:
    # Not durable: no VM survives what would lose it.
    content = json.dumps({"format": FORMAT, **asdict(record)})
    write_atomically(folder / FILE_NAME, content.encode(), durable=False)


def read_record(folder: Path) -> Record | None:
    """Reads a VM's record. `None` if it never finished starting, or a power loss cut it short."""
    try:
        fields = json.loads((folder / FILE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if fields["format"] > FORMAT:
        raise DriverError(f"VM {folder.name} was started by a newer Sandmesh; upgrade this one")
    return Record(
        fields["driver"],
        Identity(**fields["process"]),
        fields["restored"],
        [Region(**region) for region in fields["regions"]],
        fields.get("vmm", ""),
    )
