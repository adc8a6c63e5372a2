# Generated from sandmesh/_async/builds.py by scripts/generate. DO NOT EDIT.
"""Follows builds: their logs, and those that a template's first use starts."""

import codecs
import contextlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandmesh import _convert, _limits
from sandmesh._retry import TEMPLATE_BUILDING
from sandmesh._sync import runtime
from sandmesh._sync.connection import Connection
from sandmesh.errors import PermissionDeniedError, SandmeshError, UnavailableError
from sandmesh.v1 import templates_pb2 as pb

M = TypeVar("M", bound=Message)


def read_log(
    connection: Connection, build_id: str, offset: int = 0
) -> Generator[pb.BuildLogChunk, None, None]:
    """Yields a build's log, until the build ends."""
    request = _convert.to_message(pb.ReadBuildLogRequest, build_id=build_id, offset=offset)
    events = connection.follow(lambda: request, pb.BuildLogEvent)
    with runtime.closing(events):
        for event in events:
            if event.HasField("end"):
                return
            if event.HasField("chunk"):
                request.offset = event.chunk.offset + len(event.chunk.data)
                yield event.chunk


def follow_log(connection: Connection, build_id: str, on_log: Callable[[str], object]) -> None:
    """Passes a build's log on as text, until the build ends."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with runtime.closing(read_log(connection, build_id)) as chunks:
        for chunk in chunks:
            on_log(decoder.decode(chunk.data))


def call_when_built(
    connection: Connection, request: Any, reply: type[M], on_log: Callable[[str], object] | None
) -> M:
    """Makes a call, and repeats it for as long as a template that it needs is being built.

    The server ends every build by its deadline, so this ends too. An interruption leaves the
    build running, since others may be waiting for it.
    """
    followed = set()
    while True:
        try:
            return connection.call(request, reply)
        except SandmeshError as error:
            build_id = error.metadata.get("build_id")
            if error.reason != TEMPLATE_BUILDING:
                if build_id and build_id not in followed:
                    error.add_note(f"the build's log: sandmesh template logs {build_id}")
                raise
            name = error.metadata.get("template")
        if on_log and build_id and build_id not in followed:
            followed.add(build_id)
            on_log(f"Waiting for the template {name}\n")
            # The log needs the `templates` scope and the build's worker. The call needs neither.
            with contextlib.suppress(PermissionDeniedError, UnavailableError):
                follow_log(connection, build_id, on_log)
        request.wait.FromSeconds(int(_limits.OPERATION_WAIT_SECONDS))
