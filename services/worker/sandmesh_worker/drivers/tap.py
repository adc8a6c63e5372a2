"""Opens a slot's tap device."""

import fcntl
import os
import socket
import struct

TUNSETIFF = 0x400454CA
TUNSETPERSIST = 0x400454CB
TUNSETOWNER = 0x400454CC
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000


def open_tap(name: str, owner: int) -> int:
    """Attaches to a tap in the calling thread's namespace, and reserves it for `owner`."""
    try:
        # Attaching would otherwise make a new tap, which leads nowhere.
        socket.if_nametoindex(name)
    except OSError:
        raise OSError(f"the network namespace has no tap named {name!r}") from None
    return attach(name, TUNSETOWNER, owner)


def attach(name: str, option: int, value: int) -> int:
    """Opens a tap, which is made if need be, and sets one option of it."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    try:
        request = struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
        fcntl.ioctl(descriptor, TUNSETIFF, request)
        fcntl.ioctl(descriptor, option, value)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
