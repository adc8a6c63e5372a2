"""The routes of `e2b-code-interpreter`: cells, and their contexts."""

import asyncio
import contextlib
import re
import signal
import uuid
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

from pydantic import Field

from sandmesh.v1 import cells_pb2 as pb
from sandmesh.v1.processes_pb2 import Outcome
from sandmesh.v1.sandboxes_pb2 import STATE_RUNNING
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import quoted
from sandmesh_common.ids import new_id
from sandmesh_gateway.e2b import cell_output, limits
from sandmesh_gateway.e2b.bodies import Body, parse
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.reattaching import Reattacher
from sandmesh_gateway.e2b.views import Json
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply
from sandmesh_gateway.rpc.admission import run_check

# Each has a default context of its own name.
_LANGUAGES = ("python", "javascript", "typescript", "bash")
_SHORT_NAMES = {"js": "javascript", "ts": "typescript"}
# On E2B these two exist from the start. Here each is made on first use.
_ALWAYS_LISTED = _LANGUAGES[:2]


class _Cell(Body):
    code: str
    context_id: str | None = Field(None, alias="context_id")
    language: str | None = None
    env_vars: dict[str, str] | None = Field(None, alias="env_vars")


class _NewContext(Body):
    language: str | None = None
    cwd: str | None = None


async def execute(access: SandboxAccess, exchange: Exchange) -> None:
    cell = parse(_Cell, await exchange.body())
    if cell.context_id and cell.language:
        raise invalid("give `context_id` or `language`, and not both")
    context = _context_name(cell.context_id) if cell.context_id else _language(cell.language)
    await _require_context(access, context)
    await _Execution(access, exchange).run(code=cell.code, context=context, env=cell.env_vars)


class _Execution:
    """Streams one cell to an E2B client, and interrupts it if the client goes."""

    def __init__(self, access: SandboxAccess, exchange: Exchange) -> None:
        self._access = access
        self._exchange = exchange
        self._reattacher = Reattacher(access)
        self._process_id: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def run(self, **request: object) -> None:
        request["request_id"] = new_id("req")
        following = asyncio.create_task(
            self._reattacher.follow(lambda: ("RunCode", request), self._forward)
        )
        try:
            await asyncio.shield(following)
        except ServiceError as error:
            if not self._process_id.done():
                raise
            await self._require_running()
            await self._exchange.write(cell_output.failure(error.reason.name, error.message))
        finally:
            # A client's timeout is only its hanging up, and the next cell must not wait for this.
            await self._stop(following)

    async def _stop(self, following: asyncio.Task[None]) -> None:
        """Interrupts the cell unless it has ended. One that is being started has no id yet."""
        try:
            await asyncio.wait(
                (following, self._process_id),
                timeout=limits.ABANDONED_CELL_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
        if self._process_id.done() and not self._reattacher.ended:
            with contextlib.suppress(ServiceError):
                await (await self._access.session()).call(
                    "SignalProcess", process_id=self._process_id.result(), signal=signal.SIGINT
                )

    async def _forward(self, event: pb.CellEvent) -> None:
        self._reattacher.offset = event.offset
        if event.HasField("started"):
            if not self._process_id.done():
                self._process_id.set_result(event.started.id)
            if not self._exchange.response.prepared:
                await self._exchange.begin(200, [("content-type", "application/x-ndjson")])
            return
        if event.HasField("end"):
            self._reattacher.ended = True
            if event.end.outcome.kind == Outcome.KIND_LOST:
                await self._require_running()
        lines = await run_check(event.ByteSize(), lambda: cell_output.lines_of(event))
        await self._exchange.write(lines)

    async def _require_running(self) -> None:
        """Cuts the stream if the sandbox has stopped. That is how clients learn of it."""
        with contextlib.suppress(ServiceError):
            if (await self._access.native.call("GetSandbox")).state == STATE_RUNNING:
                return
        self._reattacher.ended = True
        raise ConnectionAbortedError


async def _create(access: SandboxAccess, exchange: Exchange, _: str) -> object:
    new = parse(_NewContext, await exchange.body())
    wanted = pb.Context(name=str(uuid.uuid4()), language=_language(new.language), cwd=new.cwd or "")
    made = await (await access.session()).call("CreateContext", context=wanted)
    return (await _views(access, [made]))[0]


async def _list(access: SandboxAccess, _: Exchange, __: str) -> object:
    contexts = {name: pb.Context(name=name, language=name) for name in _ALWAYS_LISTED}
    return await _views(access, list((contexts | await _contexts(access)).values()))


async def _restart(access: SandboxAccess, _: Exchange, name: str) -> None:
    await _require_context(access, name)
    await (await access.session()).call("RestartContext", name=name, request_id=new_id("req"))


async def _remove(access: SandboxAccess, _: Exchange, name: str) -> None:
    await _require_context(access, name)
    await (await access.session()).call("DeleteContext", name=name, request_id=new_id("req"))


_CONTEXT_ROUTES: dict[str, Callable[[SandboxAccess, Exchange, str], Awaitable[object]]] = {
    "POST /contexts()": _create,
    "GET /contexts()": _list,
    "POST /contexts/([^/]+)/restart": _restart,
    "DELETE /contexts/([^/]+)": _remove,
}


async def manage_contexts(access: SandboxAccess, exchange: Exchange) -> Reply:
    """Serves the routes under `/contexts`. None of them runs code or reads a file."""
    request_line = f"{exchange.verb} {exchange.path}"
    for pattern, route in _CONTEXT_ROUTES.items():
        if found := re.fullmatch(pattern, request_line):
            return json_reply(200, await route(access, exchange, _context_name(unquote(found[1]))))
    raise unsupported(f"{quoted(request_line)} of E2B's interpreter")


def _language(asked: str | None) -> str:
    name = (asked or "python").strip().lower()
    if (name := _SHORT_NAMES.get(name, name)) not in _LANGUAGES:
        raise unsupported(f"cells in {quoted(name)}", f"it has {', '.join(_LANGUAGES)}")
    return name


def _context_name(context_id: str) -> str:
    return "python" if context_id == "default" else context_id


async def _contexts(access: SandboxAccess) -> dict[str, pb.Context]:
    listed = await (await access.session()).call("ListContexts")
    return {context.name: context for context in listed.contexts}


async def _require_context(access: SandboxAccess, name: str) -> None:
    """Raises unless a context exists. Natively, a cell would make it anew."""
    if name not in _LANGUAGES and name not in await _contexts(access):
        raise ServiceError(Reason.NOT_FOUND, f"context {quoted(name)} not found", field="context")


async def _views(access: SandboxAccess, contexts: list[pb.Context]) -> list[Json]:
    default = await (await access.session()).call("StatFile", path=".")
    return [
        {"id": each.name, "language": each.language, "cwd": each.cwd or default.path}
        for each in contexts
    ]
