"""What the calls that run something share: a command, a call in a shell, or a cell."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from sandmesh.v1.processes_pb2 import OutputEvent, Process
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_common.rpc import ATTACHMENT_KEY, Context, read_metadata
from sandmesh_worker.guest.record import digest
from sandmesh_worker.sandbox import commands
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.storage.records import State


class RunRequest(Protocol):
    """The fields that every such request has."""

    request_id: str
    offset: int
    detach: bool


def attachment_of(context: Context) -> Attachment:
    attachment = Attachment()
    read_metadata(context, ATTACHMENT_KEY, attachment)
    return attachment


async def start_once(
    sandbox: Sandbox, attachment: Attachment, request: RunRequest, process: Process
) -> Process:
    """Starts a checked process, or finds the one that this request has already started."""
    key = _start_key(attachment, request.request_id, process)
    process.id = new_id("prc")
    if not request.offset:
        return await commands.start(sandbox, process, key)
    if repeat := commands.find_repeat(sandbox, key):
        return repeat
    if sandbox.record.state is not State.RUNNING:
        # It may have moved, and run elsewhere.
        raise sandbox.wrong_state()
    message = "offset must be 0, since this request_id has started nothing here"
    raise ServiceError(Reason.OUT_OF_RANGE, message, field="offset")


async def run(
    sandbox: Sandbox, attachment: Attachment, request: RunRequest, process: Process
) -> AsyncGenerator[OutputEvent, None]:
    """Starts a checked process once, and yields `started`, its output and its outcome."""
    started = await start_once(sandbox, attachment, request, process)
    if request.detach:
        yield OutputEvent(started=started)
        return
    # Before the first event, after which the gateway could no longer wake the sandbox.
    async with aclosing(open_output(sandbox, started.id, request.offset, follow=True)) as events:
        yield OutputEvent(started=started)
        async for event in events:
            yield event


def open_output(
    sandbox: Sandbox, process_id: str, offset: int, *, follow: bool
) -> AsyncGenerator[OutputEvent, None]:
    """Opens a process's output, or raises at once."""
    waits = follow and not sandbox.processes.require(process_id).ended
    if waits and sandbox.record.state is not State.RUNNING:
        # To wait for a command is to use its sandbox, so the gateway asks for a wake.
        raise sandbox.wrong_state()
    return sandbox.processes.read_output(process_id, offset, follow)


def _start_key(attachment: Attachment, request_id: str, process: Process) -> StartKey:
    """Identifies a request. The sandbox is part of it, since a fork copies its parent's keys."""
    fields.check_text(request_id, fields.MAX_REQUEST_ID_LENGTH, "request_id")
    owner = (attachment.sandbox_id, attachment.subject, request_id or new_id("req"))
    request = digest("\0".join(owner).encode())
    asked = process.SerializeToString(deterministic=True)
    return StartKey(request=request, fingerprint=digest(request + asked))
