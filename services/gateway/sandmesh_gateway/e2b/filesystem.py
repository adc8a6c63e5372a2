"""E2B's `filesystem.Filesystem` service: entries and watches. `transfers` moves content.

E2B's daemon is root, and a call's user only owns what it makes. So each native call is privileged.
"""

import contextlib
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from sandmesh.v1 import files_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.paging import MAX_PAGE_SIZE
from sandmesh_gateway.e2b import entries, limits
from sandmesh_gateway.e2b.bodies import Body, Count
from sandmesh_gateway.e2b.connect import Call, Procedure
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.views import Json

# Ends a watcher's id if its events have entries, since nothing is kept here between polls.
_WITH_ENTRIES = "+entries"
_UNREACHABLE = (
    Reason.FILE_NOT_FOUND,
    Reason.FILE_ACCESS_DENIED,
    Reason.WRONG_FILE_TYPE,
    Reason.INVALID_FIELD,
)


class _Path(Body):
    path: str = ""


class _List(_Path):
    depth: Count = 1


class _Move(Body):
    source: str
    destination: str


class _Watch(_Path):
    recursive: bool = False
    include_entry: bool = False
    # No mount is ever refused.
    allow_network_mounts: bool = False


class _Watcher(Body):
    watcher_id: str


def _on(call: Call, path: str) -> dict[str, object]:
    """The fields that every native call on a path has."""
    return {"path": entries.native_path(path), "user": call.user, "privileged": True}


async def _file_call(call: Call, method: str, path: str, **fields: object) -> pb.FileInfo:
    files = await call.access.session()
    info: pb.FileInfo = await files.call(method, **_on(call, path), **fields)
    return info


async def _stat_or_none(call: Call, path: str, *, follow: bool) -> pb.FileInfo | None:
    try:
        return await _file_call(call, "StatFile", path, no_follow=not follow)
    except ServiceError as error:
        if error.reason not in _UNREACHABLE or error.field != "path":
            raise
        return None


async def _entry(call: Call, info: pb.FileInfo) -> Json:
    is_link = info.type == pb.FileInfo.TYPE_SYMLINK
    return entries.entry(
        info, await _stat_or_none(call, info.path, follow=True) if is_link else None
    )


async def _stat(call: Call) -> Json:
    info = await _file_call(call, "StatFile", (await call.request(_Path)).path, no_follow=True)
    return {"entry": await _entry(call, info)}


async def _make_directory(call: Call) -> Json:
    path = (await call.request(_Path)).path
    if found := await _stat_or_none(call, path, follow=True):
        if found.type != pb.FileInfo.TYPE_DIRECTORY:
            raise invalid(f"path already exists, but is not a directory: {found.path}")
        raise ServiceError(Reason.ALREADY_EXISTS, f"directory already exists: {found.path}")
    return {"entry": entries.entry(await _file_call(call, "MakeDirectory", path, parents=True))}


async def _move(call: Call) -> Json:
    move = await call.request(_Move)
    destination = entries.native_path(move.destination)
    info = await _file_call(
        call, "MoveFile", move.source, destination=destination, overwrite=True, parents=True
    )
    return {"entry": await _entry(call, info)}


async def _remove(call: Call) -> Json:
    path = (await call.request(_Path)).path
    await _file_call(call, "RemoveFile", path, recursive=True, missing_ok=True)
    return {}


@dataclass
class _ListingBudget:
    """Counts the bytes and native calls of one listing, and refuses it past the limits."""

    size: int = limits.MAX_LISTING_BYTES
    calls: int = limits.MAX_LISTING_CALLS

    def spend(self, page: pb.ListFilesResponse) -> None:
        self.size -= page.ByteSize()
        self.calls -= 1 + sum(info.type == pb.FileInfo.TYPE_SYMLINK for info in page.files)
        if self.size < 0 or self.calls < 0:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"a listing holds at most {limits.MAX_LISTING_BYTES >> 20} MiB, and "
                f"{limits.MAX_LISTING_CALLS} directories and links; ask for less depth",
            )


