"""The client of a guest's agent."""

import asyncio
import hashlib
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sandmesh.v1.processes_pb2 import Process, Terminal
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits, repls
from sandmesh_worker.guest.calls import Call
from sandmesh_worker.guest.channel import Channel, Connect
from sandmesh_worker.guest.faults import refusal
from sandmesh_worker.guest.intake import MAX_SIGNAL, Intake
from sandmesh_worker.guest.limits import Lane
from sandmesh_worker.guest.processes import Processes
from sandmesh_worker.guest.record import Record, digest, key_of_id
from sandmesh_worker.guest.streams import Stream

_MAX_PORT = 0xFFFF
_MAX_TERMINAL_SIDE = 0xFFFF
_WARM_UP = (("sh", "-c", "echo; ls /"), ("bash", "-c", "true"), ("python3", "-c", "pass"))
_REHEARSAL = ("sh", "-c", "env echo; true")


@dataclass(frozen=True)
class Identity:
    """Which sandbox a guest is. A restored guest believes that it is the one that was saved."""

    # Also decides `/etc/machine-id`. An underscore becomes a hyphen, so an id will do.
    hostname: str
    # Defaults for commands. Without them: root, in the user's home.
    user: str = ""
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    # Without an address, the network is left as it is. The gateway is also the DNS server.
    address: str = ""
    prefix: int = 0
    gateway: str = ""
    # The deployment's CA, in PEM. Empty leaves the guest's trust as it is.
    ca_certificate: bytes = b""
    # It runs a build's steps, which must be able to write to the image's /run.
    building: bool = False

    @property
    def dns_name(self) -> str:
        return self.hostname.replace("_", "-")

    @property
    def machine_id(self) -> str:
        return hashlib.sha256(self.hostname.encode()).hexdigest()[:32]


