"""`sandmesh down`: suspends what runs, then takes the stack off the host."""

import contextlib

import grpc

from sandmesh_common.errors import StartupError
from sandmesh_common.internal.v1 import controller_pb2, controller_pb2_grpc
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local import limits
from sandmesh_local.commands.readiness import wait_until_healthy
from sandmesh_local.commands.wakes import count_sandboxes, describe_forecast, unpark
from sandmesh_local.host import requirements
from sandmesh_local.stack import processes
from sandmesh_local.stack.channels import channel_to, describe_error, is_healthy
from sandmesh_local.stack.layout import command_lock, freeze_settings, frozen_settings
from sandmesh_local.stack.processes import SERVICES, SUPERVISOR, Process
from sandmesh_local.stack.removal import stop_stack
from sandmesh_local.stack.state import read_driver
from sandmesh_local.terminal import say, show

_NEEDED_TO_SUSPEND = (Service.CONTROLLER, Service.WORKER, Service.EGRESS)


def down(settings: Settings, *, force: bool) -> None:
    requirements.require(requirements.check_root("down"))
    if not settings.home.exists() and not is_present(settings):
        show("Sandmesh is not running.")
        return
    with command_lock(settings):
        if not is_present(settings):
            show("Sandmesh is not running.")
            return
        if frozen_settings(settings) is None:
            freeze_settings(settings)
        parked, driver = _park(settings, force=force), read_driver(settings)
        say("Stopping the services")
        stop_stack(settings)
    show(" ".join(["Sandmesh is down.", *describe_forecast(parked, driver)]))


def is_present(settings: Settings) -> bool:
    """Whether anything of the stack may be on the host. VMs can be, with no service running."""
    return settings.run_dir.exists() or any(
        processes.find(settings, name) for name in (SUPERVISOR, *SERVICES)
    )


def _park(settings: Settings, *, force: bool) -> controller_pb2.ParkResponse:
    """Suspends the sandboxes: all of them or none, unless forced."""
    # If the supervisor was killed, a new one brings back the services that have died since.
    supervisor = processes.find(settings, SUPERVISOR) or processes.start(settings, SUPERVISOR)
    try:
        answer = _call_park(settings, supervisor, force=force)
        for failure in answer.failures:
            say(failure)
        if answer.failures:
            _raise_unless_forced(
                f"{count_sandboxes(len(answer.failures))} could not be suspended", force=force
            )
    except BaseException:
        # Also on Ctrl-C: a stack that stays up must not go on refusing to start sandboxes.
        if is_healthy(settings, Service.CONTROLLER):
            with contextlib.suppress(StartupError):
                unpark(settings)
        raise
    return answer


def _call_park(
    settings: Settings, supervisor: Process, *, force: bool
) -> controller_pb2.ParkResponse:
    for _ in range(limits.MAX_DOWN_ATTEMPTS):
        try:
            wait_until_healthy(settings, supervisor, _NEEDED_TO_SUSPEND, limits.RECOVERY_SECONDS)
            say("Suspending running sandboxes")
            with channel_to(settings, Service.CONTROLLER) as channel:
                return controller_pb2_grpc.StackServiceStub(channel).Park(
                    controller_pb2.ParkRequest(), timeout=limits.PARK_SECONDS
                )
        except StartupError as error:
            cause = str(error)
            break
        except grpc.RpcError as error:
            cause = describe_error(error)
            # What a call gets when the controller ends under it.
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                break
    _raise_unless_forced(f"cannot suspend the sandboxes: {cause}", force=force)
    return controller_pb2.ParkResponse()


def _raise_unless_forced(problem: str, *, force: bool) -> None:
    if not force:
        raise StartupError(
            f"{problem}. The stack is still up; `sandmesh down --force` stops it and loses the"
            " memory of what still runs"
        )
    say(f"{problem}; stopping anyway")
