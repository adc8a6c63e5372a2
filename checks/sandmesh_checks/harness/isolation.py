"""Moves this process to a network namespace with only loopback, so that nothing can leave."""

import ctypes
import fcntl
import os
import socket
import struct

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


def isolate_network() -> None:
    """Moves the calling thread to a new namespace, and unsets the proxy variables.

    Call it before any thread starts: a namespace belongs to a thread and those that it makes.
    """
    # System calls only: a small host may have no `ip`.
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "making a network namespace needs root")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    # A proxy of the machine's cannot be reached from here.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
