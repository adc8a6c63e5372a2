"""`sandmesh up`: from a bare host to a stack that can create a sandbox."""

import contextlib
import signal
import time
from importlib.metadata import version
from pathlib import Path

import grpc

from sandmesh.v1 import sandboxes_pb2, tokens_pb2, tokens_pb2_grpc, workers_pb2, workers_pb2_grpc
from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings, unknown_variables
from sandmesh_local import limits
from sandmesh_local.assets import prepare_assets
from sandmesh_local.commands.down import down, is_present
from sandmesh_local.commands.readiness import wait_until_healthy
from sandmesh_local.commands.status import describe_driver
from sandmesh_local.commands.wakes import WAKE_SECONDS, unpark, wait_for_wakes
from sandmesh_local.host import requirements
from sandmesh_local.stack import processes
from sandmesh_local.stack.channels import describe_error, open_channel
from sandmesh_local.stack.credentials import bootstrap, credentials_path, write_profile
from sandmesh_local.stack.layout import command_lock, freeze_settings, frozen_settings, log_path
from sandmesh_local.stack.local_profile import local_profile
from sandmesh_local.stack.processes import SERVICES, SUPERVISOR, Process
from sandmesh_local.stack.removal import stop_services, stop_stack
from sandmesh_local.stack.state import DriverChoice, read_state, write_driver
from sandmesh_local.stack.unit import installed_unit
from sandmesh_local.terminal import say, show

_RELEASE = version("sandmesh")


def up(settings: Settings, *, foreground: bool) -> None:
    check_host(settings)
    with command_lock(settings):
        supervisor = _running_supervisor(settings)
        if supervisor is None:
            prepare_assets(settings)
            supervisor = _start(settings)
        else:
            settings = _join(settings, supervisor)
        finish_start(settings)
    if foreground:
        _run_in_foreground(settings, supervisor)


def check_host(settings: Settings) -> None:
    requirements.require(requirements.check_root("up"))
    requirements.require(*requirements.check_all(settings))
    for name, nearest in unknown_variables().items():
        say(f"Warning: {name} is not a setting; did you mean {nearest}?")


def start_anew(settings: Settings) -> Process:
    """Starts the supervisor and the services, in place of any that run. VMs go on."""
    prepare_assets(settings)
    if _running_supervisor(settings) or is_present(settings):
        stop_services(settings)
    return _start(settings)


def report(settings: Settings) -> None:
    """The rest of `up`, for a stack that its unit has started."""
    with command_lock(settings):
        if not (supervisor := processes.find(settings, SUPERVISOR)):
            raise StartupError("the service has no supervisor at the moment; run this again")
        finish_start(_join(settings, supervisor))


def _join(settings: Settings, supervisor: Process) -> Settings:
    """Waits for a running stack to be healthy, and returns the settings that it has."""
    if not _is_this_release(settings):
        raise StartupError(
            f"the running services are from another release than this one, {_RELEASE}; "
            "run `sandmesh down`, which suspends the sandboxes, and then `sandmesh up`"
        )
    settings = _settings_in_force(settings)
    wait_until_healthy(settings, supervisor, SERVICES, limits.START_SECONDS)
    return settings


def _running_supervisor(settings: Settings) -> Process | None:
    supervisor = processes.find(settings, SUPERVISOR)
    state = read_state(settings)
    if supervisor and state and state.stopping and state.supervisor.pid == supervisor.pid:
        say("Waiting for an interrupted `sandmesh down` to finish")
        stop_stack(settings)
        return None
    return supervisor


def _release_path(settings: Settings) -> Path:
    return settings.run_dir / Service.LOCAL / "release"


def _is_this_release(settings: Settings) -> bool:
    """Whether this release's `up` started the services. That of 0.1.0 left no record."""
    path = _release_path(settings)
    return path.exists() and path.read_text() == _RELEASE


def _settings_in_force(wanted: Settings) -> Settings:
    running = frozen_settings(wanted) or wanted
    if changed := [name for name, value in wanted if getattr(running, name) != value]:
        how = "`sandmesh down` and then `sandmesh up`"
        how = "`sandmesh service install`" if installed_unit(wanted) else how
        say(
            f"Sandmesh is already running with other values of: {', '.join(changed)}."
            f" To apply them, run {how}."
        )
    return running


def _start(settings: Settings) -> Process:
    may_have_vms = is_present(settings)
    if may_have_vms and (frozen_settings(settings) != settings or not _is_this_release(settings)):
        stop_services(settings)
    say("Starting the services")
    try:
        freeze_settings(settings)
        write_atomically(_release_path(settings), _RELEASE.encode())
        supervisor = processes.start(settings, SUPERVISOR)
        wait_until_healthy(settings, supervisor, SERVICES, limits.START_SECONDS, new=True)
    except BaseException:
        say("Stopping what was started")
        # A failed start must not cost an earlier stack its running sandboxes.
        with contextlib.suppress(StartupError, OSError):
            (stop_services if may_have_vms else stop_stack)(settings)
        raise
    return supervisor


