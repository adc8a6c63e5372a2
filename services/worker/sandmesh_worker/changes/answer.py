"""Talks to the program that compares, and checks what it says.

Its VM has parsed a hostile filesystem, so it is trusted no more than the sandbox is.
"""

import stat
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from google.protobuf.message import DecodeError, Message

from sandmesh.v1.changes_pb2 import Change, ListChangesResponse
from sandmesh.v1.files_pb2 import FileInfo
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.changes.limits import LENGTH
from sandmesh_guest.v1.comparison_pb2 import Finding, Job, Ranges
from sandmesh_worker.changes import limits
from sandmesh_worker.guest.faults import printable
from sandmesh_worker.guest.file_types import FILE_TYPES
from sandmesh_worker.guest.streams import Stream

_ASPECTS = {name.removeprefix("ASPECT_").lower(): value for name, value in Change.Aspect.items()}


async def converse(
    stream: Stream, job: Job, find_ranges: Callable[[], Awaitable[list[int]]]
) -> ListChangesResponse:
    """Has the job done. An answer that does not say where it ends is an error."""
    await _send(stream, job)
    if not (await _receive(stream)).mounted:
        raise _malformed()
    await _send(stream, Ranges(edges=await find_ranges()))
    found: list[tuple[bytes, Change]] = []
    size = 0
    while not (finding := await _receive(stream)).HasField("end"):
        change = _checked(finding.difference)
        # With room for what frames it in the answer.
        size += change.ByteSize() + 8
        if len(found) == job.limit or size > limits.MAX_ANSWER_BYTES:
            break
        found.append((finding.difference.path.replace(b"/", b"\0"), change))
    found.sort(key=lambda pair: pair[0])
    truncated = finding.end.truncated or not finding.HasField("end")
    return ListChangesResponse(changes=[change for _, change in found], truncated=truncated)


def _checked(found: Finding.Difference) -> Change:
    path, mode = found.path, found.new_mode or found.old_mode
    names = path.split(b"/")[1:] if path != b"/" else []
    plain = path.startswith(b"/") and b"\0" not in path and not {b"", b".", b".."} & set(names)
    known = len(found.aspects) <= len(_ASPECTS) and _ASPECTS.keys() >= set(found.aspects)
    if not (plain and known and mode and found.size >= 0):
        raise _malformed()
    kind = Change.KIND_MODIFIED if found.old_mode else Change.KIND_ADDED
    text = path.decode(errors="replace")
    return Change(
        path=text,
        escaped_path="" if text.encode() == path else quote(path),
        kind=kind if found.new_mode else Change.KIND_DELETED,
        type=FILE_TYPES.get(stat.S_IFMT(mode & 0xFFFF), FileInfo.TYPE_UNSPECIFIED),
        size=found.size,
        aspects=[_ASPECTS[name] for name in found.aspects],
        diff=found.diff,
        note=printable(found.note[: limits.MAX_NOTE_LENGTH]),
    )


async def _send(stream: Stream, message: Message) -> None:
    encoded = message.SerializeToString()
    await stream.write(LENGTH.pack(len(encoded)) + encoded)


async def _receive(stream: Stream) -> Finding:
    (length,) = LENGTH.unpack(await _read(stream, LENGTH.size))
    if length > limits.MAX_FINDING_BYTES:
        raise _malformed()
    try:
        finding = Finding.FromString(await _read(stream, length))
    except DecodeError:
        raise _malformed() from None
    if finding.HasField("damage"):
        cause = printable(finding.damage[: limits.MAX_NOTE_LENGTH])
        raise ServiceError(
            Reason.FILE_ERROR,
            f"the disk is too damaged to compare: {cause}; exclude that path, if there is one, or"
            " take the whole sandbox to be changed",
        )
    return finding


async def _read(stream: Stream, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (piece := await stream.read(length - len(data))):
            message = "the comparison ended early, perhaps for lack of memory; ask for fewer paths"
            raise ServiceError(Reason.GUEST_FAILED, message)
        data += piece
    return bytes(data)


def _malformed() -> ServiceError:
    return ServiceError(Reason.GUEST_FAILED, "the VM that compared the disks answered nonsense")
