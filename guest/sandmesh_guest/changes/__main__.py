"""Waits in the background for one job, and answers it.

A worker starts this in a VM that has no sandbox's disk yet, and saves that VM. Each comparison
restores it, with the disks past the end of the filesystem on its writable device.
"""

import gc
import io
import os
import socket
import sys

from sandmesh_guest.agent import linux
from sandmesh_guest.changes import limits
from sandmesh_guest.changes.comparison import Comparison
from sandmesh_guest.changes.mounts import KernelLog
from sandmesh_guest.changes.walk import DamageError
from sandmesh_guest.descriptors import WRITABLE_DISK
from sandmesh_guest.v1.comparison_pb2 import Finding, Job, Ranges

_FOLDER = "/run/changes"
# The walk's calls for each level of folders, with some to spare.
_FRAMES_PER_LEVEL = 5


def serve(connection: socket.socket, device: int, folder: str, log: KernelLog) -> None:
    """Answers the job that arrives on `connection`."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES_PER_LEVEL * limits.MAX_DEPTH))
    with connection.makefile("rb") as reader, connection.makefile("wb", 64 << 10) as writer:

        def send(finding: Finding) -> None:
            encoded = finding.SerializeToString()
            writer.write(limits.LENGTH.pack(len(encoded)) + encoded)

        job = Job.FromString(_receive(reader))
        try:
            comparison = Comparison(job, device, folder, lambda d: send(Finding(difference=d)))
            send(Finding(mounted=True))
            writer.flush()
            comparison.prepare()
            truncated = comparison.run(list(Ranges.FromString(_receive(reader)).edges))
            log.check()
        except DamageError as error:
            send(Finding(damage=str(error)))
        except OSError as error:
            send(Finding(damage=error.strerror or type(error).__name__))
        else:
            send(Finding(end=Finding.End(truncated=truncated)))


def _receive(reader: io.BufferedIOBase) -> bytes:
    return reader.read(*limits.LENGTH.unpack(reader.read(limits.LENGTH.size)))


def main() -> None:
    linux.mount("changes", _FOLDER, "tmpfs", options="size=64m")
    device = os.open(f"/proc/1/fd/{WRITABLE_DISK}", os.O_RDWR)
    # This loads the driver.
    os.close(os.open("/dev/loop-control", os.O_RDONLY))
    listener, log = socket.create_server(("127.0.0.1", limits.PORT)), KernelLog()
    if not os.fork():
        gc.collect()
        gc.freeze()
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serve(connection, device, _FOLDER, log)


if __name__ == "__main__":
    main()