class AgentClient:
    """Calls one VM's agent. Calls wait for the channel, which exists only while `run` does.

    Every call raises `ServiceError`, and is safe to repeat. Call `paused` first if the VM is.
    """

    def __init__(self, connect: Connect, processes: Processes) -> None:
        self._processes = processes
        self._intake = Intake(processes)
        self._channel = Channel(connect, self._intake, processes.touch)
        self._input_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        """Keeps the channel up until cancelled. Raises `GuestFault` when the guest is no use."""
        await self._channel.run()

    @property
    def has_answered(self) -> bool:
        return self._channel.ever_welcomed

    def paused(self, *, calls_wait: bool = False) -> None:
        """Call just before `Vm.pause`. Nothing more is sent, and silence is no longer a fault.

        New calls are refused, or with `calls_wait` are sent after `resumed`.
        """
        self._channel.pause(calls_wait=calls_wait)

    def resumed(self) -> None:
        """Call after `Vm.resume`. Starts a new conversation, since a save may have cut the last."""
        self._channel.resume()

    async def prepare(self, identity: Identity, *, may_defer: bool = False) -> None:
        """Sets the clock, reseeds the kernel and applies `identity`, in one round trip.

        Only what has changed costs time, so give a template its network and CA before its snapshot.
        With `may_defer`, it waits for a slow guest only as `set_clock` does.
        """
        message = wire.Prepare(
            entropy=os.urandom(64),
            hostname=identity.dns_name,
            machine_id=identity.machine_id,
            user=identity.user,
            cwd=identity.cwd,
            env=identity.env,
            ca_certificate=identity.ca_certificate,
            building=identity.building,
        )
        if identity.address:
            message.network.address = identity.address
            message.network.prefix = identity.prefix
            message.network.gateway = identity.gateway
        _check_size(message.ByteSize(), "env")

        def make_request() -> wire.Request:
            message.unix_nanos = time.time_ns()
            return wire.Request(prepare=message)

        if may_defer:
            await self._call_or_defer("prepare", make_request)
        else:
            await self._call(Call(Lane.WORKER, make_request, limits.BOOT_SECONDS))

    async def set_clock(self) -> None:
        """Sets the guest's clock, which is all that it needs after a plain pause.

        If the guest keeps talking and does not answer, this returns and leaves the request pending.
        The agent still serves it before any later one, and a refusal is then a `GuestFault`.
        """
        await self._call_or_defer(
            "set_clock", lambda: wire.Request(set_clock=wire.SetClock(unix_nanos=time.time_ns()))
        )

    async def warm(self) -> None:
        """Brings what first commands need into memory, for a boot snapshot to share; then flushes.

        It runs real commands, so a template's `Processes` is not one to keep.
        """
        for argv in _WARM_UP:
            await self._try_out(argv)
        await self.flush()

    async def rehearse(self) -> None:
        """Runs one command in a restored VM, so that the next meets few page faults."""
        await self._try_out(_REHEARSAL)

    async def flush(self, *, freeze: bool = False) -> None:
        """Returns when everything that the guest has written is on its disk.

        With `freeze`, its later writes wait until `prepare` or `set_clock`, or for a few seconds.
        """
        request = wire.Request(flush=wire.Flush(freeze=freeze))
        await self._call(Call(Lane.WORKER, lambda: request, limits.FLUSH_SECONDS))

    async def start_process(
        self, process: Process, key: StartKey | None = None, *, warm_up: bool = False
    ) -> Process:
        """Starts at most one process for `key`, and returns it with effective values.

        Without a key, `process.id` is the key. With one, a repeat gets the first sending's id.
        """
        self._processes.touch()
        key = key or key_of_id(process.id)
        start = _start_message(process)
        start.warm_up = warm_up
        record = self._processes.started_by(key)
        if record is None:
            # First, so that a refusal here leaves no record.
            self._channel.require_capacity(Lane.START)
            record = self._processes.add(_with_terminal_defaults(process, start), key)
        elif record.confirmed:
            return self._processes.get(record.id)
        start.process_id = record.id
        await self._start(record, start)
        if not record.confirmed and self._intake.is_stalled(record):
            raise ServiceError(Reason.UNAVAILABLE, "the worker's disk is full; try again")
        # Not found if it ran so long ago that only the agent remembers its id.
        return self._processes.get(record.id)

    async def write_input(
        self, process_id: str, data: bytes, *, close: bool = False, request_id: str = ""
    ) -> bool:
        """Waits until the process has taken `data`. True if it takes no more input."""
        record = self._processes.require(process_id)
        if not (record.process.stdin or record.process.HasField("terminal")):
            return True
        request_id = request_id or new_id("req")
        # One writer at a time, so that the pieces of two writes never mix.
        lock = self._input_locks.setdefault(process_id, asyncio.Lock())
        try:
            async with asyncio.timeout(limits.CALL_SECONDS), lock:
                for start in range(0, len(data) or 1, MAX_CHUNK_BYTES):
                    self._processes.touch()
                    end = start + MAX_CHUNK_BYTES
                    piece = wire.Input(
                        process_id=process_id,
                        key=_key(f"input {start} {request_id}"),
                        data=data[start:end],
                        close=close and end >= len(data),
                    )
                    if record.ended:
                        return True
                    reply = await self._ask(Lane.INPUT, wire.Request(input=piece), math.inf)
                    if reply.input_closed:
                        return True
        except TimeoutError:
            raise ServiceError(
                Reason.UNAVAILABLE,
                "the process is not reading its input; repeat the write with the same request id",
            ) from None
        return False

    async def kill(self, process_id: str) -> None:
        """Ends the process's whole tree, also after the process itself has exited."""
        self._processes.require(process_id)
        await self._ask(Lane.KILL, wire.Request(kill=wire.Kill(process_id=process_id)))

    async def signal(self, process_id: str, number: int, *, request_id: str = "") -> None:
        """Signals the process's group. Does nothing once the process has ended."""
        if not 0 < number <= MAX_SIGNAL:
            raise ServiceError(
                Reason.INVALID_FIELD, f"signal must be from 1 to {MAX_SIGNAL}", field="signal"
            )
        if not self._processes.require(process_id).ended:
            key = _key(f"signal {request_id or new_id('req')}")
            signal = wire.Signal(process_id=process_id, key=key, number=number)
            await self._ask(Lane.SIGNAL, wire.Request(signal=signal))

    async def resize(self, process_id: str, terminal: Terminal) -> None:
        size = _terminal_size(terminal, "terminal")
        record = self._processes.require(process_id)
        if not record.process.HasField("terminal"):
            raise ServiceError(
                Reason.WRONG_STATE,
                f"process {process_id} was not started on a terminal",
                field="terminal",
            )
        if not record.ended:
            resize = wire.Resize(process_id=process_id, terminal=size)
            await self._ask(Lane.SIGNAL, wire.Request(resize=resize))
            record.process.terminal.rows = size.rows
            record.process.terminal.columns = size.columns

    async def manage_repl(self, request: wire.ManageRepl, request_id: str = "") -> list[wire.Repl]:
        """Makes, lists, interrupts, restarts or deletes shells or contexts."""
        request.key = _key(f"repl {request.action} {request_id or new_id('req')}")
        reply = await self._ask(Lane.SIGNAL, wire.Request(manage_repl=request))
        return repls.checked(reply.repls)

    async def dial(self, port: int) -> Stream:
        """A TCP connection to a server in the guest. It needs no network and no policy."""
        if not 0 < port <= _MAX_PORT:
            raise ServiceError(
                Reason.INVALID_FIELD, f"port must be from 1 to {_MAX_PORT}", field="port"
            )
        return await self.open_stream(wire.Open(dial=wire.Dial(port=port)))

    async def open_stream(self, request: wire.Open) -> Stream:
        """Opens a byte stream. It breaks when the VM pauses or ends. Its traffic is activity."""
        try:
            async with asyncio.timeout(limits.CALL_SECONDS):
                return await self._channel.open_stream(request)
        except TimeoutError:
            raise ServiceError(
                Reason.UNAVAILABLE, "the guest did not answer in time; try again"
            ) from None

    async def _try_out(self, argv: tuple[str, ...]) -> None:
        process = Process(id=new_id("prc"), argv=argv)
        process.timeout.FromSeconds(int(limits.CALL_SECONDS / 2))
        try:
            await self.start_process(process)
        except ServiceError as error:
            if error.reason is Reason.PROCESS_NOT_STARTED:
                return
            raise
        with suppress(TimeoutError):
            output = self._processes.read_output(process.id)
            async with asyncio.timeout(limits.CALL_SECONDS), aclosing(output):
                async for _ in output:
                    pass

    async def _start(self, record: Record, start: wire.Start) -> None:
        """Asks for a process. Its record is kept for as long as the process may be running."""
        intake = self._intake

        def make_request() -> wire.Request:
            intake.note_start_sent(record)
            return wire.Request(call=start) if start.HasField("repl") else wire.Request(start=start)

        def tidy() -> None:
            # A paused sandbox's files are being saved. The next handshake does it instead.
            if not self._channel.is_paused:
                intake.discard_if_unstarted(record)

        def on_reply() -> None:
            intake.note_start_answered(record)
            tidy()

        intake.starting[record.id] += 1
        try:
            await self._call(Call(Lane.START, make_request, limits.CALL_SECONDS, on_reply=on_reply))
        finally:
            intake.starting -= {record.id: 1}
            tidy()

    async def _ask(self, lane: Lane, request: wire.Request, timeout: float = 0) -> wire.Reply:
        """Makes a caller's request, which counts as activity."""
        self._processes.touch()
        return await self._call(Call(lane, lambda: request, timeout or limits.CALL_SECONDS))

    async def _call_or_defer(self, name: str, make_request: Callable[[], wire.Request]) -> None:
        call = Call(Lane.WORKER, make_request, limits.DEFER_AFTER_SECONDS, deferrable_as=name)
        with suppress(TimeoutError):
            _check_reply(await self._channel.call(call))

    async def _call(self, call: Call) -> wire.Reply:
        """Sends a request, and raises if the agent refuses it."""
        try:
            return _check_reply(await self._channel.call(call))
        except TimeoutError:
            raise ServiceError(
                Reason.UNAVAILABLE, "the guest's agent did not answer in time; try again"
            ) from None