def finish_start(settings: Settings, *, profile: bool = True) -> None:
    """Writes the credentials and the `profile`, wakes sandboxes, and prints the summary."""
    credentials = bootstrap(settings)
    waking = unpark(settings)
    ours = local_profile(settings, credentials.api_key)
    profile_path = write_profile(settings, ours) if profile else None
    worker = _wait_for_worker(settings, credentials.api_key)
    # Nothing wakes on a worker that has a problem, and the error below says which.
    wake_seconds = WAKE_SECONDS if worker is None or worker.healthy else 0
    show(" ".join(["Sandmesh is up.", *wait_for_wakes(settings, waking, wake_seconds)]))
    show(f"  API      {ours.url}")
    show(f"  Console  {ours.url}/console/")
    show(f"  Data     {settings.data_plane_url}")
    if profile_path:
        show(f"  Profile  {profile_path}")
    show(f"  Admin    {credentials_path(settings)}")
    show(f"  Logs     {log_path(settings, SUPERVISOR).parent}")
    if worker is None:
        return
    isolation = sandboxes_pb2.Isolation.Name(worker.isolation).removeprefix("ISOLATION_")
    driver = DriverChoice(
        name=worker.driver,
        version=worker.driver_version,
        isolation=isolation,
        reason=worker.driver_reason,
    )
    write_driver(settings, driver)
    show(f"  Driver   {describe_driver(driver)}")
    if worker.isolation != sandboxes_pb2.ISOLATION_KVM:
        say("Warning: emulation is not a security boundary. Run hostile code only with KVM.")
    if not worker.healthy:
        raise StartupError(f"the stack is running, but cannot create a sandbox: {worker.problem}")


def _wait_for_worker(settings: Settings, api_key: str) -> workers_pb2.Worker | None:
    """Waits for a healthy worker, and returns the best one, or `None` if the key is refused.

    Asks as a client would, which also proves the path from the public port to the worker.
    """
    deadline = time.monotonic() + limits.CALL_SECONDS
    while True:
        late = time.monotonic() > deadline
        try:
            worker = _best_worker(settings, api_key)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                say(
                    "The profile's key has been revoked. Use another, or delete"
                    f" {credentials_path(settings)} and run `sandmesh up` for a new one."
                )
                return None
            if late:
                raise StartupError(
                    f"the stack is running, but {settings.management_url} fails:"
                    f" {describe_error(error)}"
                ) from None
        else:
            if worker and (worker.healthy or late):
                return worker
            if late:
                raise StartupError(f"no worker has registered; see {log_path(settings, 'worker')}")
        time.sleep(5 * limits.POLL_SECONDS)


def _best_worker(settings: Settings, api_key: str) -> workers_pb2.Worker | None:
    target = settings.management_url.partition("://")[2]
    if settings.public_tls_folder:
        # Its certificate need not name this address. The gateway has seen its own ports answer.
        target = f"unix:{settings.run_dir / 'gateway' / 'management-grpc.sock'}"
    with open_channel(target) as channel:
        token = tokens_pb2_grpc.TokenServiceStub(channel).ExchangeApiKey(
            tokens_pb2.ExchangeApiKeyRequest(api_key=api_key), timeout=limits.CALL_SECONDS
        )
        answer = workers_pb2_grpc.WorkerServiceStub(channel).ListWorkers(
            workers_pb2.ListWorkersRequest(),
            metadata=(("authorization", f"Bearer {token.access_token}"),),
            timeout=limits.CALL_SECONDS,
        )
    return max(answer.workers, key=lambda w: (w.healthy, w.heartbeat_time.seconds), default=None)


def _run_in_foreground(settings: Settings, supervisor: Process) -> None:
    """Turns a signal into `down`. SIGTERM forces it, as does any signal after one that failed."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    force = False
    while received := _signalled(supervisor, f"Press Ctrl-C to {'force it to ' * force}stop."):
        if signal.SIGTERM in received:
            force = True
            # A host that is going down sends both, and an interrupted `down` wakes the sandboxes.
            for number in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: None)
        try:
            down(settings, force=force)
            return
        except StartupError as error:
            say(str(error))
            force = True
    if supervisor.status or (supervisor.status is None and is_present(settings)):
        raise StartupError(
            f"the supervisor {processes.describe_end(supervisor.status)};"
            " `sandmesh up` takes over its services, and `sandmesh down` removes them"
        )


def _signalled(supervisor: Process, prompt: str) -> list[int]:
    """Waits for a signal, or for the supervisor to end. Returns the signals that came.

    It notes the signal and polls: one that lands on a thread of gRPC's ends no wait, and an
    exception from a handler is lost if a finalizer is running.
    """
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: received.append(number))
                undo.callback(signal.signal, number, before)
        say(prompt)
        while not received and not supervisor.ended(within=5 * limits.POLL_SECONDS):
            pass
    return received
