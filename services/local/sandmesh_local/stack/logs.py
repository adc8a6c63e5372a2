"""Opens, rotates and reads the services' log files.

Services append straight to them, so that none depends on the supervisor living.
"""

import json
import os
from pathlib import Path
from typing import BinaryIO

from sandmesh_common.files import write_atomically
from sandmesh_local.limits import LOG_TAIL_BYTES, MAX_LOG_BYTES, MAX_MESSAGE_CHARACTERS


def open_log(path: Path) -> BinaryIO:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def log_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def rotate(path: Path, limit: int = MAX_LOG_BYTES) -> None:
    """Moves the end of a full log to `NAME.1`. The file stays, since its writer has it open."""
    size = log_size(path)
    if size <= limit:
        return
    with path.open("r+b") as log:
        log.seek(size - limit)
        newest = log.read(limit + LOG_TAIL_BYTES)[-limit:]
        # At once, to lose as little as possible, and to free space for the copy.
        log.truncate(0)
    write_atomically(path.with_name(f"{path.name}.1"), newest, durable=False)


def last_message(path: Path, since: int) -> str:
    """The last line written after offset `since`. Of a logged exception, only its cause."""
    size = log_size(path)
    if size == 0:
        return ""
    with path.open("rb") as log:
        log.seek(max(since if since <= size else 0, size - LOG_TAIL_BYTES))
        lines = log.read(LOG_TAIL_BYTES).decode(errors="replace").strip().splitlines()
    cause = _cause(lines[-1])[:MAX_MESSAGE_CHARACTERS] if lines else ""
    # JSON can spell half of a surrogate pair, which cannot be written out again.
    return cause.encode(errors="replace").decode()


def _cause(line: str) -> str:
    try:
        event = json.loads(line)
        text = str(event.get("exception") or event["event"])
    except (ValueError, AttributeError, KeyError, RecursionError):
        return line
    # An exception group is drawn in a frame.
    lines = [bare for framed in text.splitlines() if (bare := framed.strip(" |+-"))]
    return lines[-1] if lines else line
