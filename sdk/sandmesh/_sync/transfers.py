# Generated from sandmesh/_async/transfers.py by scripts/generate. DO NOT EDIT.
"""Uploads and downloads file content, verified by size and SHA-256."""

import hashlib
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any

from google.api.httpbody_pb2 import HttpBody

from sandmesh import _limits
from sandmesh._sync import runtime
from sandmesh._sync.session import Session
from sandmesh.errors import InvalidArgumentError, SandmeshError, UnavailableError
from sandmesh.v1 import files_pb2


def receive(
    session: Session, resume: Callable[[], Any]
) -> Generator[files_pb2.ReadStart | bytes, None, None]:
    """Yields a download's `ReadStart`, then its verified bytes.

    After an interruption it sends the request from `resume()`, and yields another `ReadStart`.
    """

    def request_for(session_id: str) -> Any:
        request = resume()
        request.session_id = session_id
        return request

    digest, size = hashlib.sha256(), 0
    events = session.follow(request_for, files_pb2.ReadEvent, False, None)
    with runtime.closing(events):
        for event in events:
            if event.HasField("start"):
                digest, size = hashlib.sha256(), 0
                yield event.start
            elif event.HasField("body") or event.HasField("end"):
                data = event.body.data
                digest.update(data)
                size += len(data)
                if (size, digest.hexdigest()) != (event.size, event.sha256):
                    raise SandmeshError("the download was damaged", reason="CHECKSUM_MISMATCH")
                if event.HasField("end"):
                    return
                yield data


def send(
    session: Session,
    first: Any,
    content: bytes | Callable[[], runtime.Pieces],
    *,
    can_repeat: bool = True,
) -> files_pb2.WriteResult:
    """Uploads content to the destination that the request `first` describes.

    `content` is all of a small file, or a function that is called for each attempt. Without
    `can_repeat`, an upload that fails after the server has accepted it is not retried.
    """
    first.request_id = str(uuid.uuid4())
    if isinstance(content, bytes):
        first.body.data, first.finish = content, True
        first.size, first.sha256 = len(content), hashlib.sha256(content).hexdigest()
    tries = 0

    def rest() -> Iterator[Any]:
        if isinstance(content, bytes):
            return
        digest, size = hashlib.sha256(), 0
        for piece in runtime.iterate(content()):
            if not isinstance(piece, bytes | bytearray | memoryview):
                raise InvalidArgumentError(f"data gave {type(piece).__name__}, not bytes")
            whole = memoryview(piece).cast("B")
            digest.update(whole)
            size += len(whole)
            for start in range(0, len(whole), _limits.FILE_CHUNK_BYTES):
                data = bytes(whole[start : start + _limits.FILE_CHUNK_BYTES])
                yield type(first)(body=HttpBody(data=data))
        yield type(first)(size=size, sha256=digest.hexdigest(), finish=True)

    def begin(session_id: str) -> tuple[Any, Iterator[Any]]:
        first.session_id = session_id
        return first, rest()

    def may_repeat() -> bool:
        nonlocal tries
        tries += 1
        return can_repeat and tries < _limits.UPLOAD_TRIES

    events = session.bidi_stream(begin, files_pb2.WriteEvent, may_repeat)
    try:
        with runtime.closing(events):
            for event in events:
                if event.HasField("result"):
                    return event.result
    except SandmeshError as error:
        if error.reason == "FILE_NOT_FOUND" and not first.parents:
            error.add_note("to make missing directories, pass parents=True")
        raise
    raise UnavailableError("the upload was cut")
