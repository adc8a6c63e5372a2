"""Turns a booted or restored guest into one particular sandbox."""

import os
import socket
import struct
import time
from contextlib import suppress
from fcntl import ioctl

from sandmesh_guest.agent import boot, network
from sandmesh_guest.agent.trust import Trust
from sandmesh_guest.system_files import read_file, write_file
from sandmesh_guest.v1 import agent_pb2 as wire

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_OWN_ADDRESS = b"127.0.1.1"
_LOCALHOST = [b"127.0.0.1\tlocalhost", b"::1\tlocalhost ip6-localhost ip6-loopback"]

# Names and values. Of two with one name, the later counts.
Variables = tuple[tuple[str, str], ...]


def set_clock(unix_nanos: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, unix_nanos)


class Identity:
    """The sandbox's host name, network, trusted CA and defaults for commands."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self.hostname = ""
        self._unwritten_names: tuple[bytes, bytes] | None = None
        self._network = wire.Network()
        # Defaults for commands.
        self.user = ""
        self.cwd = ""
        self.env: Variables = ()
        self.building = False

    @property
    def address(self) -> str:
        return self._network.address

    def apply(self, prepare: wire.Prepare) -> None:
        """Sets the clock and entropy, and whatever else differs from last time.

        So a wake keeps the user's own changes. `write_names` must follow before the next request is
        served.
        """
        set_clock(prepare.unix_nanos)
        entropy = prepare.entropy
        credit = struct.pack("ii", 8 * len(entropy), len(entropy))
        ioctl(self._random, _RNDADDENTROPY, credit + entropy)
        ioctl(self._random, _RNDRESEEDCRNG)
        # No file is worth a sandbox that cannot wake: its user may have filled or locked them.
        if prepare.hostname != self.hostname:
            socket.sethostname(prepare.hostname)
            self.hostname = prepare.hostname
            self._unwritten_names = prepare.hostname.encode(), prepare.machine_id.encode()
        if prepare.HasField("network") and prepare.network != self._network:
            wanted = prepare.network
            network.configure(wanted.address, wanted.prefix, wanted.gateway)
            self._network.CopyFrom(wanted)
            with suppress(OSError):
                write_resolver_file(wanted.gateway)
        if prepare.ca_certificate not in (b"", self._trust.certificate):
            with suppress(OSError):
                self._trust.install(prepare.ca_certificate, prepare.env, prepare.cwd)
        if prepare.building:
            boot.uncover_image()
        self.user, self.cwd, self.building = prepare.user, prepare.cwd, prepare.building
        self.env = (*self._trust.environment.items(), *prepare.env.items())

    def write_names(self) -> None:
        """Writes a changed host name and machine id to /etc."""
        names, self._unwritten_names = self._unwritten_names, None
        if names:
            with suppress(OSError):
                write_name_files(*names)


def write_resolver_file(gateway: str) -> None:
    write_file("/etc/resolv.conf", f"nameserver {gateway}\n".encode())


def write_name_files(hostname: bytes, machine_id: bytes) -> None:
    write_file("/etc/machine-id", machine_id + b"\n")
    write_file("/etc/hostname", hostname + b"\n")
    hosts = read_file("/etc/hosts")
    lines = [line for line in hosts.splitlines() if line.split()[:1] != [_OWN_ADDRESS]]
    if b"localhost" not in hosts:
        lines[:0] = _LOCALHOST
    write_file("/etc/hosts", b"\n".join([*lines, _OWN_ADDRESS + b"\t" + hostname, b""]))
