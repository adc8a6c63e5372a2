"""The connection to an agent, which reconnects and repeats requests after each reset."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from sandmesh._backoff import Backoff
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.calls import Call, Calls, ping
from sandmesh_worker.guest.faults import GuestFault
from sandmesh_worker.guest.intake import Intake
from sandmesh_worker.guest.limits import Lane
from sandmesh_worker.guest.outbox import Outbox
from sandmesh_worker.guest.streams import Stream, Streams

Connect = Callable[[], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]

# Released agents live on inside snapshots, so this does not rise with `framing.VERSION`.
_OLDEST_VERSION = 2
_READ_BYTES = 256 << 10
_TICK_SECONDS = limits.DISK_RETRY_SECONDS
# A hello can be lost in a reset, or be slow. The wait doubles between these.
_HELLO_SECONDS = (1.0, 8.0)
_RECONNECT_SECONDS = (0.005, 0.25)
# How far a guest may run ahead of its rate.
_BURST_SECONDS = 0.1
# Other tasks get a turn after this much of a guest's rate: ten frames, or 512 KiB.
_TURN_SECONDS = 0.002


class Channel:
    """Sends requests to an agent, dispatches its frames, and notices when it is silent."""

    def __init__(self, connect: Connect, intake: Intake, touch: Callable[[], None]) -> None:
        self._connect = connect
        self._intake = intake
        self._calls = Calls(self._send_request)
        self._running = asyncio.Event()
        self._running.set()
        self._outbox: Outbox | None = None
        self._welcomed = False
        self.ever_welcomed = False
        self._resumed = self._calls_wait = False
        self._silent_seconds = 0.0
        # Since the last tick.
        self._heard = False
        self._paid_until = 0.0
        self._cost_of_turn = 0.0
        self._ended: ServiceError | None = None
        self._streams = Streams(self._send_stream_frame, touch)
        # Set at a welcome, a pause and the end, for those who wait to open a stream.
        self._changed = asyncio.Event()

    async def run(self) -> None:
        self._ended = None
        ended = ServiceError(Reason.UNAVAILABLE, "the sandbox stopped before its agent answered")
        tasks = [asyncio.create_task(self._keep_connected()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except GuestFault as fault:
            ended = ServiceError(Reason.GUEST_FAILED, str(fault))
            raise
        finally:
            self._ended = ended
            self._streams.fail_all(ended)
            self._changed.set()
            self._calls.fail_all(ended)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def is_paused(self) -> bool:
        return not self._running.is_set()

    def pause(self, *, calls_wait: bool = False) -> None:
        self._calls_wait = calls_wait
        # The stream stays open and silent: under QEMU, a write or a close would change the
        # guest's memory while it is being saved.
        self._running.clear()
        self._cut_streams("the sandbox was paused, suspended or copied")
        self._changed.set()

    def resume(self) -> None:
        if not self._running.is_set():
            self._silent_seconds = 0
            self._running.set()
            self._resumed = self._outbox is not None
            self._reset()

    async def call(self, call: Call) -> wire.Reply:
        """Sends a request, again after each reset, until it is answered. Raises `TimeoutError`."""
        self._require_running()
        return await self._calls.make(call)

    def require_capacity(self, lane: Lane) -> None:
        """Raises if `call` would refuse a request now, without sending it."""
        self._require_running()
        self._calls.require_capacity(lane)

    async def open_stream(self, request: wire.Open) -> Stream:
        self._require_running()
        while not self._welcomed or self.is_paused:
            self._changed.clear()
            await self._changed.wait()
            self._require_running()
        stream = self._streams.start(request)
        try:
            await stream.opened()
        except BaseException:
            stream.close()
            raise
        return stream

    def _require_running(self) -> None:
        if self._ended:
            raise ServiceError(self._ended.reason, self._ended.message)
        if self.is_paused and not self._calls_wait:
            raise ServiceError(Reason.WRONG_STATE, "the sandbox is paused; wake it first")

    def _cut_streams(self, why: str) -> None:
        self._streams.fail_all(ServiceError(Reason.UNAVAILABLE, f"{why}; try again"))
        if self._outbox:
            self._outbox.drop_bulk()

    async def _watch(self) -> None:
        """Times requests out. Pings a silent agent, then reconnects, then gives it up.

        It counts time in ticks, so that neither a pause nor a stalled worker counts.
        """
        while True:
            await self._running.wait()
            # On one beat with every other channel, so that the worker wakes once for them all.
            half = _TICK_SECONDS / 2
            await asyncio.sleep(3 * half - (time.monotonic() + half) % _TICK_SECONDS)
            self._silent_seconds += _TICK_SECONDS
            timeout = limits.LOST_AFTER_SECONDS if self.ever_welcomed else limits.BOOT_SECONDS
            if not self._running.is_set():
                continue
            if self._silent_seconds >= timeout:
                raise GuestFault(f"the guest's agent has not answered for {timeout} seconds")
            if self.ever_welcomed:
                self._calls.tick(_TICK_SECONDS, heard=self._heard)
            self._heard = False
            if self._welcomed and self._silent_seconds % limits.RECONNECT_AFTER_SECONDS == 0:
                self._reset()
            elif self._silent_seconds % limits.PING_AFTER_SECONDS == 0:
                self._send_request(ping())
            self._acknowledge(self._intake.retries())

    async def _keep_connected(self) -> None:
        backoff = Backoff(*_RECONNECT_SECONDS)
        while True:
            await self._running.wait()
            began = time.monotonic()
            with suppress(OSError):
                reader, writer = await self._connect()
                self._outbox = outbox = Outbox(writer)
                try:
                    await self._converse(reader)
                finally:
                    self._reset()
                    await outbox.closed()
            if self._resumed or time.monotonic() - began > _RECONNECT_SECONDS[1]:
                backoff.reset()
            # A reset of our own says nothing against the guest, and a caller is waiting.
            if self._resumed:
                self._resumed = False
            else:
                await asyncio.sleep(backoff.next_delay())

    def _reset(self) -> None:
        outbox, self._outbox = self._outbox, None
        self._welcomed = False
        self._calls.disconnect()
        self._cut_streams("the connection to the sandbox was reset")
        if outbox:
            outbox.abort()

    async def _converse(self, reader: asyncio.StreamReader) -> None:
        decoder = framing.Decoder()
        welcome = await self._handshake(reader, decoder)
        if not _OLDEST_VERSION <= welcome.version <= framing.VERSION:
            raise GuestFault(f"the agent speaks protocol {welcome.version}; this worker does not")
        self._intake.welcome(welcome)
        self._welcomed = self.ever_welcomed = True
        self._silent_seconds, self._heard = 0, True
        self._changed.set()
        self._calls.connect()
        while self._welcomed:
            try:
                while self._welcomed and (payload := decoder.take()) is not None:
                    self._dispatch(wire.GuestFrame.FromString(payload))
                    await self._pace(1 / limits.MAX_FRAMES_PER_SECOND)
            except (framing.FramingError, DecodeError) as error:
                raise GuestFault("the guest's agent sent bytes that are not a message") from error
            self._acknowledge(self._intake.acknowledgements())
            if decoder.feed(await self._read(reader)):
                raise GuestFault("the guest's agent began a conversation unasked")

    async def _handshake(
        self, reader: asyncio.StreamReader, decoder: framing.Decoder
    ) -> wire.Welcome:
        backoff = Backoff(*_HELLO_SECONDS)
        stale_bytes = 0
        nonces: set[bytes] = set()
        while True:
            await self._running.wait()
            nonces.add(nonce := os.urandom(16))
            hello = wire.Hello(version=framing.VERSION, nonce=nonce, offsets=self._intake.offsets())
            self._write(framing.MARKER + _encode(wire.HostFrame(hello=hello)))
            first = False
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff.next_delay()) as waiting:
                    while True:
                        data = await self._read(reader)
                        stale_bytes += len(data)
                        if stale_bytes > limits.MAX_STALE_BYTES:
                            raise GuestFault("the guest's agent sent no greeting, only noise")
                        first = decoder.feed(data) or first
                        with suppress(framing.FramingError, DecodeError):
                            if first and (payload := decoder.take()) is not None:
                                first = False
                                welcome = wire.GuestFrame.FromString(payload).welcome
                                if welcome.nonce == nonce:
                                    return welcome
                                if welcome.nonce in nonces:
                                    # The agent is only slow. With another hello, its next
                                    # answer would be out of date as well.
                                    now = asyncio.get_running_loop().time()
                                    waiting.reschedule(now + limits.RECONNECT_AFTER_SECONDS)

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        data = await reader.read(_READ_BYTES)
        if not data or self._outbox is None:
            raise ConnectionResetError
        await self._pace(max(len(data) / limits.MAX_BYTES_PER_SECOND, 1e-4))
        return data

    async def _pace(self, cost: float) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - _BURST_SECONDS) + cost
        self._cost_of_turn += cost
        ahead = self._paid_until > now + 0.005
        if ahead or self._cost_of_turn >= _TURN_SECONDS:
            self._cost_of_turn = 0
            await asyncio.sleep(self._paid_until - now if ahead else 0)

    def _dispatch(self, frame: wire.GuestFrame) -> None:
        self._silent_seconds, self._heard = 0, True
        match kind := frame.WhichOneof("body"):
            case "reply":
                self._calls.accept(frame.reply)
            case "started" | "output" | "ended":
                self._intake.accept(getattr(frame, kind))
            case "stream":
                self._streams.accept(frame.stream)
            case _:
                raise GuestFault("the guest's agent sent a message of no known kind")

    def _send_request(self, request: wire.Request) -> None:
        if self._welcomed:
            self._write(_encode(wire.HostFrame(request=request)))

    def _send_stream_frame(self, frame: wire.StreamFrame) -> None:
        self._write(_encode(wire.HostFrame(stream=frame)), bulk=True)

    def _acknowledge(self, acknowledgements: list[wire.Acknowledgement]) -> None:
        if self._welcomed and acknowledgements:
            frames = (wire.HostFrame(acknowledgement=each) for each in acknowledgements)
            self._write(b"".join(map(_encode, frames)))

    def _write(self, data: bytes, *, bulk: bool = False) -> None:
        """Writes if the connection is up. The next handshake makes good whatever is dropped."""
        if self._outbox is None or not self._running.is_set():
            return
        self._outbox.write(data, bulk=bulk)
        if self._outbox.unsent_bytes > limits.MAX_UNSENT_BYTES:
            self._reset()


def _encode(frame: wire.HostFrame) -> bytes:
    return framing.encode(frame.SerializeToString())
