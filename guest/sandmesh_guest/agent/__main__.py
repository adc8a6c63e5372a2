"""Boots the guest, then serves the worker for ever."""

import gc
import os
import signal
import sys

from sandmesh_guest.agent import boot, linux
from sandmesh_guest.agent.cgroups import Cgroups
from sandmesh_guest.agent.disk import Disk
from sandmesh_guest.agent.identity import Identity
from sandmesh_guest.agent.link import listen
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.server import Server
from sandmesh_guest.agent.trust import Trust

# What `reboot`, `halt` and `poweroff` send to process 1.
_SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    if os.getpid() != 1 or not os.path.exists("/agent/roots.pem"):
        sys.exit("the agent runs only as process 1 of a Sandmesh guest")
    sys.path.clear()
    sys.path_importer_cache.clear()
    boot.set_up_system(boot.enter_root())
    loop = Loop()
    server = Server(loop, Identity(Trust(loop)), Cgroups(), Disk(loop))

    def shut_down() -> None:
        os.sync()
        linux.end_machine()

    # Commands would inherit Python's ignoring of these. For process 1, the default ignores too.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    loop.on_signals(_SHUTDOWN_SIGNALS, shut_down)
    loop.on_child_exit(server.reap)
    listen(server.link, loop, boot.kernel_argument("sandmesh.channel"))
    # A collection would touch, and so unshare, every page of what the snapshot holds.
    gc.collect()
    gc.freeze()
    while True:
        loop.run_once(server.needs_ticks)
        server.tick()


if __name__ == "__main__":
    main()
