"""E2B's `process.Process` service: commands and terminals, named by their pid in the guest."""

import base64
import signal
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field

from sandmesh.v1 import processes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.paging import MAX_PAGE_SIZE
from sandmesh_gateway.e2b import connect, limits
from sandmesh_gateway.e2b.bodies import Body, Count
from sandmesh_gateway.e2b.connect import Call, Procedure
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.e2b.views import Json


class _Size(Body):
    cols: Count = 0
    rows: Count = 0


class _Terminal(Body):
    size: _Size = Field(default_factory=_Size)

    def native(self) -> pb.Terminal:
        return pb.Terminal(rows=self.size.rows, columns=self.size.cols)


class _Command(Body):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class _Start(Body):
    process: _Command
    pty: _Terminal | None = None
    stdin: bool = True
    tag: str | None = None


class _Selector(Body):
    pid: Count = 0
    tag: str | None = None


class _Selected(Body):
    process: _Selector


class _Input(Body):
    stdin: bytes = b""
    pty: bytes = b""


class _Data(Body):
    input: _Input


class _SendInput(_Selected, _Data):
    pass


class _StreamInput(Body):
    start: _Selected | None = None
    data: _Data | None = None
    keepalive: Any = None


class _Update(_Selected):
    pty: _Terminal


class _Signal(_Selected):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


def end_event(outcome: pb.Outcome) -> Json:
    """Translates an outcome to E2B's end event.

    As in Go, a command that did not exit by itself has the code -1.
    """
    match outcome.kind:
        case pb.Outcome.KIND_EXITED:
            status = f"exit status {outcome.exit_code}"
            error = {"error": status} if outcome.exit_code else {}
            return {"exitCode": outcome.exit_code, "exited": True, "status": status, **error}
        case pb.Outcome.KIND_TIMED_OUT:
            raise connect.timed_out()
        case pb.Outcome.KIND_SIGNALED:
            known = 0 < outcome.signal < signal.NSIG and signal.strsignal(outcome.signal)
            status = f"signal: {(known or str(outcome.signal)).lower()}"
        case pb.Outcome.KIND_OUT_OF_MEMORY:
            status = "signal: killed (out of memory)"
        case _:
            raise ServiceError(Reason.UNAVAILABLE, f"the command was lost: {outcome.message}")
    return {"exitCode": -1, "exited": False, "status": status, "error": status}


async def _start(call: Call) -> None:
    request = await call.request(_Start)
    request.refuse("tag")
    command = request.process
    process = pb.Process(
        argv=[command.cmd, *command.args],
        env=command.envs,
        cwd=command.cwd or "",
        user=call.user,
        stdin=request.stdin,
        terminal=request.pty.native() if request.pty else None,
    )
    if call.timeout_ms:
        process.timeout.FromMilliseconds(call.timeout_ms)
    started = await call.access.native.call("CreateProcess", process=process)
    session = call.access.session_client(started.session.id, started.session.token)
    await _follow(call, session, started.process, 0)


async def _connect(call: Call) -> None:
    process = await _find(call.access, await call.request(_Selected))
    await _follow(call, await call.access.process(process.id), process, process.output_size)


async def _follow(call: Call, session: NativeClient, process: pb.Process, offset: int) -> None:
    ended = False

    async def forward(event: pb.OutputEvent) -> None:
        nonlocal ended
        match event.WhichOneof("event"):
            case "chunk":
                name = "stderr" if event.chunk.stream == pb.STREAM_STDERR else "stdout"
                name = "pty" if process.HasField("terminal") else name
                data = base64.b64encode(event.chunk.data).decode()
                await call.send({"event": {"data": {name: data}}})
            case "gap":
                raise ServiceError(
                    Reason.OUT_OF_RANGE,
                    f"{event.gap.size} bytes of output passed the retention limit unread",
                )
            case "outcome":
                ended = True
                await call.send({"event": {"end": end_event(event.outcome)}})
            case _:
                await call.send({"event": {"keepalive": {}}})

    await call.send({"event": {"start": {"pid": process.pid}}})
    await session.stream("ReadOutput", forward, offset=offset)
    if not ended:
        raise ServiceError(Reason.UNAVAILABLE, "the output was cut; connect again")


async def _list(call: Call) -> Json:
    await call.request(Body)
    # A command's environment is never returned.
    return {
        "processes": [
            {
                "pid": each.pid,
                "config": {"cmd": each.argv[0], "args": each.argv[1:], "cwd": each.cwd or None},
            }
            async for each in _running(call.access)
        ]
    }


async def _send_input(call: Call) -> Json:
    request = await call.request(_SendInput)
    await _write(call.access, await _find(call.access, request), request.input)
    return {}


async def _stream_input(call: Call) -> None:
    process = None
    async with call.access.until_revoked():
        async for request in call.requests(_StreamInput):
            if request.start:
                process = await _find(call.access, request.start)
            elif request.data:
                if process is None:
                    raise invalid("the first message must name the process")
                await _write(call.access, process, request.data.input)
    await call.send({})


async def _write(access: SandboxAccess, process: pb.Process, given: _Input) -> None:
    data = given.stdin + given.pty
    for start in range(0, len(data), limits.CHUNK_BYTES):
        session = await access.process(process.id)
        written = await session.call("WriteInput", data=data[start : start + limits.CHUNK_BYTES])
        if written.closed:
            raise invalid(f"process {process.pid} takes no more input")


async def _close_stdin(call: Call) -> Json:
    session = await _attach(call.access, await call.request(_Selected))
    await session.call("WriteInput", close=True)
    return {}


async def _update(call: Call) -> Json:
    request = await call.request(_Update)
    await (await _attach(call.access, request)).call(
        "ResizeTerminal", terminal=request.pty.native()
    )
    return {}


async def _send_signal(call: Call) -> Json:
    request = await call.request(_Signal)
    session = await _attach(call.access, request)
    if request.signal in ("SIGNAL_SIGKILL", signal.SIGKILL):
        await session.call("KillProcess")
    else:
        await session.call("SignalProcess", signal=signal.SIGTERM)
    return {}


async def _attach(access: SandboxAccess, selected: _Selected) -> NativeClient:
    return await access.process((await _find(access, selected)).id)


async def _find(access: SandboxAccess, selected: _Selected) -> pb.Process:
    selected.process.refuse("tag")
    pid = selected.process.pid
    for process in [each async for each in _running(access)]:
        if process.pid == pid:
            return process
    raise ServiceError(Reason.NOT_FOUND, f"no running command has the pid {pid}", field="pid")


async def _running(access: SandboxAccess) -> AsyncIterator[pb.Process]:
    token = None
    while token != "":
        page = await access.native.call(
            "ListProcesses", running_only=True, page_size=MAX_PAGE_SIZE, page_token=token
        )
        token = page.next_page_token
        for process in page.processes:
            yield process


PROCEDURES = {
    "/process.Process/Start": Procedure(_start, streams=True),
    "/process.Process/Connect": Procedure(_connect, streams=True),
    "/process.Process/List": Procedure(_list),
    "/process.Process/SendInput": Procedure(_send_input),
    "/process.Process/StreamInput": Procedure(_stream_input, streams=True),
    "/process.Process/CloseStdin": Procedure(_close_stdin),
    "/process.Process/Update": Procedure(_update),
    "/process.Process/SendSignal": Procedure(_send_signal),
}
