"""Reads a build's log as E2B's entries, which clients count where the native API counts bytes."""

import contextlib
import json
import re
from datetime import UTC, datetime

from sandmesh.v1.templates_pb2 import BuildLogEvent
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits, views
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.e2b.templates.dockerfile import step_at
from sandmesh_gateway.lru import LruCache

_MOST = limits.MAX_LOG_ENTRY_BYTES
_ENTRY = re.compile(rb"[^\n]{0,%d}+\n|[^\n]{%d}" % (_MOST - 1, _MOST))
_LINE = re.compile(r"Dockerfile line (\d{1,9}): ")
_SCRIPT = re.compile(r'==> RUN \["/bin/sh", "-c", "# ([^\\]*)')
_COMMAND = re.compile(r'==> RUN \["/bin/bash", "-l", "-c", (".*")\]')

# Where each build's last read ended, in entries and in bytes, so that a poll reads only the rest.
_positions: LruCache[str, tuple[int, int]] = LruCache(limits.MAX_FOLLOWED_LOGS)


class _FullError(Exception):
    """Ends the stream once an answer has all that it may."""


async def read(native: NativeClient, build_id: str, first: int, count: int) -> list[views.Json]:
    """The entries from `first` on that have been logged so far."""
    known = _positions.get(build_id)
    index, offset = known if known and known[0] <= first else (0, 0)
    lines, rest, room = list[bytes](), b"", limits.MAX_LOG_PAGE_BYTES

    async def take(event: BuildLogEvent) -> None:
        nonlocal index, offset, rest, room
        data, position = rest + event.chunk.data, 0
        while entry := _ENTRY.match(data, position):
            index, offset, position = index + 1, offset + len(entry[0]), entry.end()
            if index > first:
                lines.append(entry[0])
                room -= len(entry[0])
                if len(lines) == count or room <= 0:
                    raise _FullError
        rest = data[position:]

    try:
        await native.stream("ReadBuildLog", take, build_id=build_id, offset=offset, follow=False)
    except _FullError:
        pass
    except ServiceError as error:
        # The log is on the build's worker. The build's status must be told without it.
        if error.reason not in (Reason.UNAVAILABLE, Reason.WORKER_LOST):
            raise
    _positions.put(build_id, (index, offset))
    # The native log has no times.
    now = datetime.now(UTC).isoformat()
    return [{"timestamp": now, "level": "info", "message": _message(line)} for line in lines]


def in_steps(text: str) -> str:
    """Names steps where a native message names lines of the Dockerfile."""
    return _LINE.sub(lambda line: f"step {step_at(int(line[1]))}: ", text)


def failed_step(error: ServiceError) -> str:
    if line := _LINE.match(error.message):
        return step_at(int(line[1]))
    return "finalize" if error.reason is Reason.START_FAILED else "base"


def _message(line: bytes) -> str:
    text = line.decode(errors="replace").rstrip("\r\n")
    if script := _SCRIPT.match(text):
        return f"==> {script[1]}"
    if command := _COMMAND.fullmatch(text):
        with contextlib.suppress(ValueError):
            return f"==> RUN {json.loads(command[1])}"
    return in_steps(text) if text.startswith("The build failed: ") else text
