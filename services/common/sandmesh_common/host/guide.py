"""Compares a host with Firecracker's guide to production hosts. All of it is advice.

docs/host.md lists the guide's items, with those that the driver and the network handle.
"""

import os
import re
import shutil
import stat
from pathlib import Path

from sandmesh_common.host import facts
from sandmesh_common.host.facts import read
from sandmesh_common.host.findings import Finding
from sandmesh_common.settings.drivers import DriverSettings

# The host kernels on which Firecracker's makers test it.
TESTED_SERIES = ("5.10", "6.1", "6.18")
DEFAULT_TIMER_PERIOD_MICROSECONDS = 200
_VULNERABILITIES = "sys/devices/system/cpu/vulnerabilities"


def check_guide(settings: DriverSettings, root: Path) -> list[Finding]:
    return [
        _check_smt(root),
        _check_ksm(root),
        _check_swap(root),
        _check_mitigations(root),
        _check_microcode(root),
        _check_nesting(root),
        _check_timer(root),
        _check_jailer_paths(settings, root),
        _check_series(root),
        _check_start_delay(root),
        _check_console(root),
        _list_unchecked(root),
    ]


def _check_smt(root: Path) -> Finding:
    if read(root / "sys/devices/system/cpu/smt/active") != "1":
        return Finding("smt", "ok", "SMT is off")
    detail = "SMT is on, so guests that share a core may read each other's data"
    return Finding("smt", "warning", detail, "add `nosmt` to the kernel's command line")


def _check_ksm(root: Path) -> Finding:
    if read(root / "sys/kernel/mm/ksm/run") != "1":
        return Finding("ksm", "ok", "same-page merging is off")
    detail = "same-page merging is on, which can show a guest what is in another's memory"
    fix = "as root, run `echo 2 > /sys/kernel/mm/ksm/run`, and disable ksmtuned"
    return Finding("ksm", "warning", detail, fix)


def _check_swap(root: Path) -> Finding:
    def keeps_plain_text(area: str) -> bool:
        device = root / "sys/block" / area.removeprefix("/dev/").lstrip("/")
        if area.startswith("/dev/zram"):
            return read(device / "backing_dev") not in ("", "none")
        return not read(device / "dm/uuid").startswith("CRYPT-")

    areas = [line.split()[0] for line in read(root / "proc/swaps").splitlines()[1:]]
    if plain := [area for area in areas if keeps_plain_text(area)]:
        detail = f"guests' memory may be swapped to {', '.join(plain)}, and stay there"
        fix = "unless that is encrypted, run `sudo swapoff -a` and take it out of /etc/fstab"
        return Finding("swap", "warning", detail, fix)
    return Finding("swap", "ok", "swap is encrypted or in memory" if areas else "there is no swap")


def _vulnerabilities(root: Path) -> dict[str, str]:
    return {path.name: read(path).lower() for path in sorted(root.glob(f"{_VULNERABILITIES}/*"))}


def _check_mitigations(root: Path) -> Finding:
    states = _vulnerabilities(root)
    states.pop("old_microcode", None)
    if not states:
        detail = "the kernel does not say which of the processor's flaws it mitigates"
        return Finding("cpu", "warning", detail, "run spectre-meltdown-checker")
    # Also in part, as in "Mitigation: Clear CPU buffers; SMT vulnerable".
    if left := [name for name, state in states.items() if re.search("vulnerable|^unknown", state)]:
        detail = f"the processor's flaws are not all mitigated: {', '.join(left)}"
        fix = (
            f"see /{_VULNERABILITIES}; update the kernel and microcode, turn SMT off, and boot"
            " without `mitigations=off`"
        )
        return Finding("cpu", "warning", detail, fix)
    return Finding("cpu", "ok", f"each of {len(states)} processor flaws is absent or mitigated")


def _check_microcode(root: Path) -> Finding:
    states = _vulnerabilities(root)
    revision = facts.processor(root).get("microcode", "of an unknown revision")
    lacking = any("no microcode" in state for state in states.values())
    if lacking or states.get("old_microcode") == "vulnerable":
        fix = "update the firmware, or install intel-microcode or amd64-microcode, and reboot"
        return Finding("microcode", "warning", f"microcode {revision} is out of date", fix)
    return Finding("microcode", "ok", f"the kernel finds no fault with microcode {revision}")


def _check_nesting(root: Path) -> Finding:
    for module in facts.nesting_modules(root):
        detail = f"{module} allows nested virtualization, which only the VMM keeps from guests"
        fix = f"unless other VMs need it, {_module_option(module, 'nested=0')}"
        return Finding("nested", "warning", detail, fix)
    return Finding("nested", "ok", "KVM offers no nested virtualization")


