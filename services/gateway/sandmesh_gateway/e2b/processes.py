"""E2B's `process.Process` service: commands and terminals, named by their pid or tag."""

import base64
import posixpath
import signal
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field

from sandmesh.v1 import processes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import as_dns_label, new_id
from sandmesh_common.paging import MAX_PAGE_SIZE
from sandmesh_gateway.e2b import connect, entries, limits
from sandmesh_gateway.e2b.bodies import Body, Count
from sandmesh_gateway.e2b.connect import Call, Procedure
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.reattaching import Reattacher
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
    pty: _Terminal | None = None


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
    command = request.process
    given = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": as_dns_label(call.access.sandbox_id)}
    process = pb.Process(
        argv=[command.cmd, *command.args],
        env=given | command.envs,
        cwd=await _directory(call, command.cwd or ""),
        user=call.user,
        stdin=request.stdin,
        terminal=request.pty.native() if request.pty else None,
        tag=request.tag or "",
        timeout_spares_descendants=True,
    )
    process.output_grace.FromSeconds(limits.OUTPUT_GRACE_SECONDS)
    if call.timeout_ms:
        process.timeout.FromMilliseconds(call.timeout_ms)
    try:
        await _Relay(call).follow(process=process, request_id=new_id("req"))
    except ServiceError as error:
        not_found = (error.reason, error.field) == (Reason.PROCESS_NOT_STARTED, "process.argv")
        # Every E2B template has bash, so its absence is no command's own failure.
        if not not_found or command.cmd == "/bin/bash":
            raise
        # E2B starts each command through a shell, which says so and exits with 126 or 127.
        process.argv[:] = ["/bin/sh", "-c", 'exec "$@"', "sh", *process.argv]
        await _Relay(call).follow(process=process, request_id=new_id("req"))


async def _directory(call: Call, cwd: str) -> str:
    """Resolves a `cwd` that starts in the user's home, which the native one cannot."""
    path = entries.native_path(cwd)
    if not path.startswith("~"):
        return path
    home = await (await call.access.session()).call("StatFile", path="~", user=call.user)
    return posixpath.normpath(posixpath.join(home.path, path[1:].lstrip("/")))


async def _connect(call: Call) -> None:
    ended_within = {"seconds": limits.ENDED_COMMAND_SECONDS}
    process = await _find(call.access, await call.request(_Selected), ended_within=ended_within)
    relay = _Relay(call, process.output_size)
    await relay.begin(process)
    await relay.follow()


class _Relay:
    """Passes one process's events on to an E2B client."""

    def __init__(self, call: Call, offset: int = 0) -> None:
        self.call = call
        self.process: pb.Process | None = None
        self._reattacher = Reattacher(call.access, offset)

    async def begin(self, process: pb.Process) -> None:
        self.process = process
        await self.call.send({"event": {"start": {"pid": process.pid}}})

    async def follow(self, **start: object) -> None:
        """Streams to the outcome. `start` is the request to run a process that has not begun."""

        def next_call() -> tuple[str, dict[str, object]]:
            if self.process is None:
                return "RunProcess", start
            return "ReadOutput", {"process_id": self.process.id}

        await self._reattacher.follow(next_call, self._forward)

    async def _forward(self, event: pb.OutputEvent) -> None:
        match event.WhichOneof("event"):
            case "started":
                await self.begin(event.started)
            case "chunk":
                self._reattacher.offset = event.chunk.offset + len(event.chunk.data)
                name = "stderr" if event.chunk.stream == pb.STREAM_STDERR else "stdout"
                name = "pty" if self.process and self.process.HasField("terminal") else name
                data = base64.b64encode(event.chunk.data).decode()
                await self.call.send({"event": {"data": {name: data}}})
            case "gap":
                raise ServiceError(
                    Reason.OUT_OF_RANGE,
                    f"{event.gap.size} bytes of output passed the retention limit unread",
                )
            case "outcome":
                self._reattacher.ended = True
                await self.call.send({"event": {"end": end_event(event.outcome)}})
            case _:
                await self.call.send({"event": {"keepalive": {}}})


async def _list(call: Call) -> Json:
    await call.request(Body)
    # A command's environment is never returned.
    return {
        "processes": [
            {
                "pid": each.pid,
                "tag": each.tag or None,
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
        chunk, session = data[start : start + limits.CHUNK_BYTES], await access.session()
        written = await session.call("WriteInput", process_id=process.id, data=chunk)
        if written.closed:
            raise invalid(f"process {process.pid} takes no more input")


async def _close_stdin(call: Call) -> Json:
    await _call_on(call.access, await call.request(_Selected), "WriteInput", close=True)
    return {}


async def _update(call: Call) -> Json:
    request = await call.request(_Update)
    if request.pty:
        await _call_on(call.access, request, "ResizeTerminal", terminal=request.pty.native())
    return {}


async def _send_signal(call: Call) -> Json:
    request = await call.request(_Signal)
    if request.signal in ("SIGNAL_SIGKILL", signal.SIGKILL):
        await _call_on(call.access, request, "KillProcess")
    else:
        await _call_on(call.access, request, "SignalProcess", signal=signal.SIGTERM)
    return {}


async def _call_on(
    access: SandboxAccess, selected: _Selected, method: str, **fields: object
) -> None:
    process = await _find(access, selected)
    await (await access.session()).call(method, process_id=process.id, **fields)


async def _find(access: SandboxAccess, selected: _Selected, **fields: object) -> pb.Process:
    session, wanted = await access.session(), selected.process
    process: pb.Process = await session.call(
        "FindProcess", pid=wanted.pid, tag=wanted.tag, **fields
    )
    return process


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