def _check_reply(reply: wire.Reply) -> wire.Reply:
    if reply.HasField("failure"):
        raise refusal(reply.failure)
    return reply


def _key(text: str) -> bytes:
    return digest(text.encode())


def _check_size(size: int, name: str) -> None:
    if size > limits.MAX_REQUEST_BYTES:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED,
            f"{name} is larger than {limits.MAX_REQUEST_BYTES >> 10} KiB",
            field=name,
        )


def _terminal_size(terminal: Terminal, name: str) -> wire.TerminalSize:
    if not all(0 <= side <= _MAX_TERMINAL_SIDE for side in (terminal.rows, terminal.columns)):
        raise ServiceError(
            Reason.INVALID_FIELD,
            f"a terminal has 1 to {_MAX_TERMINAL_SIDE} rows and columns",
            field=name,
        )
    return wire.TerminalSize(rows=terminal.rows or 24, columns=terminal.columns or 80)


def _start_message(process: Process) -> wire.Start:
    _check_size(process.ByteSize(), "process")
    for name, texts in (
        ("argv", process.argv),
        ("env", [*process.env, *process.env.values()]),
        ("cwd", [process.cwd]),
        ("user", [process.user]),
    ):
        if any("\0" in text for text in texts):
            raise ServiceError(
                Reason.INVALID_FIELD, f"{name} must not contain NUL", field=f"process.{name}"
            )
    if not process.argv or not process.argv[0]:
        raise ServiceError(Reason.INVALID_FIELD, "argv must name a program", field="process.argv")
    start = wire.Start(
        process_id=process.id,
        argv=process.argv,
        env=process.env,
        cwd=process.cwd,
        user=process.user,
        timeout_seconds=max(0, process.timeout.ToNanoseconds() / 1e9),
        timeout_spares_descendants=process.timeout_spares_descendants,
        output_grace_seconds=max(0, process.output_grace.ToNanoseconds() / 1e9),
        stdin=process.stdin,
        repl=repls.repl_of(process),
    )
    if process.HasField("terminal"):
        start.terminal.CopyFrom(_terminal_size(process.terminal, "process.terminal"))
    return start


def _with_terminal_defaults(process: Process, start: wire.Start) -> Process:
    effective = Process()
    effective.CopyFrom(process)
    if start.HasField("terminal"):
        effective.terminal.rows = start.terminal.rows
        effective.terminal.columns = start.terminal.columns
    return effective
