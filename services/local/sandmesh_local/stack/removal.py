"""Takes a stack off the host, whatever state it is in. Every step is safe to repeat."""

import re
import shutil
import signal
import time
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local import limits
from sandmesh_local.stack import logs, processes, unprivileged
from sandmesh_local.stack.channels import is_healthy
from sandmesh_local.stack.layout import log_path
from sandmesh_local.stack.processes import SERVICES, SUPERVISOR
from sandmesh_local.stack.users import UNPRIVILEGED, has_users

STOP_SIGNAL = signal.SIGUSR1
_TEARDOWN = "--teardown"


def stop_stack(settings: Settings) -> None:
    """Has the supervisor remove the stack, and finishes the job if it does not.

    The supervisor goes first because it is in the stack's network namespace, and we may not be.
    """
    if supervisor := processes.find(settings, SUPERVISOR):
        supervisor.stop(STOP_SIGNAL, grace=limits.WHOLE_STOP_SECONDS)
    if not settings.run_dir.exists():
        return
    problem = remove_stack(settings)
    if _mounts_under(settings.run_dir):
        raise StartupError(
            f"cannot remove the stack's VMs: {problem}; run `sandmesh down --force` to try again"
        )
    if problem:
        # Each VM has a namespace mounted there, so there is no VM to come back for.
        shutil.rmtree(settings.run_dir)
        raise StartupError(f"the stack has stopped, but its clean-up failed: {problem}")


def stop_services(settings: Settings) -> None:
    """Stops the supervisor and the services, and leaves the VMs running for the next ones."""
    if supervisor := processes.find(settings, SUPERVISOR):
        supervisor.stop(signal.SIGKILL)
    _stop(settings, *SERVICES)


def stop_root_services(settings: Settings) -> None:
    """Stops the services of a stack that has no users yet, so that none is adopted as root."""
    if not has_users(settings):
        _stop(settings, *SERVICES)


def remove_stack(settings: Settings) -> str:
    """Stops the services, which nothing may be restarting, and destroys every VM.

    Returns what went wrong, if anything did. The run folder then stays, as the sign to try again.
    """
    _stop(settings, Service.GATEWAY, Service.CONTROLLER, Service.WORKER)
    problem = _tear_down_vms(settings)
    _stop(settings, Service.EGRESS, Service.TOKENS)
    if mounts := _mounts_under(settings.run_dir):
        return problem or f"{mounts[0]} is still mounted"
    # Left by an egress that was killed and then could not start.
    if settings.stack_id in (processes.output_of("nft", "list", "tables") or ""):
        problem = _run_once(settings, Service.EGRESS, "--remove-all") or problem
    if not problem:
        shutil.rmtree(settings.run_dir)
    return problem


def _stop(settings: Settings, *services: Service) -> None:
    for service in services:
        if process := processes.find(settings, service):
            process.stop()
        if service in UNPRIVILEGED and has_users(settings):
            unprivileged.clear(settings, service)


def _tear_down_vms(settings: Settings) -> str:
    """Destroys every VM. Returns what went wrong, if anything did."""
    if interrupted := processes.find(settings, Service.WORKER, _TEARDOWN):
        interrupted.stop()
    # A slot is released through egress.
    egress = processes.find(settings, Service.EGRESS) or processes.start(settings, Service.EGRESS)
    deadline = time.monotonic() + limits.RECOVERY_SECONDS
    while not is_healthy(settings, Service.EGRESS) and time.monotonic() < deadline:
        if egress.ended(within=limits.POLL_SECONDS):
            break
    return _run_once(settings, Service.WORKER, _TEARDOWN)


def _run_once(settings: Settings, service: Service, option: str) -> str:
    """Runs a service as a one-off job. Returns what went wrong, if anything did."""
    log = log_path(settings, service)
    offset = logs.log_size(log)
    job = processes.start(settings, service, option)
    if not job.ended(within=limits.TEARDOWN_SECONDS):
        job.stop()
        return f"`{service} {option}` did not finish; see {log}"
    if job.status == 0:
        return ""
    return logs.last_message(log, offset) or f"the {service} {processes.describe_end(job.status)}"


def _mounts_under(folder: Path) -> list[str]:
    table = Path("/proc/self/mountinfo").read_text(errors="replace")
    return re.findall(rf"^(?:\S+ ){{4}}({re.escape(str(folder))}/\S+)", table, re.MULTILINE)
