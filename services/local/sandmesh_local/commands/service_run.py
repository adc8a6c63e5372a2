"""`sandmesh service run`: the main process of a stack's systemd unit.

It starts the stack, restarts a supervisor that dies, and turns SIGTERM into `down --force`.
"""

import contextlib
import signal
import time

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings, load_settings
from sandmesh_local import limits
from sandmesh_local.commands.down import down, is_present
from sandmesh_local.commands.up import check_host, finish_start, start_anew
from sandmesh_local.stack import processes
from sandmesh_local.stack.layout import command_lock
from sandmesh_local.stack.processes import SUPERVISOR, Process
from sandmesh_local.stack.state import read_state
from sandmesh_local.stack.systemd import Notifier
from sandmesh_local.terminal import printable, say


class _StopSignal:
    """Notes SIGTERM and SIGINT. The first also raises, to end a start that is under way."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def _handle(self, _number: int, _frame: object) -> None:
        if not self.received:
            self.received = True
            raise KeyboardInterrupt


def run() -> None:
    notifier = Notifier()
    try:
        _run(load_settings(), notifier)
    except (StartupError, OSError) as error:
        causes = error.args if isinstance(error, StartupError) else [str(error)]
        notifier.send(STATUS=printable("; ".join(causes)))
        raise


def _run(settings: Settings, notifier: Notifier) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        stop = _StopSignal()
        supervisor: Process | None = _start(settings, notifier)
        while supervisor and not stop.received:
            if supervisor.ended(within=5 * limits.POLL_SECONDS):
                supervisor = _replace(settings, supervisor)
        stop.received = True
    notifier.send(STOPPING=1, STATUS="Suspending the sandboxes")
    # Forced, since what is still running when this process ends has nobody to look after it.
    down(settings, force=True)
    notifier.send(STATUS="")


def _start(settings: Settings, notifier: Notifier) -> Process:
    check_host(settings)
    status = f"Serving {settings.management_url}"
    with command_lock(settings):
        # Services that were started by hand are in a login session, and would end with it.
        supervisor = start_anew(settings)
        try:
            finish_start(settings, profile=False)
        except StartupError as error:
            # It stays up: a full disk, for one, is cured by deleting sandboxes through it.
            say(f"Warning: {error}")
            status += f", but at the start: {printable(str(error))}"
    notifier.send(READY=1, STATUS=status)
    return supervisor


def _replace(settings: Settings, ended: Process) -> Process | None:
    """Starts another supervisor, which adopts the services, unless the stack was told to stop."""
    with command_lock(settings):
        state = read_state(settings)
        if not is_present(settings) or (state and state.stopping):
            return None
        say(f"The supervisor {processes.describe_end(ended.status)}; starting another")
        supervisor = processes.find(settings, SUPERVISOR) or processes.start(settings, SUPERVISOR)
    time.sleep(limits.SUPERVISOR_RESTART_SECONDS)
    return supervisor
