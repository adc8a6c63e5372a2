"""Keeps the five services running. It can be killed at any moment: the next one adopts them.

SIGINT runs `sandmesh down`, and a second one after that has failed forces it. SIGTERM forces it at
once: at a reboot, a `down` that gave up for one sandbox would cost all of them their memory.
`down` itself sends `STOP_SIGNAL`, once the sandboxes are parked.
"""

import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import structlog

from sandmesh._backoff import Backoff
from sandmesh_common.errors import StartupError
from sandmesh_common.logs import configure_logs, ignore_stderr_errors
from sandmesh_common.rpc import Service
from sandmesh_common.service_main import EXIT_CONFIGURATION
from sandmesh_common.settings import Settings, load_settings
from sandmesh_local import limits
from sandmesh_local.stack import logs, processes, unprivileged
from sandmesh_local.stack.channels import is_healthy
from sandmesh_local.stack.inputs import Inputs
from sandmesh_local.stack.layout import log_path
from sandmesh_local.stack.polling import PollInterval
from sandmesh_local.stack.processes import SERVICES, SUPERVISOR, Process
from sandmesh_local.stack.removal import STOP_SIGNAL, remove_stack, stop_root_services
from sandmesh_local.stack.sockets import share_sockets
from sandmesh_local.stack.state import ProcessState, StackState, write_state
from sandmesh_local.stack.users import UNPRIVILEGED, claim_users

log = structlog.get_logger()


def restart_delay(earlier_crashes: int) -> float:
    """No delay after a service's first end, then one that doubles while it keeps ending."""
    if earlier_crashes == 0:
        return 0
    return Backoff(*limits.RESTART_BACKOFF_SECONDS).delay(earlier_crashes - 1)


class SupervisedService:
    """Starts or adopts one service, checks its health, and restarts it with backoff."""

    def __init__(self, settings: Settings, service: Service, probes: Executor) -> None:
        self._settings = settings
        self._service = service
        self._probes = probes
        self._log = log_path(settings, service)
        self._log_offset = logs.log_size(self._log)
        self._crashes = 0
        self._next_start = 0.0
        self._next_probe = 0.0
        self._probe: Future[bool] | None = None
        self._healthy_since: float | None = None
        self.process = processes.find(settings, service)
        self.state = ProcessState(name=service, pid=self.process.pid if self.process else None)
        if self.process:
            log.info("adopted", name=service, pid=self.process.pid)

    def step(self, now: float) -> None:
        """Notices an exit, restarts the service when that is due, and checks its health."""
        if self.process and self.process.ended():
            misconfigured = self.process.status == EXIT_CONFIGURATION
            message = logs.last_message(self._log, self._log_offset) if misconfigured else ""
            self._note_end(
                now, message or processes.describe_end(self.process.status), misconfigured
            )
        if self.process is None and now >= self._next_start:
            self._start(now)
        if self.process:
            self._watch_health(now)

    def share_sockets(self) -> None:
        if self.process:
            share_sockets(self._settings, self._service)

    def copy_files(self) -> None:
        if self.process and self._service in UNPRIVILEGED:
            Inputs(self._settings, self._service, os.environ).copy_files()

    def _start(self, now: float) -> None:
        self._log_offset = logs.log_size(self._log)
        try:
            environment = None
            if self._service in UNPRIVILEGED:
                environment = unprivileged.prepare(self._settings, self._service)
            self.process = processes.start(self._settings, self._service, environment=environment)
        except StartupError as error:
            self._note_end(now, str(error), misconfigured=True)
            return
        except OSError as error:
            self._note_end(now, f"could not be started ({error})", misconfigured=False)
            return
        self.state.pid = self.process.pid
        log.info("started", name=self._service, pid=self.process.pid)

    def _note_end(self, now: float, how: str, misconfigured: bool) -> None:
        if self._healthy_since and now - self._healthy_since >= limits.STABLE_SECONDS:
            self._crashes = 0
        delay = restart_delay(self._crashes)
        self._crashes += 1
        self._next_start = now + delay
        self._next_probe = 0
        self.process = self._probe = self._healthy_since = None
        self.state = ProcessState(
            name=self._service,
            restarts=self.state.restarts + 1,
            problem=how,
            misconfigured=misconfigured,
            log_offset=self._log_offset,
        )
        log.warning("ended", name=self._service, problem=self.state.problem, restart_in=delay)

    def _watch_health(self, now: float) -> None:
        if self._probe and self._probe.done():
            self.state.healthy = self._probe.result()
            self._probe = None
            if self.state.healthy:
                self.state.problem, self.state.misconfigured = "", False
                self._healthy_since = self._healthy_since or now
                self._next_probe = now + limits.HEALTH_INTERVAL_SECONDS
        if self._probe is None and now >= self._next_probe:
            self._probe = self._probes.submit(is_healthy, self._settings, self._service)


