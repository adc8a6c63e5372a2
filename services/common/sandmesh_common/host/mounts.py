"""Reads this process's mount table."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    """One entry of /proc/self/mountinfo."""

    # The folder of its filesystem that it shows.
    root: str
    point: Path
    shared: bool
    kind: str
    device: int = 0


def read_mounts() -> list[Mount]:
    return parse_mounts(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))


def parse_mounts(table: str) -> list[Mount]:
    """The mounts that no later one hides, given the text of /proc/self/mountinfo."""
    mounts: dict[Path, Mount] = {}
    for line in table.splitlines():
        head, _, tail = line.partition(" - ")
        _, _, numbers, root, escaped, _, *tags = head.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        shared = any(tag.startswith("shared:") for tag in tags)
        device = os.makedev(*map(int, numbers.split(":")))
        mounts[point] = Mount(root, point, shared, tail.split(" ")[0], device)
    return list(mounts.values())
