"""Translates native resources to the JSON that E2B clients read."""

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.snapshots_pb2 import Snapshot
from sandmesh_common.ids import as_dns_label
from sandmesh_gateway.e2b import header_rules, limits, metadata, network

Json = dict[str, object]

STATES = {
    "running": (pb.STATE_PENDING, pb.STATE_RUNNING),
    "paused": (pb.STATE_PAUSED, pb.STATE_SUSPENDED),
}
_NEVER = "9999-01-01T00:00:00Z"


def state_of(sandbox: pb.Sandbox) -> pb.State.ValueType:
    """Its state. As on E2B, one that is being paused counts as paused."""
    pausing = sandbox.state == pb.STATE_RUNNING and sandbox.desired_state in STATES["paused"]
    return sandbox.desired_state if pausing else sandbox.state


def summary(sandbox: pb.Sandbox) -> Json:
    return {
        "sandboxID": as_dns_label(sandbox.id),
        "templateID": sandbox.snapshot or sandbox.template,
        "alias": sandbox.template,
        "clientID": "sandmesh",
        "envdVersion": limits.AGENT_VERSION,
        "cpuCount": sandbox.resources.vcpus,
        "memoryMB": sandbox.resources.memory_mib,
    }


def detail(sandbox: pb.Sandbox, *, public_ports: bool = False) -> Json:
    lifecycle, paused = sandbox.lifecycle, sandbox.state in STATES["paused"]
    ends = [end for end in (lifecycle.run_end_time, lifecycle.expire_time) if end.seconds]
    if paused:
        ends.append(sandbox.update_time)
    end = min(ends, key=lambda end: end.seconds, default=None)
    expires = paused and lifecycle.HasField("expire_time")
    return summary(sandbox) | {
        "state": "paused" if paused else "running",
        "startedAt": sandbox.create_time.ToJsonString(),
        "endAt": end.ToJsonString() if end else _NEVER,
        "diskSizeMB": sandbox.resources.disk_mib,
        "metadata": metadata.of_sandbox(sandbox),
        "pausedRetentionSeconds": None,
        "expiresAt": lifecycle.expire_time.ToJsonString() if expires else None,
        "allowInternetAccess": sandbox.network_policy.allow_public,
        "network": network.view_of(sandbox.network_policy)
        | header_rules.view_of(sandbox.secrets)
        | {"allowPublicTraffic": public_ports},
        "lifecycle": {
            "onTimeout": "kill" if lifecycle.delete_on_run_timeout else "pause",
            "autoResume": lifecycle.wake_on_use,
        },
    }


def snapshot(stored: Snapshot) -> Json:
    return {"snapshotID": stored.id, "names": [stored.alias] if stored.alias else []}