async def _list(call: Call) -> Json:
    request, budget = await call.request(_List), _ListingBudget()
    level = await _list_one(call, request.path, budget)
    found = list(level)
    for _ in range(request.depth - 1):
        directories = [info for info in level if info.type == pb.FileInfo.TYPE_DIRECTORY]
        if not directories:
            break
        level = []
        for directory in directories:
            try:
                level += await _list_one(call, directory.path, budget)
            except ServiceError as error:
                # A command may have removed it since.
                if error.reason is not Reason.FILE_NOT_FOUND:
                    raise
        found += level
    found.sort(key=lambda info: info.path.split("/"))
    return {"entries": [await _entry(call, info) for info in found]}


async def _list_one(call: Call, path: str, budget: _ListingBudget) -> list[pb.FileInfo]:
    found: list[pb.FileInfo] = []
    token = None
    while token != "":
        page = await (await call.access.session()).call(
            "ListFiles", **_on(call, path), page_size=MAX_PAGE_SIZE, page_token=token
        )
        budget.spend(page)
        token = page.next_page_token
        found += page.files
    return found


async def _events(
    call: Call, root: str, changes: Iterable[pb.FileChange], with_entries: bool
) -> list[Json]:
    events: list[Json] = []
    looked_up: dict[str, Json] = {}
    for kind, name in (event for change in changes for event in entries.events(change, root)):
        events.append({"type": kind, "name": name})
        if with_entries and not kind.endswith(("REMOVE", "RENAME")):
            if name not in looked_up:
                info = await _stat_or_none(call, posixpath.join(root, name), follow=False)
                looked_up[name] = {"entry": await _entry(call, info)} if info else {}
            events[-1] |= looked_up[name]
    return events


def _require_directory(info: pb.FileInfo) -> None:
    if info.type != pb.FileInfo.TYPE_DIRECTORY:
        raise invalid(f"{info.path!r} is not a directory")


async def _watch(call: Call) -> None:
    request, root = await call.request(_Watch), ""

    async def forward(event: pb.WatchFilesEvent) -> None:
        nonlocal root
        if event.HasField("watching"):
            _require_directory(event.watching)
            root = event.watching.path
            await call.send({"start": {}})
        elif event.HasField("change"):
            for each in await _events(call, root, [event.change], request.include_entry):
                await call.send({"filesystem": each})
        else:
            await call.send({"keepalive": {}})

    await (await call.access.session()).stream(
        "WatchFiles", forward, **_on(call, request.path), recursive=request.recursive
    )


async def _create_watcher(call: Call) -> Json:
    request = await call.request(_Watch)
    _require_directory(await _file_call(call, "StatFile", request.path))
    watch = await (await call.access.session()).call(
        "CreateWatch", **_on(call, request.path), recursive=request.recursive
    )
    return {"watcherId": watch.id + _WITH_ENTRIES * request.include_entry}


async def _watcher_events(call: Call) -> Json:
    name = (await call.request(_Watcher)).watcher_id
    files = await call.access.session()
    watch = await files.call("ReadWatch", watch_id=name.removesuffix(_WITH_ENTRIES), catch_up=True)
    root = watch.watching.path
    # The changes have been taken, so they must not be lost for want of their entries.
    with contextlib.suppress(ServiceError):
        return {"events": await _events(call, root, watch.changes, name.endswith(_WITH_ENTRIES))}
    return {"events": await _events(call, root, watch.changes, False)}


async def _remove_watcher(call: Call) -> Json:
    name = (await call.request(_Watcher)).watcher_id
    await (await call.access.session()).call(
        "DeleteWatch", watch_id=name.removesuffix(_WITH_ENTRIES)
    )
    return {}


PROCEDURES = {
    "/filesystem.Filesystem/Stat": Procedure(_stat),
    "/filesystem.Filesystem/MakeDir": Procedure(_make_directory),
    "/filesystem.Filesystem/Move": Procedure(_move),
    "/filesystem.Filesystem/Remove": Procedure(_remove),
    "/filesystem.Filesystem/ListDir": Procedure(_list),
    "/filesystem.Filesystem/WatchDir": Procedure(_watch, streams=True),
    "/filesystem.Filesystem/CreateWatcher": Procedure(_create_watcher),
    "/filesystem.Filesystem/GetWatcherEvents": Procedure(_watcher_events),
    "/filesystem.Filesystem/RemoveWatcher": Procedure(_remove_watcher),
}
