"""Watches that the worker follows for callers that poll, since a gateway keeps nothing."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from sandmesh.v1 import files_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.rpc import as_service_error
from sandmesh_worker.api.files import limits
from sandmesh_worker.api.files.catching_up import CatchUp

Events = AsyncGenerator[pb.WatchFilesEvent, None]


@dataclass
class _Kept:
    """One watch, with the changes that its caller has yet to read."""

    sandbox_id: str
    unread: pb.Watch
    catch_up: CatchUp
    unread_bytes: int = 0
    read_time: float = field(default_factory=time.monotonic)
    error: ServiceError | None = None

    def add(self, change: pb.FileChange) -> None:
        if self.unread_bytes > limits.MAX_UNREAD_CHANGE_BYTES:
            return
        self.unread_bytes += change.ByteSize()
        if self.unread_bytes > limits.MAX_UNREAD_CHANGE_BYTES:
            change = pb.FileChange(kind=pb.FileChange.KIND_MISSED, path=self.unread.watching.path)
        self.unread.changes.append(change)

    @property
    def seconds_left(self) -> float:
        return self.read_time + limits.UNREAD_WATCH_SECONDS - time.monotonic()


class KeptWatches:
    """Buffers each watch's changes until they are read, and ends a watch that goes unread."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[_Kept, asyncio.Task[None]]] = {}

    async def keep(self, sandbox_id: str, events: Events, catch_up: CatchUp) -> pb.Watch:
        watch = pb.Watch(id=new_id("wch"), watching=(await anext(events)).watching)
        others = sum(kept.sandbox_id == sandbox_id for kept, _ in self._kept.values())
        if others >= limits.MAX_KEPT_WATCHES:
            await events.aclose()
            raise ServiceError(
                Reason.QUOTA_EXCEEDED,
                f"a sandbox keeps at most {limits.MAX_KEPT_WATCHES} watches; delete one",
            )
        kept = _Kept(sandbox_id, watch, catch_up)
        task = asyncio.create_task(_follow(kept, events))
        task.add_done_callback(lambda _: self._kept.pop(watch.id, None))
        self._kept[watch.id] = kept, task
        return pb.Watch(id=watch.id, watching=watch.watching)

    async def catch_up(self, sandbox_id: str, watch_id: str) -> None:
        await self._find(sandbox_id, watch_id)[0].catch_up.wait()

    def read(self, sandbox_id: str, watch_id: str) -> pb.Watch:
        kept, _ = self._find(sandbox_id, watch_id)
        if kept.error and not kept.unread.changes:
            raise kept.error
        read = kept.unread
        kept.unread = pb.Watch(id=read.id, watching=read.watching, ended=read.ended)
        kept.unread_bytes, kept.read_time = 0, time.monotonic()
        return read

    async def delete(self, sandbox_id: str, watch_id: str) -> None:
        _, task = self._find(sandbox_id, watch_id)
        task.cancel()
        await asyncio.wait([task])

    def _find(self, sandbox_id: str, watch_id: str) -> tuple[_Kept, asyncio.Task[None]]:
        found = self._kept.get(watch_id)
        if found is None or found[0].sandbox_id != sandbox_id:
            raise ServiceError(
                Reason.NOT_FOUND,
                "there is no such watch; it was deleted, went unread, or its worker restarted",
                field="watch_id",
            )
        return found


async def _follow(kept: _Kept, events: Events) -> None:
    try:
        async with aclosing(events):
            # Heartbeats come even from a parked sandbox, so an unread watch is noticed.
            async for event in events:
                if kept.seconds_left <= 0:
                    return
                if event.HasField("change"):
                    kept.add(event.change)
        kept.unread.ended = True
    except Exception as error:
        kept.error = as_service_error(error, "a kept watch")
        if kept.error.reason is Reason.NOT_FOUND:
            return
    while kept.seconds_left > 0:
        await asyncio.sleep(kept.seconds_left)
