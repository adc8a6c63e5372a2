"""The byte stream to the worker: a virtio-serial port, or the latest vsock connection."""

import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from sandmesh_guest import framing
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1 import agent_pb2 as wire

VSOCK_PORT = 1024
SERIAL_PORT_NAME = b"sandmesh.agent"
_PORTS = "/sys/class/virtio-ports"
_PORT_WAIT_SECONDS = 30
# Edge-triggered, because a serial port whose host is away always polls as hung up.
_READ = select.EPOLLIN | select.EPOLLET
# A serial port gives one page for each buffer of a read, however large that is.
_PAGE_BYTES = 4096
# From about 32 KiB, the kernel spreads a vsock packet over several buffers. Firecracker before 1.14
# sends the first of those twice if its socket fills between them.
_WRITE_BYTES = 31 << 10


class Link:
    """Sends and receives frames.

    It drops what it cannot deliver: the next conversation repeats whatever matters.
    """

    def __init__(self, loop: Loop, receive: Callable[[wire.HostFrame], None]) -> None:
        self._loop = loop
        self._receive = receive
        self._descriptor: int | None = None
        self._decoder = framing.Decoder()
        self._outgoing = bytearray()
        self._incoming = memoryview(bytearray(framing.MAX_CHUNK_BYTES))
        self._pages = [
            self._incoming[start : start + _PAGE_BYTES]
            for start in range(0, len(self._incoming), _PAGE_BYTES)
        ]
        self._blocked = False
        self._greeted = False
        self._turn_is_over = False
        # Rises with each conversation, so that a late answer never reaches the wrong one.
        self.conversation = 0

    def attach(self, descriptor: int) -> None:
        """Switches to a new connection, and closes the old one."""
        if self._descriptor is not None:
            self._loop.close(self._descriptor)
        self._descriptor = descriptor
        self._decoder = framing.Decoder()
        self._outgoing.clear()
        self._blocked = self._greeted = False
        self._watch(descriptor)

    def greet(self, welcome: wire.Welcome) -> None:
        """Starts a new conversation: drops unsent frames, and queues a marker and `welcome`."""
        self.conversation += 1
        self._greeted = True
        self._outgoing[:] = framing.MARKER
        self.send(wire.GuestFrame(welcome=welcome))

    def send(self, frame: wire.GuestFrame) -> None:
        if self._greeted:
            self._outgoing += framing.encode(frame.SerializeToString())

    def flush(self) -> None:
        if self._descriptor is None:
            return
        try:
            while self._outgoing:
                del self._outgoing[: os.write(self._descriptor, self._outgoing[:_WRITE_BYTES])]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()
            self._greeted = False
        if self._blocked != bool(self._outgoing):
            self._blocked = not self._blocked
            self._watch(self._descriptor)

    def end_turn(self) -> None:
        """Flushes, and reads no more until the loop has served the other descriptors.

        It follows slow work. The worker refills its window at each answer, so reading on would
        hold up every command's output until its whole queue was served.
        """
        self.flush()
        self._turn_is_over = True

    def _watch(self, descriptor: int) -> None:
        """Sets the events to wait for. The loop then reports bytes that are already there, too."""
        events = _READ | select.EPOLLOUT if self._blocked else _READ
        self._loop.watch(descriptor, events, self._read)

    def _read(self) -> None:
        self._turn_is_over = False
        while self._descriptor is not None:
            if self._turn_is_over:
                self._watch(self._descriptor)
                return
            try:
                count = os.readv(self._descriptor, self._pages)
            except OSError:
                return
            if not count:
                return
            self._decoder.feed(self._incoming[:count])
            try:
                while (payload := self._decoder.take()) is not None:
                    self._receive(wire.HostFrame.FromString(payload))
            except (framing.FramingError, DecodeError):
                # The end of a frame that a reset cut. A marker comes next.
                continue


def listen(link: Link, loop: Loop, channel: str) -> None:
    """Attaches the link to the serial port, or to each vsock connection from the host."""
    if channel != "vsock":
        link.attach(_open_serial_port())
        return
    listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
    listener.listen()
    listener.setblocking(False)

    def accept() -> None:
        # Just after a restore, a connection can be reset before it is accepted.
        with suppress(OSError):
            connection, (peer, _) = listener.accept()
            with connection:
                if peer == socket.VMADDR_CID_HOST:
                    connection.setblocking(False)
                    link.attach(connection.detach())

    loop.watch(listener.fileno(), select.EPOLLIN, accept)


def _open_serial_port() -> int:
    """Waits for the agent's port and opens it. The VMM names ports just after they appear."""
    deadline = time.monotonic() + _PORT_WAIT_SECONDS
    while time.monotonic() < deadline:
        for port in os.listdir(_PORTS):
            if read_file(f"{_PORTS}/{port}/name").strip() == SERIAL_PORT_NAME:
                return os.open(f"/dev/{port}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.01)
    raise SystemExit("sandmesh: the VM has no serial port for the agent")
