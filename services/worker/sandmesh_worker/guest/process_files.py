"""The folder of a sandbox's processes: loading it, and copying it into a snapshot."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.record import SUFFIX, Record
from sandmesh_worker.guest.tombstones import Tombstones
from sandmesh_worker.storage import log_files

_FIRST_VALUE_TIME = "first_value_time"


def load_records(folder: Path) -> list[Record]:
    """Loads the records that are whole, and removes the files of the others."""
    names = os.listdir(folder)
    starts = defaultdict(list)
    for name in names:
        match name.split("."):
            case [process_id, start, "log"] if start.isdecimal():
                starts[process_id].append(int(start))
    found = (Record(folder, name.removesuffix(SUFFIX)) for name in names if name.endswith(SUFFIX))
    records = {record.id: record for record in found if record.load(starts[record.id])}
    for name in names:
        if name.startswith("prc_") and name.partition(".")[0] not in records:
            (folder / name).unlink()
    return [*records.values()]


def load_first_value_time(folder: Path) -> float | None:
    """Loads what `export` was given. If that is damaged, it may have been any time."""
    try:
        return float((folder / _FIRST_VALUE_TIME).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return 0


async def export(
    folder: Path,
    records: Iterable[Record],
    tombstones: Tombstones,
    first_value_time: float | None,
    target: Path,
) -> None:
    """Puts everything into `target` as it is at this call. Evict nothing meanwhile."""
    final: list[str] = []
    contents: dict[str, bytes] = {}
    sizes: dict[Path, int] = {}
    if first_value_time is not None:
        contents[_FIRST_VALUE_TIME] = repr(first_value_time).encode()
    for record in records:
        segments = record.log.segments
        if record.final:
            final.append(record.path.name)
        else:
            contents[record.path.name] = record.content()
            sizes |= {last.path: last.file_bytes for last in segments[-1:]}
        final += (each.path.name for each in (segments if record.final else segments[:-1]))

    def write() -> None:
        sizes.update((path, path.stat().st_size) for path in tombstones.files())
        log_files.save(folder, final, contents, sizes, target)

    await in_thread(write)
