"""Translates native resources to the JSON that E2B clients read."""

import posixpath
import stat

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.files_pb2 import FileChange, FileInfo
from sandmesh.v1.snapshots_pb2 import Snapshot
from sandmesh_common.ids import as_dns_label
from sandmesh_gateway.e2b import limits, metadata, network

Json = dict[str, object]

STATES = {
    "running": (pb.STATE_PENDING, pb.STATE_RUNNING),
    "paused": (pb.STATE_PAUSED, pb.STATE_SUSPENDED),
}
# Clients make a port's host name from this, and by default that name is the hosted service's.
_NO_DOMAIN = "use-sandmesh-previews.invalid"
_NEVER = "9999-01-01T00:00:00Z"
_FILE_TYPES = {
    FileInfo.TYPE_DIRECTORY: "FILE_TYPE_DIRECTORY",
    FileInfo.TYPE_SYMLINK: "FILE_TYPE_SYMLINK",
}
_MODE_BITS = {
    FileInfo.TYPE_DIRECTORY: stat.S_IFDIR,
    FileInfo.TYPE_SYMLINK: stat.S_IFLNK,
    FileInfo.TYPE_FIFO: stat.S_IFIFO,
    FileInfo.TYPE_SOCKET: stat.S_IFSOCK,
    FileInfo.TYPE_DEVICE: stat.S_IFCHR,
}
_EVENTS = {FileChange.KIND_CREATED: "CREATE", FileChange.KIND_REMOVED: "REMOVE"}


def summary(sandbox: pb.Sandbox) -> Json:
    return {
        "sandboxID": as_dns_label(sandbox.id),
        "templateID": sandbox.snapshot or sandbox.template,
        "alias": sandbox.template,
        "clientID": "sandmesh",
        "envdVersion": limits.AGENT_VERSION,
        "domain": _NO_DOMAIN,
        "cpuCount": sandbox.resources.vcpus,
        "memoryMB": sandbox.resources.memory_mib,
    }


def detail(sandbox: pb.Sandbox) -> Json:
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
        "network": network.view_of(sandbox.network_policy),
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


def entry(info: FileInfo, target: FileInfo | None = None) -> Json:
    """A file as an E2B entry. A link has the type of its target, if that is known."""
    mode = int(info.mode or "0", 8)
    view: Json = {
        "name": info.name,
        "path": info.path,
        # Clients drop an entry of a type that they do not know, so a FIFO is called a file.
        "type": _FILE_TYPES.get((target or info).type, "FILE_TYPE_FILE"),
        "size": str(info.size),
        "mode": mode & 0o777,
        "permissions": stat.filemode(mode | _MODE_BITS.get(info.type, stat.S_IFREG)),
        "owner": info.owner or str(info.uid),
        "group": info.group or str(info.gid),
        "modifiedTime": info.modify_time.ToJsonString(),
    }
    if info.type == FileInfo.TYPE_SYMLINK:
        view |= {"isSymlink": True, "symlinkTarget": info.link_target}
    return view


def events(change: FileChange, root: str) -> list[tuple[str, str]]:
    """Each event's type, and its name below `root`. Missed changes are a write to `.`."""
    kinds = [(_EVENTS.get(change.kind, "WRITE"), change.path)]
    if change.kind == FileChange.KIND_MOVED:
        kinds = [("RENAME", change.old_path), ("CREATE", change.path)]
    elif change.kind == FileChange.KIND_CREATED and not change.directory:
        # An upload appears with its content already in it, and clients wait for the write.
        kinds.append(("WRITE", change.path))
    return [(f"EVENT_TYPE_{kind}", posixpath.relpath(path or root, root)) for kind, path in kinds]
