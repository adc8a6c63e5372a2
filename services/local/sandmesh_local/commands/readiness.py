"""Waits for a supervisor to report healthy services, and says why when it cannot."""

import time
from collections.abc import Collection

from sandmesh_common.errors import StartupError
from sandmesh_common.host.volume import VolumeFiles, read_line
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local import limits
from sandmesh_local.stack import logs
from sandmesh_local.stack.channels import is_healthy
from sandmesh_local.stack.layout import log_path
from sandmesh_local.stack.polling import PollInterval
from sandmesh_local.stack.processes import SUPERVISOR, Process
from sandmesh_local.stack.state import ProcessState, read_state
from sandmesh_local.terminal import say

# A start that is quicker than this needs no explaining.
_PROGRESS_SECONDS = 10.0
_WORKER_NOTE = " (a new home boots its first VM, which can take a minute or two)"


def wait_until_healthy(
    settings: Settings,
    supervisor: Process,
    wanted: Collection[Service],
    timeout: float,
    *,
    new: bool = False,
) -> None:
    """Waits until the wanted services are healthy. Raises on a crash loop or a timeout.

    With a supervisor that is not `new`, only what goes wrong from now on is a failure.
    """
    began = time.monotonic()
    next_progress = _PROGRESS_SECONDS
    earlier_restarts: dict[str, int] = dict.fromkeys(wanted, 0) if new else {}
    interval = PollInterval()
    progress_file = VolumeFiles(settings.home).progress
    deadline, progress = timeout, ""
    while True:
        waiting: list[str] = list(wanted)
        state = read_state(settings)
        # An earlier supervisor's file says nothing about now.
        if state and state.supervisor.pid == supervisor.pid:
            services = [service for service in state.services if service.name in wanted]
            for service in services:
                earlier = earlier_restarts.setdefault(service.name, service.restarts)
                _raise_if_failed(settings, service, service.restarts - earlier)
            waiting = [service.name for service in services if not service.healthy]
            # The file may be a moment behind a crash.
            if not waiting and all(is_healthy(settings, service) for service in wanted):
                return
        elapsed = time.monotonic() - began
        names = ", ".join(waiting or wanted)
        # A migration takes as long as its data needs, so only a stall in it counts.
        if progress != (progress := read_line(progress_file)):
            deadline = elapsed + timeout
        if elapsed > deadline:
            log = log_path(settings, waiting[0] if waiting else SUPERVISOR)
            raise StartupError(f"not ready after {timeout:g} s: {names}; see {log}")
        if elapsed > next_progress:
            next_progress += _PROGRESS_SECONDS
            note = _WORKER_NOTE if waiting == [Service.WORKER] else ""
            note = f" (the worker is {progress})" if progress else note
            say(f"Waiting for {names}, {elapsed:.0f} s so far{note}")
        if supervisor.ended(within=interval.next_seconds()):
            raise StartupError(f"the supervisor ended; see {log_path(settings, SUPERVISOR)}")


def _raise_if_failed(settings: Settings, service: ProcessState, crashes: int) -> None:
    # An old error may have been fixed since, so it counts only when it is repeated.
    if service.misconfigured and crashes:
        raise StartupError(service.problem)
    if crashes >= limits.MAX_START_CRASHES:
        log = log_path(settings, service.name)
        cause = logs.last_message(log, service.log_offset) or f"it {service.problem}"
        raise StartupError(f"the {service.name} service keeps ending: {cause}; see {log}")