class Supervisor:
    """The loop that keeps a stack's services running, and publishes their state."""

    def __init__(self, settings: Settings, probes: Executor) -> None:
        self._settings = settings
        self._services = [SupervisedService(settings, service, probes) for service in SERVICES]
        self._published: StackState | None = None
        self._stopping = False
        self._down_wanted = False
        self._forced_downs_left = 0
        self._down: Process | None = None
        self._last_failures: dict[Callable[[], None], object] = {}
        self._next_copy = 0.0

    def run(self) -> str:
        """Returns once the stack has stopped, with what went wrong in removing it."""
        signal.signal(STOP_SIGNAL, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: None)
        interval = PollInterval()
        while not self._stopping:
            for task in self._tasks():
                self._attempt(task)
            running = [service.process for service in self._services if service.process]
            select.select(running, [], [], interval.next_seconds())
        self._attempt(self._publish)
        log.info("stopping")
        return remove_stack(self._settings)

    def _tasks(self) -> Iterator[Callable[[], None]]:
        # First, so that no service is published as healthy before its callers can reach it.
        yield from (service.share_sockets for service in self._services)
        yield from (self._keep_running, self._begin_down, self._publish, self._rotate_logs)
        if time.monotonic() >= self._next_copy:
            self._next_copy = time.monotonic() + limits.COPY_INTERVAL_SECONDS
            yield from (service.copy_files for service in self._services)

    def _attempt(self, task: Callable[[], None]) -> None:
        """Runs a task, and logs a failure once. A full disk must not stop the other tasks."""
        try:
            task()
        except (OSError, StartupError) as error:
            cause = error.errno if isinstance(error, OSError) else str(error)
            if self._last_failures.get(task, 0) != cause:
                log.warning("a chore failed", chore=task.__name__, error=str(error))
            self._last_failures[task] = cause

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == STOP_SIGNAL:
            self._stopping = True
        elif number == signal.SIGTERM:
            self._forced_downs_left = limits.MAX_DOWN_ATTEMPTS
        else:
            self._down_wanted = True

    def _keep_running(self) -> None:
        for service in self._services:
            service.step(time.monotonic())

    def _rotate_logs(self) -> None:
        for name in (SUPERVISOR, *SERVICES):
            logs.rotate(log_path(self._settings, name))

    def _begin_down(self) -> None:
        wanted, self._down_wanted = self._down_wanted, False
        if not (wanted or self._forced_downs_left) or (self._down and not self._down.ended()):
            return
        arguments = ["down", "--force"] if self._down or self._forced_downs_left else ["down"]
        self._forced_downs_left = max(self._forced_downs_left - 1, 0)
        # In another process, since parking needs the services kept running meanwhile.
        self._down = processes.start(self._settings, Service.LOCAL, *arguments, log=SUPERVISOR)

    def _publish(self) -> None:
        state = StackState(
            url=self._settings.management_url,
            data_url=self._settings.data_plane_url,
            supervisor=ProcessState(name=SUPERVISOR, pid=os.getpid(), healthy=True),
            services=[service.state.model_copy() for service in self._services],
            stopping=self._stopping,
        )
        if state != self._published:
            write_state(self._settings, state)
            self._published = state


def main() -> int:
    settings = load_settings()
    ignore_stderr_errors()
    configure_logs(SUPERVISOR, settings.log_level)
    # Services inherit this. Each sandbox and each connection costs descriptors.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Its folders are crossed by the services' users.
    os.umask(0o022)
    stop_root_services(settings)
    claim_users(settings)
    with ThreadPoolExecutor(2 * len(SERVICES)) as probes:
        problem = Supervisor(settings, probes).run()
    if problem:
        log.error("the clean-up failed", problem=problem)
    return 1 if problem else 0


if __name__ == "__main__":
    sys.exit(main())
