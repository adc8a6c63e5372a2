"""Translates native resources to the JSON that E2B clients read."""

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.snapshots_pb2 import Snapshot
from sandmesh_common.ids import as_dns_label
from sandmesh_gateway.e2b import limits, metadata, network

Json = dict[str, object]

STATES = {
    "running": (pb.STATE_PENDING, pb.STATE_RUNNING),
    "paused": (pb.STATE_PAUSED, pb.STATE_SUSPENDED),
}
_NEVER = "9999-01-01T00:00:00Z"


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
        "network": network.view_of(sandbox.network_policy) | {"allowPublicTraffic": public_ports},
        "lifecycle": {
            "onTimeout": "kill" if lifecycle.delete_on_run_timeout else "pause",
            "autoResume": lifecycle.wake_on_use,
        },
    }


def metric(resources: pb.Resources, before: pb.Usage, after: pb.Usage) -> Json:
    """One E2B metrics sample, from two measurements of usage."""
    used = after.cpu_time.ToNanoseconds() - before.cpu_time.ToNanoseconds()
    passed = after.measure_time.ToNanoseconds() - before.measure_time.ToNanoseconds()
    share = used / max(passed * resources.vcpus, 1)
    return {
        "timestamp": after.measure_time.ToJsonString(),
        "timestampUnix": after.measure_time.seconds,
        "cpuCount": resources.vcpus,
        # The VMM's own threads count too, so it can pass the whole.
        "cpuUsedPct": round(100 * min(max(share, 0.0), 1.0), 2),
        "memUsed": min(after.memory_bytes, resources.memory_mib << 20),
        "memTotal": resources.memory_mib << 20,
        "memCache": 0,
        "diskUsed": min(after.disk_bytes, resources.disk_mib << 20),
        "diskTotal": resources.disk_mib << 20,
    }


def snapshot(stored: Snapshot) -> Json:
    return {"snapshotID": stored.id, "names": [stored.alias] if stored.alias else []}
