"""Prepares each start of the gateway, the token service and the controller as its own user."""

import os
from pathlib import Path

from sandmesh_common.confinement import view
from sandmesh_common.confinement.ownership import hand_over
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service, socket_path
from sandmesh_common.settings import Settings
from sandmesh_local.stack import processes
from sandmesh_local.stack.inputs import COPIES, Inputs
from sandmesh_local.stack.layout import private_folder
from sandmesh_local.stack.sockets import CALLERS
from sandmesh_local.stack.users import uid_of

# Where a service sees the stack's `rpc` folder. Its own is in the usual place.
_SHARED_SOCKETS = Path("/rpc")


def prepare(settings: Settings, service: Service) -> dict[str, str]:
    """Makes the service's folders, and returns its whole environment."""
    if settings.tls_folder:
        raise StartupError("SANDMESH_TLS_FOLDER is for a fleet; unset it for `sandmesh up`")
    clear(settings, service)
    uid = uid_of(settings, service)
    state = settings.make_state_dir(service)
    hand_over(state, uid)
    writable = {
        str(settings.run_dir): str(_make_private_folder(settings, service, uid)),
        str(state): str(state),
    }
    inputs = Inputs(settings, service, os.environ)
    inputs.copy_files()
    readable = {
        **{folder: folder for folder in inputs.folders},
        str(_SHARED_SOCKETS): str(settings.make_run_dir("rpc", mode=0o711)),
        str(COPIES): str(private_folder(settings, service) / "copies"),
    }
    confinement = view.Confinement(
        uid=uid, writable=writable, readable=readable, hidden=[str(settings.home)]
    )
    return inputs.variables | {view.VARIABLE: confinement.dumps()}


def clear(settings: Settings, service: Service) -> None:
    """Removes what a service that has ended has left: its processes, and its run folder."""
    processes.kill_all_of(uid_of(settings, service))
    folder = private_folder(settings, service)
    # Unlike `rmtree`, it copes with any depth.
    if folder.exists() and processes.output_of("rm", "-rf", "--", str(folder)) is None:
        raise OSError(f"cannot remove {folder}")


def _make_private_folder(settings: Settings, service: Service, uid: int) -> Path:
    """Returns what the service will take for the stack's run folder."""
    folder = private_folder(settings, service)
    settings.make_run_dir(folder.parent.name, mode=0o700)
    run = folder / "run"
    (run / "rpc").mkdir(parents=True)
    (folder / "copies").mkdir()
    for callee, callers in CALLERS.items():
        if service in callers:
            name = socket_path(settings, callee=callee, caller=service).name
            (run / "rpc" / name).symlink_to(_SHARED_SOCKETS / name)
    hand_over(run, uid)
    return run
