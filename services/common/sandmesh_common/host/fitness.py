"""Decides whether VMs may be run on this host with these settings.

Two things forbid it: KVM on a kernel that is certainly vulnerable, and emulation that nobody asked
for behind a listener that other machines can reach.
"""

import ipaddress
from pathlib import Path

import structlog

from sandmesh_common.errors import StartupError
from sandmesh_common.host.facts import ROOT, kvm_absence
from sandmesh_common.host.findings import Finding
from sandmesh_common.host.flaws import check_flaws
from sandmesh_common.host.guide import check_guide
from sandmesh_common.rpc import Service
from sandmesh_common.settings.gateway import split_listen
from sandmesh_common.settings.services import HostCheckSettings


def require_fit_host(
    settings: HostCheckSettings, *, hardware_isolation: bool, root: Path = ROOT
) -> None:
    """Raises `StartupError` if a worker must not start here, and logs what is in doubt.

    The worker calls it when it knows its driver, and before it listens.
    """
    if not hardware_isolation:
        findings = check_emulation(settings, fleet=settings.tls_folder is not None)
    else:
        findings = check_flaws(root, allowed=settings.allow_vulnerable_kernel)
    # `up` checks the host before it starts a worker. One that its supervisor starts later may be
    # needed by `down`, to suspend the sandboxes before the host is put right.
    if (settings.run_dir / Service.LOCAL).exists():
        findings = [finding.as_warning() for finding in findings]
    for finding in findings:
        if finding.result == "failed":
            raise StartupError(str(finding))
        if finding.result == "warning":
            structlog.get_logger().warning("the host may be unsafe", problem=str(finding))


def may_use_kvm(settings: HostCheckSettings, root: Path = ROOT) -> bool:
    """Whether the settings allow KVM and the host has it."""
    return settings.driver != "qemu" and not kvm_absence(root)


def review_host(settings: HostCheckSettings, root: Path = ROOT) -> list[Finding]:
    """The kernel's flaws and the production guide, as `doctor` and `verify` show them."""
    flaws = check_flaws(root, allowed=settings.allow_vulnerable_kernel)
    if not may_use_kvm(settings, root):
        # Emulation promises no boundary that a flaw could break.
        flaws = [finding.as_warning() for finding in flaws]
    return [*flaws, *check_guide(settings, root)]


def check_emulation(settings: HostCheckSettings, *, fleet: bool) -> list[Finding]:
    """Fails if emulation that nobody chose would serve a listener beyond loopback.

    Call it for a stack or a fleet's worker that emulates. Previews and E2B share the two listeners.
    """
    listeners = {"SANDMESH_LISTEN": settings.listen, "SANDMESH_DATA_LISTEN": settings.data_listen}
    if fleet:
        listeners["SANDMESH_RPC_LISTEN"] = settings.rpc_listen
    public = [
        f"{variable} is {listen}"
        for variable, listen in listeners.items()
        if not ipaddress.ip_address(split_listen(listen)[0]).is_loopback
    ]
    if settings.driver != "auto" or not public:
        return []
    detail = (
        "VMs here would be emulated, which is not a security boundary, and"
        f" {' and '.join(public)}, beyond loopback"
    )
    fix = "use KVM, listen on 127.0.0.1, or set SANDMESH_DRIVER=qemu to accept emulation"
    return [Finding("listen", "failed", detail, fix)]
