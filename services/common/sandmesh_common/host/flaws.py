"""A table of kernel flaws that let a guest take over its host, and which of them a kernel has.

The versions are those of the kernel's own CVE records. docs/host.md shows the table, and says how
to keep it.
"""

from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from pathlib import Path

from sandmesh_common.host import facts
from sandmesh_common.host.findings import Finding
from sandmesh_common.host.kernel import Kernel, Version, running_kernel

TABLE_DATE = date(2026, 12, 30)
OVERRIDE = "SANDMESH_ALLOW_VULNERABLE_KERNEL"


class Route(Enum):
    """What a guest needs in order to reach a flaw."""

    NETWORK_DEVICE = auto()
    # Nested virtualization, or a host without EPT or NPT.
    SHADOW_PAGING = auto()
    NESTED_AMD = auto()


class Verdict(Enum):
    """Whether a kernel has a flaw."""

    VULNERABLE = auto()
    FIXED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Flaw:
    """One CVE, and the kernel versions that it affects."""

    id: str
    route: Route
    introduced: Version
    # The first fixed release of each stable series, and last the mainline release with the fix.
    fixed: tuple[Version, ...]
    # When a fix was first published, where that is known. No kernel built earlier has one.
    first_fix: date | None = None


# fmt: off
FLAWS = (
    Flaw(
        "CVE-2026-53359", Route.SHADOW_PAGING, (2, 6, 36),
        ((5, 15, 222), (6, 1, 177), (6, 6, 144), (6, 12, 95), (6, 18, 38), (7, 1, 3), (7, 2, 0)),
    ),
    Flaw(
        "CVE-2026-64561", Route.SHADOW_PAGING, (5, 9, 0),
        ((5, 15, 218), (6, 1, 183), (6, 6, 148), (6, 12, 101), (6, 18, 42), (7, 1, 6), (7, 2, 0)),
    ),
    Flaw(
        "CVE-2026-99312", Route.NESTED_AMD, (5, 15, 81),
        ((5, 15, 226), (6, 1, 193), (6, 6, 163), (6, 12, 118), (6, 18, 64), (7, 3, 5), (7, 4, 0)),
    ),
    Flaw(
        "CVE-2026-99999", Route.NETWORK_DEVICE, (2, 6, 27),
        (
            (5, 10, 272), (5, 15, 223), (6, 1, 190), (6, 6, 159), (6, 12, 113), (6, 18, 57),
            (7, 2, 11), (7, 3, 0),
        ),
        first_fix=date(2026, 10, 7),
    ),
)
# fmt: on


def assess(flaw: Flaw, kernel: Kernel) -> Verdict:
    """Decides from a kernel's version and build date whether it has a flaw."""
    if kernel.upstream >= _nearest_fix(flaw, kernel):
        return Verdict.FIXED
    if kernel.upstream < flaw.introduced:
        # A distribution backports flaws along with fixes.
        return Verdict.FIXED if kernel.unmodified else Verdict.UNKNOWN
    if kernel.live_patched:
        return Verdict.UNKNOWN
    if kernel.built and flaw.first_fix and kernel.built < flaw.first_fix:
        return Verdict.VULNERABLE
    return Verdict.VULNERABLE if kernel.unmodified else Verdict.UNKNOWN


def check_flaws(root: Path, *, allowed: bool) -> list[Finding]:
    """Fails for a flaw that is certain, that this host's KVM leaves open, and is not `allowed`."""
    # A clock that is behind must not make a kernel look older than it is.
    kernel = running_kernel(root, max(date.today(), TABLE_DATE))
    name, table, routes = f"Linux {kernel.release}", f"(table of {TABLE_DATE})", _open_routes(root)
    unfixed = [f for f in FLAWS if f.route in routes and assess(f, kernel) is not Verdict.FIXED]
    findings = []

    def remedy(flaws: list[Flaw]) -> str:
        by_nesting = all(routes[flaw.route] for flaw in flaws)
        return _update_advice(flaws, kernel) + (
            ", or turn off nested virtualization" if by_nesting else ""
        )

    if certain := [flaw for flaw in unfixed if assess(flaw, kernel) is Verdict.VULNERABLE]:
        detail = f"{name} has {_ids(certain)}, by which a guest can take over this host {table}"
        consent = f"{OVERRIDE} is set" if allowed else f"or set {OVERRIDE}=true to accept the risk"
        fix = f"{remedy(certain)}; {consent}"
        findings.append(Finding("kernel", "warning" if allowed else "failed", detail, fix))
    if doubtful := [flaw for flaw in unfixed if flaw not in certain]:
        why = "a live patch" if kernel.live_patched else "a backport"
        detail = (
            f"it cannot be known whether {name} has {_ids(doubtful)}, by which a guest can take"
            f" over this host, since {why} does not show in its version {table}"
        )
        fix = f"look in your distribution's security tracker, or {remedy(doubtful)}"
        findings.append(Finding("kernel", "warning", detail, fix))
    clear = f"{name} is open to none of {len(FLAWS)} known guest-to-host flaws {table}"
    return findings or [Finding("kernel", "ok", clear)]


def _open_routes(root: Path) -> dict[Route, bool]:
    """The routes that this host leaves open, and for each whether only nesting opens it.

    New guests get no nested virtualization. But a snapshot of 0.1.0 keeps it, and a VMM that is
    taken over has it.
    """
    routes = {Route.NETWORK_DEVICE: False}
    if modules := facts.nesting_modules(root):
        routes[Route.SHADOW_PAGING] = True
    if "kvm_amd" in modules:
        routes[Route.NESTED_AMD] = True
    if facts.shadows_every_guest(root):
        routes[Route.SHADOW_PAGING] = False
    return routes


def _nearest_fix(flaw: Flaw, kernel: Kernel) -> Version:
    return next((fix for fix in flaw.fixed if fix[:2] == kernel.upstream[:2]), flaw.fixed[-1])


def _ids(flaws: list[Flaw]) -> str:
    return ", ".join(flaw.id for flaw in flaws)


def _update_advice(flaws: list[Flaw], kernel: Kernel) -> str:
    version = ".".join(map(str, max(_nearest_fix(flaw, kernel) for flaw in flaws)))
    return f"install your distribution's newest kernel (upstream: {version} or later) and reboot"
