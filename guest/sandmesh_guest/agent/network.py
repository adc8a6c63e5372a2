"""Configures the guest's one network interface, without any tool from the image."""

import os
import socket
import struct
from contextlib import suppress
from fcntl import ioctl

from sandmesh_guest.agent.linux import write_setting

_SIOCADDRT = 0x890B
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_IFF_UP_AND_MULTICAST = 0x1001
_RTF_UP_AND_GATEWAY = 0x3


def bring_up(interface: str) -> None:
    _set(interface, _SIOCSIFFLAGS, struct.pack("H", _IFF_UP_AND_MULTICAST))


def configure(address: str, prefix: int, gateway: str) -> None:
    interface = min(name for name in os.listdir("/sys/class/net") if name.startswith("eth"))
    with suppress(FileNotFoundError):
        write_setting(f"/proc/sys/net/ipv6/conf/{interface}/disable_ipv6", 1)
    mask = (0xFFFFFFFF << (32 - prefix) & 0xFFFFFFFF).to_bytes(4, "big")
    # Going down drops the routes of an earlier address.
    _set(interface, _SIOCSIFFLAGS, b"")
    _set(interface, _SIOCSIFADDR, _address(socket.inet_aton(address)))
    _set(interface, _SIOCSIFNETMASK, _address(mask))
    bring_up(interface)
    anywhere, via = _address(bytes(4)), _address(socket.inet_aton(gateway))
    route = struct.pack("L16s16s16sH", 0, anywhere, via, anywhere, _RTF_UP_AND_GATEWAY)
    _control(_SIOCADDRT, route.ljust(120, b"\0"))


def _address(packed: bytes) -> bytes:
    return struct.pack("HH4s8x", socket.AF_INET, 0, packed)


def _set(interface: str, request: int, value: bytes) -> None:
    _control(request, struct.pack("16s24s", interface.encode(), value))


def _control(request: int, argument: bytes) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        ioctl(control, request, argument)
