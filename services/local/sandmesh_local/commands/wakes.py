"""Wakes the sandboxes that `sandmesh down` suspended, and reports the results."""

import grpc

from sandmesh_common.errors import StartupError
from sandmesh_common.host.facts import kvm_absence
from sandmesh_common.internal.v1 import controller_pb2, controller_pb2_grpc
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local import limits
from sandmesh_local.stack.channels import channel_to, describe_error
from sandmesh_local.stack.state import DriverChoice
from sandmesh_local.terminal import say

# Long enough for a host's usual load. What is left wakes by itself, so `up` need not stay for it.
WAKE_SECONDS = 60


def unpark(settings: Settings) -> controller_pb2.UnparkResponse:
    """Has the controller start sandboxes again, and wake those that `down` suspended."""
    with channel_to(settings, Service.CONTROLLER) as channel:
        try:
            return controller_pb2_grpc.StackServiceStub(channel).Unpark(
                controller_pb2.UnparkRequest(), timeout=limits.CALL_SECONDS, wait_for_ready=True
            )
        except grpc.RpcError as error:
            raise StartupError(
                f"cannot wake the parked sandboxes: {describe_error(error)};"
                " run `sandmesh up` again"
            ) from None


def wait_for_wakes(
    settings: Settings, begun: controller_pb2.UnparkResponse, seconds: int
) -> list[str]:
    """Names each sandbox that did not wake, and returns sentences that count them all."""
    if not begun.waking:
        return []
    say(f"Waking {count_sandboxes(begun.waking)}")
    request = controller_pb2.WaitForWakesRequest(operation_ids=begun.operation_ids)
    request.timeout.seconds = seconds
    with channel_to(settings, Service.CONTROLLER) as channel:
        try:
            answer = controller_pb2_grpc.StackServiceStub(channel).WaitForWakes(
                request, timeout=seconds + limits.CALL_SECONDS, wait_for_ready=True
            )
        except grpc.RpcError as error:
            say(
                f"Cannot learn which sandboxes woke: {describe_error(error)};"
                " `sandmesh ls` shows them"
            )
            return []
    sentences = _summarize(answer.ended, "{} woke", "{} did not come back; see above.")
    if answer.waking:
        sentences.append(f"Still waking: {count_sandboxes(answer.waking)}; see `sandmesh ls`.")
    return sentences


def describe_forecast(
    parked: controller_pb2.ParkResponse, driver: DriverChoice | None
) -> list[str]:
    """Names each sandbox that is not expected to wake, and returns sentences that count all."""
    if parked.HasField("forecast"):
        # Once no emulated VM runs, a host with KVM gets Firecracker unless it is told otherwise.
        by_choice = driver and driver.name == "qemu" and not kvm_absence()
        will = "{} will wake at the next `sandmesh up`"
        will += " that has SANDMESH_DRIVER=qemu" if by_choice else ""
        return _summarize(parked.forecast, will, "{} may stay suspended; see above.")
    if not parked.suspended:
        return []
    # A controller of 0.1.0 does not ask placement, so nothing can be promised.
    return [f"Suspended {count_sandboxes(parked.suspended)}; `sandmesh up` will say which wake."]


def _summarize(wakes: controller_pb2.Wakes, good: str, bad: str) -> list[str]:
    for failure in wakes.failures:
        say(failure)
    sentences = []
    if total := wakes.running + wakes.paused:
        paused = f" ({wakes.paused} paused, as before)" if wakes.paused else ""
        sentences.append(f"{good.format(count_sandboxes(total))}{paused}.")
    if wakes.failures:
        sentences.append(bad.format(count_sandboxes(len(wakes.failures))))
    return sentences


def count_sandboxes(count: int) -> str:
    return "1 sandbox" if count == 1 else f"{count} sandboxes"
