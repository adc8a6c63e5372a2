"""Checks what a caller may say about a sandbox, and applies it to a row."""

from collections.abc import Collection, Mapping
from typing import Literal

from sandmesh.v1 import sandboxes_pb2
from sandmesh_common import fields
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller import limits
from sandmesh_controller.db.base import Labels
from sandmesh_controller.db.enums import IdleAction, State
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.resources import access, views

LIFECYCLE_PATHS = tuple(
    f"lifecycle.{name}"
    for name in (
        "idle_timeout",
        "idle_action",
        "wake_on_use",
        "expire_time",
        "ttl",
        "run_timeout",
        "delete_on_run_timeout",
        "disk_only_on_run_timeout",
        "wake_on_use_run_timeout",
    )
)
_IDLE_ACTIONS = {number: action for action, number in views.WIRE_IDLE_ACTIONS.items()} | {
    sandboxes_pb2.Lifecycle.IDLE_ACTION_UNSPECIFIED: IdleAction.SUSPEND
}


def layered_labels(caller: Principal, field: str, *layers: Mapping[str, str]) -> Labels:
    """Merges and checks labels. Later layers win, and the key's own labels are implied."""
    labels = dict(caller.sandbox_labels)
    for layer in layers:
        labels.update(layer)
    fields.check_labels(labels, field)
    access.require_visible(caller, labels, field)
    return labels


def layered_env(field: str, *layers: Mapping[str, str]) -> dict[str, str]:
    """Merges and checks environments. Later layers win."""
    env = {name: value for layer in layers for name, value in layer.items()}
    fields.check_env(env, field)
    return env


def apply_lifecycle(
    sandbox: Sandbox, lifecycle: sandboxes_pb2.Lifecycle, paths: Collection[str], now: float
) -> None:
    """Sets the lifecycle fields in `paths`. One that is unset in `lifecycle` gets its default."""
    if "lifecycle.idle_timeout" in paths:
        sandbox.idle_seconds = limits.DEFAULT_IDLE_SECONDS
        if lifecycle.HasField("idle_timeout"):
            sandbox.idle_seconds = fields.seconds(
                lifecycle.idle_timeout,
                limits.MIN_IDLE_SECONDS,
                fields.MAX_LIFETIME_SECONDS,
                "sandbox.lifecycle.idle_timeout",
            )
    if "lifecycle.idle_action" in paths:
        fields.check_enum(lifecycle.idle_action, _IDLE_ACTIONS, "sandbox.lifecycle.idle_action")
        sandbox.idle_action = _IDLE_ACTIONS[lifecycle.idle_action]
    if "lifecycle.wake_on_use" in paths:
        sandbox.wake_on_use = lifecycle.wake_on_use or not lifecycle.HasField("wake_on_use")
    if "lifecycle.expire_time" in paths or "lifecycle.ttl" in paths:
        sandbox.expire_time = _expire_time(lifecycle, now)
    if "lifecycle.delete_on_run_timeout" in paths:
        sandbox.run_ends_in_delete = lifecycle.delete_on_run_timeout
    if "lifecycle.disk_only_on_run_timeout" in paths:
        sandbox.run_ends_disk_only = lifecycle.disk_only_on_run_timeout
    if "lifecycle.wake_on_use_run_timeout" in paths:
        sandbox.use_run_seconds = _run_seconds(lifecycle, "wake_on_use_run_timeout")
    if "lifecycle.run_timeout" in paths:
        sandbox.run_seconds, sandbox.run_end_time = _run_seconds(lifecycle, "run_timeout"), None
        if sandbox.run_seconds and sandbox.state not in (State.PENDING, State.SUSPENDED):
            sandbox.run_end_time = now + sandbox.run_seconds


def _run_seconds(
    lifecycle: sandboxes_pb2.Lifecycle, name: Literal["run_timeout", "wake_on_use_run_timeout"]
) -> float | None:
    if not lifecycle.HasField(name):
        return None
    timeout, field = getattr(lifecycle, name), f"sandbox.lifecycle.{name}"
    return fields.seconds(timeout, 1, fields.MAX_LIFETIME_SECONDS, field)


def _expire_time(lifecycle: sandboxes_pb2.Lifecycle, now: float) -> float | None:
    if lifecycle.HasField("ttl"):
        most = fields.MAX_LIFETIME_SECONDS
        return now + fields.seconds(lifecycle.ttl, 1, most, "sandbox.lifecycle.ttl")
    if not lifecycle.HasField("expire_time"):
        return None
    field = "sandbox.lifecycle.expire_time"
    time = views.time_of(lifecycle.expire_time)
    if not 0 <= lifecycle.expire_time.nanos < 10**9:
        raise fields.invalid(field, "is not a valid time")
    if time <= now:
        raise fields.invalid(field, "is in the past; to end a sandbox now, delete it")
    if time > now + fields.MAX_LIFETIME_SECONDS:
        raise fields.too_large(field, "is more than ten years away; leave it unset for never")
    return time
