"""A network stack with root behind a slot's real tap, where a VM would be."""

import contextlib
import fcntl
import os
import select
import socket
import struct
import threading

import dns.message
import dns.rcode

from sandmesh_worker.network.slots import (
    GUEST_ADDRESS,
    GUEST_GATEWAY,
    GUEST_MAC,
    GUEST_PREFIX,
    TAP,
    Slot,
)
from tests.egress.namespaces import Namespace

# For what must get no answer. The far end's record is the judge, not this.
BRIEFLY_SECONDS = 0.2


def _open_tap(namespace: Namespace, name: str) -> int:
    with namespace.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
    # TUNSETIFF, with IFF_TAP, IFF_NO_PI and IFF_VNET_HDR as the VMMs ask for them.
    fcntl.ioctl(descriptor, 0x400454CA, struct.pack("16sH22x", name.encode(), 0x5002))
    return descriptor


def echoes(connection: socket.socket) -> bool:
    connection.sendall(b"hello")
    return connection.recv(5) == b"hello"


class FakeGuest:
    def __init__(self, slot: Slot, sandbox_id: str) -> None:
        self.slot, self.id = slot, sandbox_id
        self.namespace = Namespace()
        self._sockets = contextlib.ExitStack()
        with contextlib.closing(Namespace(slot.namespace)) as inside:
            self._taps = [_open_tap(inside, TAP), _open_tap(self.namespace, "eth0")]
        self._stop = os.eventfd(0)
        self._relay = threading.Thread(target=self._carry_frames)
        self._relay.start()
        self.namespace.run(
            f"ip link set eth0 address {GUEST_MAC} txqueuelen 10000 up",
            f"ip address add {GUEST_ADDRESS}/{GUEST_PREFIX} dev eth0",
            f"ip route add default via {GUEST_GATEWAY}",
        )

    def _carry_frames(self) -> None:
        other = dict(zip(self._taps, reversed(self._taps), strict=True))
        poller = select.poll()
        for descriptor in (*self._taps, self._stop):
            poller.register(descriptor, select.POLLIN)
        while self._stop not in (ready := dict(poller.poll())):
            for tap in ready:
                with contextlib.suppress(OSError):
                    os.write(other[tap], os.read(tap, 65536))

    def open(self, *kind, **options) -> socket.socket:
        return self._sockets.enter_context(self.namespace.open(*kind, **options))

    def connect(self, address: str, port: int, kind: int = socket.SOCK_STREAM):
        connection = self.open(kind)
        connection.connect((address, port))
        return connection

    def reaches(self, address: str, port: int, kind: int = socket.SOCK_STREAM) -> bool:
        """False only for a prompt refusal: a silent drop fails the test."""
        try:
            with self.connect(address, port, kind) as connection:
                return echoes(connection)
        except ConnectionError:
            return False

    def attempt(self, address: str, port: int, source: str = GUEST_ADDRESS) -> None:
        """Sends TCP, UDP and ICMP, and waits only briefly for what may never come."""
        for kind, protocol in (
            (socket.SOCK_RAW, 1),
            (socket.SOCK_DGRAM, 0),
            (socket.SOCK_STREAM, 0),
        ):
            sender = self.namespace.open(kind, protocol)
            with sender, contextlib.suppress(ConnectionError, TimeoutError):
                sender.settimeout(BRIEFLY_SECONDS)
                sender.bind((source, 0))
                sender.connect((address, port))
                sender.send(bytes.fromhex("0800f7ff00000000"))

    def exchange(self, packet: bytes, server: str = GUEST_GATEWAY, *, tcp: bool = False) -> bytes:
        with self.connect(server, 53, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as link:
            link.sendall(len(packet).to_bytes(2) + packet if tcp else packet)
            if not tcp:
                return link.recv(65536)
            with link.makefile("rb") as stream:
                return stream.read(int.from_bytes(stream.read(2)))

    def ask(self, name: str, kind: str = "A", server: str = GUEST_GATEWAY, *, tcp: bool = False):
        query = dns.message.make_query(name, kind)
        response = dns.message.from_wire(self.exchange(query.to_wire(), server, tcp=tcp))
        assert query.is_response(response)
        return response

    def resolve(self, name: str, **options) -> list[str] | str:
        """The addresses, or the error's name."""
        response = self.ask(name, **options)
        if response.rcode():
            return dns.rcode.to_text(response.rcode())
        return sorted(str(record) for records in response.answer for record in records)

    def close(self) -> None:
        self._sockets.close()
        os.eventfd_write(self._stop, 1)
        self._relay.join()
        for descriptor in (*self._taps, self._stop):
            os.close(descriptor)
        self.namespace.close()
