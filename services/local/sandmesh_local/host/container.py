"""Whether VMs that are started from this container will outlive it."""

import os
from pathlib import Path

from sandmesh_common.host.findings import Finding
from sandmesh_common.host.mounts import Mount, read_mounts
from sandmesh_common.settings.base import StackSettings


def check_container(settings: StackSettings) -> list[Finding]:
    if not _in_a_container():
        return [Finding("container", "ok", "not in a container")]
    findings = check_mounts(read_mounts(), settings.home, settings.run_dir.parent.resolve())
    if os.getpid() == 1:
        detail = "this container has its own pid namespace, whose end kills every VM"
        findings.append(Finding("container", "failed", detail, "give it the host's (hostPID)"))
    if all(line.endswith(":/") for line in Path("/proc/self/cgroup").read_text().splitlines()):
        detail = "this container has its own cgroup namespace, which VMs cannot leave"
        findings.append(Finding("container", "failed", detail, "give it the host's (privileged)"))
    return findings or [Finding("container", "ok", "VMs will outlive this container")]


def check_mounts(mounts: list[Mount], home: Path, run: Path) -> list[Finding]:
    """Finds the mounts that would make VMs or their files end with the container."""
    problems = []
    if _mount_of(mounts, home).kind == "overlay":
        problems.append((f"{home} ends with this container", "mount a folder of the host's there"))
    if not _mount_of(mounts, run).shared:
        detail = f"the network namespaces mounted in {run} end with this container"
        problems.append((detail, "mount the host's there, with bidirectional propagation"))
    if any(mount.kind in ("cgroup", "cgroup2") and mount.root != "/" for mount in mounts):
        detail = "only this container's own cgroups are mounted, and its end kills all in them"
        problems.append((detail, "mount the host's /sys/fs/cgroup"))
    return [Finding("container", "failed", detail, fix) for detail, fix in problems]


def _mount_of(mounts: list[Mount], path: Path) -> Mount:
    above = [mount for mount in mounts if path.is_relative_to(mount.point)]
    # A chroot lists no mount for its own root.
    unlisted = Mount("/", Path("/"), shared=False, kind="")
    return max(above, key=lambda mount: len(mount.point.parts), default=unlisted)


def _in_a_container() -> bool:
    """Detects a container by the marks that Kubernetes, Podman and Docker leave."""
    marked = {"KUBERNETES_SERVICE_HOST", "container"} & set(os.environ)
    return bool(marked) or os.path.exists("/.dockerenv")