def _check_timer(root: Path) -> Finding:
    period = facts.parameter(root, "kvm", "min_timer_period_us")
    if not period:
        return Finding("timer", "ok", "KVM is not loaded")
    detail = f"a guest's timers may fire every {period} microseconds"
    if int(period) >= DEFAULT_TIMER_PERIOD_MICROSECONDS:
        return Finding("timer", "ok", detail)
    fix = _module_option("kvm", f"min_timer_period_us={DEFAULT_TIMER_PERIOD_MICROSECONDS}")
    return Finding("timer", "warning", f"{detail}, which costs the host CPU time", fix)


def _check_jailer_paths(settings: DriverSettings, root: Path) -> Finding:
    """Warns if a user other than root can change a path that the jailer trusts.

    The jailer runs as root, and trusts its program, the jails' folder and the namespaces'.
    """
    programs = [getattr(settings, name) or shutil.which(name) for name in ("firecracker", "jailer")]
    inputs = [settings.home / "worker", settings.cache, settings.run_dir, *filter(None, programs)]
    unsafe = []
    for named in (root / Path(each).relative_to("/") for each in inputs):
        # Both the path to a link and the path to its target.
        for path in (named, Path(os.path.realpath(named))):
            steps = [step for step in (path, *path.parents) if root in step.parents]
            unsafe += [step for step in steps if _others_can_write(step, is_input=step == path)]
    if unsafe:
        listed = ", ".join(dict.fromkeys(f"/{path.relative_to(root)}" for path in unsafe))
        detail = f"the jailer trusts what is in {listed}, which a user other than root can change"
        return Finding("jailer", "warning", detail, "use `chown root:` and `chmod go-w` on each")
    return Finding("jailer", "ok", "only root can change the paths that the jailer trusts")


def _others_can_write(path: Path, *, is_input: bool) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    writable = status.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0))
    # In a sticky folder, such as /var/tmp, nobody can replace what is root's.
    sticky_parent = status.st_mode & stat.S_ISVTX and not is_input
    return bool(status.st_uid or (writable and not sticky_parent))


def _check_series(root: Path) -> Finding:
    series = ".".join(re.findall(r"\d+", read(root / "proc/sys/kernel/osrelease"))[:2])
    if series in TESTED_SERIES:
        return Finding("support", "ok", f"Firecracker is tested on Linux {series}")
    detail = f"Firecracker's makers do not test it on Linux {series}"
    return Finding("support", "warning", detail, f"prefer {' or '.join(TESTED_SERIES[1:])}")


def _check_start_delay(root: Path) -> Finding:
    """Warns if making a VM may wait for a kernel lock.

    From Linux 6.1, KVM waits on a lock of all cgroups for each VM's huge page thread.
    """
    huge_pages = facts.parameter(root, "kvm", "nx_huge_pages")
    mounts = read(root / "proc/mounts")
    favoured = re.search(r"^\S+ \S+ cgroup2? \S*\bfavordynmods\b", mounts, re.MULTILINE)
    older = read(root / "proc/sys/kernel/osrelease").startswith("5.")
    if huge_pages in ("", "never") or favoured or older:
        return Finding("vm-start", "ok", "making a VM does not wait for cgroups")
    if _vulnerabilities(root).get("itlb_multihit") == "not affected":
        fix = _module_option("kvm", "nx_huge_pages=never")
    else:
        # `never` would turn off the mitigation that this processor needs.
        fix = "add `cgroup_favordynmods=true` to the kernel's command line"
    return Finding("vm-start", "warning", "making a VM may wait for a lock on cgroups", fix)


def _check_console(root: Path) -> Finding:
    serial = re.search(r"^ttyS\d+", read(root / "proc/consoles"), re.MULTILINE)
    level = read(root / "proc/sys/kernel/printk").partition("\t")[0]
    if not serial or level in ("0", "1"):
        return Finding("console", "ok", "the kernel does not log to a serial console")
    detail = f"the kernel logs to {serial[0]}, which is slow and can hold up a VM's start"
    fix = "add `quiet loglevel=1` to the kernel's command line"
    return Finding("console", "warning", detail, fix)


def _list_unchecked(root: Path) -> Finding:
    items = ["that memory has ECC and TRR against Rowhammer", "that microcode is the newest"]
    if "hypervisor" in facts.processor_flags(root):
        items.append("SMT, merging and swap on the machine that runs this one")
    detail = f"cannot be checked from here: {'; '.join(items)}"
    return Finding("unchecked", "warning", detail, "ask the machine's vendor or provider")


def _module_option(module: str, option: str) -> str:
    return f"put `options {module} {option}` in /etc/modprobe.d/kvm.conf and reboot"
