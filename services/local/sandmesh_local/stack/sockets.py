"""Gives each socket between services to its one caller, by its group.

Only root can write in the stack's `rpc` folder. An unprivileged service listens in a folder of its
own, and the supervisor hard-links each socket from there. So no service can take another's name,
or leave a symbolic link where root will connect.
"""

import contextlib
import os
import stat
from pathlib import Path

from sandmesh_common.rpc import Service, socket_path
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_local.stack.layout import private_folder
from sandmesh_local.stack.users import UNPRIVILEGED, uid_of

# Health comes last, so that a service is not healthy before all of its callers can reach it.
CALLERS = {
    Service.GATEWAY: (Service.LOCAL,),
    Service.TOKENS: (Service.GATEWAY, Service.CONTROLLER, Service.LOCAL),
    Service.CONTROLLER: (Service.GATEWAY, Service.WORKER, Service.LOCAL),
    Service.WORKER: (Service.GATEWAY, Service.CONTROLLER),
}
# With public TLS, `up` calls the gateway behind its Envoy.
_MANAGEMENT = Path("gateway", "management-grpc.sock")


def share_sockets(settings: TransportSettings, callee: Service) -> None:
    """Opens to their callers the sockets that `callee` has made since the last call."""
    uid = uid_of(settings, callee)
    private = private_folder(settings, callee) / "run"
    if callee is Service.GATEWAY:
        _link(private / _MANAGEMENT, settings.run_dir / _MANAGEMENT, uid, uid)
    for caller in CALLERS.get(callee, ()):
        path, group = socket_path(settings, callee=callee, caller=caller), uid_of(settings, caller)
        if callee in UNPRIVILEGED:
            _link(private / path.relative_to(settings.run_dir), path, uid, group)
        else:
            with contextlib.suppress(FileNotFoundError):
                _open_to(path, group)


def _link(source: Path, target: Path, owner: int, group: int) -> None:
    """Hard-links a service's socket to `target`, without following a symbolic link.

    The service can replace `source` and its folder at any moment.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), contextlib.ExitStack() as undo:
        folder = os.open(source.parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        undo.callback(os.close, folder)
        socket = os.open(source.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        undo.callback(os.close, socket)
        status = os.fstat(socket)
        if not stat.S_ISSOCK(status.st_mode) or status.st_uid != owner:
            return
        if target.exists() and os.path.samestat(status, target.stat()):
            return
        target.parent.mkdir(mode=0o700, exist_ok=True)
        temporary = target.with_suffix(".new")
        temporary.unlink(missing_ok=True)
        # With a `dir_fd`, Python calls linkat, which alone can follow a link of /proc's.
        os.link(f"/proc/self/fd/{socket}", temporary, src_dir_fd=folder)
        _open_to(temporary, group)
        temporary.replace(target)


def _open_to(socket: Path, group: int) -> None:
    status, mode = socket.stat(), 0o660 if group else 0o600
    if (status.st_gid, stat.S_IMODE(status.st_mode)) != (group, mode):
        os.chown(socket, -1, group)
        socket.chmod(mode)
