"""Moves content between a caller and the guest, and keeps its size and checksum."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator

from google.api.httpbody_pb2 import HttpBody
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import files_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.v1.file_operations_pb2 import FileReply
from sandmesh_worker.api.files import limits, requests, views
from sandmesh_worker.api.files.exchange import Exchange, malformed_reply
from sandmesh_worker.guest import limits as guest_limits

WriteRequest = pb.WriteFileRequest | pb.WriteArchiveRequest

_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_IN_ANY_REQUEST = {"session_id", "body", "size", "sha256", "finish"}


async def download(
    exchange: Exchange, reading: FileReply.Reading
) -> AsyncGenerator[pb.ReadEvent, None]:
    """Streams content from the guest, and checks it against the size that was announced."""
    promised = reading.size if reading.HasField("size") else None
    if reading.offset < 0 or reading.size < 0:
        raise malformed_reply()
    info = views.file_info(reading.entry)
    yield pb.ReadEvent(start=pb.ReadStart(file=info, offset=reading.offset, size=promised))
    digest, sent, held = hashlib.sha256(), 0, bytearray()
    while True:
        try:
            async with asyncio.timeout(guest_limits.HEARTBEAT_SECONDS):
                record = await exchange.receive()
        except TimeoutError:
            yield pb.ReadEvent(heartbeat=Empty())
            continue
        if not isinstance(record, FileReply):
            held += bytes(record)
        elif not record.done or promised not in (None, sent + len(held)):
            raise malformed_reply()
        if promised is not None and sent + len(held) > promised:
            raise malformed_reply()
        # Small records that have already arrived go out together.
        more = exchange.readable and not isinstance(record, FileReply)
        while len(held) >= (limits.CHUNK_BYTES if more else 1):
            data = bytes(memoryview(held)[: limits.CHUNK_BYTES])
            del held[: limits.CHUNK_BYTES]
            digest.update(data)
            sent += len(data)
            yield pb.ReadEvent(body=HttpBody(data=data), size=sent, sha256=digest.hexdigest())
        if isinstance(record, FileReply):
            yield pb.ReadEvent(end=Empty(), size=sent, sha256=digest.hexdigest())
            return


async def upload(
    exchange: Exchange, first: WriteRequest, rest: AsyncIterator[WriteRequest]
) -> AsyncGenerator[pb.WriteEvent, None]:
    """Streams content to the guest, and commits it only if its size and checksum match."""
    yield pb.WriteEvent(accepted=Empty())
    # Both at once: the guest may fail, as when its disk fills, while the caller is still sending.
    answer = asyncio.create_task(exchange.expect("written"))
    sending = asyncio.create_task(_send(exchange, first, rest))
    try:
        while not answer.done():
            waiting = [task for task in (answer, sending) if not task.done()]
            done, _ = await asyncio.wait(
                waiting, timeout=guest_limits.HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                yield pb.WriteEvent(heartbeat=Empty())
            elif not answer.done():
                sending.result()
        written = answer.result().written
        if not sending.done():
            raise malformed_reply()
        result = sending.result()
        result.file.CopyFrom(views.file_info(written.entry))
        result.skipped = min(written.skipped, 2**31 - 1)
        yield pb.WriteEvent(result=result)
    except ServiceError as error:
        # Not as the call's status, which gRPC loses if the caller is in the middle of a write.
        yield pb.WriteEvent(error=error.to_status())
    finally:
        answer.cancel()
        sending.cancel()
        await asyncio.gather(answer, sending, return_exceptions=True)


async def _send(
    exchange: Exchange, request: WriteRequest, rest: AsyncIterator[WriteRequest]
) -> pb.WriteResult:
    digest, received = hashlib.sha256(), 0
    size, sha256 = None, ""
    while True:
        size = request.size if request.HasField("size") else size
        sha256 = request.sha256.lower() or sha256
        if sha256 and not _SHA256.fullmatch(sha256):
            raise requests.invalid("sha256", "must be 64 hexadecimal digits")
        data = request.body.data
        digest.update(data)
        received += len(data)
        if size is not None and (received > size or (request.finish and received < size)):
            raise _mismatch("size", f"{received} bytes came, not {size}")
        await exchange.send(data)
        if request.finish:
            break
        following = await anext(rest, None)
        if following is None:
            raise requests.invalid("finish", "was never set, so the upload is incomplete")
        request = following
        for field, _ in request.ListFields():
            if field.name not in _IN_ANY_REQUEST:
                raise requests.invalid(field.name, "belongs in the first request only")
    if sha256 not in ("", digest.hexdigest()):
        raise _mismatch("sha256", f"the content's SHA-256 is {digest.hexdigest()}, not {sha256}")
    await exchange.commit()
    return pb.WriteResult(size=received, sha256=digest.hexdigest())


def _mismatch(field: str, message: str) -> ServiceError:
    return ServiceError(Reason.CHECKSUM_MISMATCH, message, field=field)
