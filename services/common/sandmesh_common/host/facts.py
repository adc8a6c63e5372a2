"""Reads what /proc and /sys say of a host's processor and of KVM."""

import os
from pathlib import Path

ROOT = Path("/")
# KVM's module for each vendor, and its parameter for the processor's second level of page tables.
_PAGING_PARAMETERS = {"kvm_intel": "ept", "kvm_amd": "npt"}


def read(path: Path) -> str:
    """A file's text, or "" if it cannot be read: which exist depends on the kernel's modules."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def processor(root: Path = ROOT) -> dict[str, str]:
    """The first processor's lines of /proc/cpuinfo."""
    lines = read(root / "proc/cpuinfo").partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


def processor_flags(root: Path = ROOT) -> set[str]:
    return set(processor(root).get("flags", "").split())


def kvm_absence(root: Path = ROOT) -> str:
    """Why this host has no KVM, or nothing if it has. A KVM that is broken is not absent."""
    if not {"vmx", "svm"} & processor_flags(root):
        return "the processor offers no hardware virtualization (no vmx or svm flag)"
    return "" if os.path.exists(root / "dev/kvm") else "/dev/kvm is missing"


def kvm_failure() -> str:
    """Tries to open /dev/kvm, and says why it does not open, or nothing if it does."""
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except OSError as error:
        return f"/dev/kvm does not open ({error.strerror})"
    return ""


def parameter(root: Path, module: str, name: str) -> str:
    return read(root / "sys/module" / module / "parameters" / name)


def nesting_modules(root: Path) -> list[str]:
    """KVM's modules that let a VMM give its guest nested virtualization."""
    return [module for module in _PAGING_PARAMETERS if _is_on(root, module, "nested")]


def shadows_every_guest(root: Path) -> bool:
    """Whether KVM keeps shadow page tables for ordinary guests too, for want of EPT or NPT."""
    in_hardware = any(_is_on(root, *each) for each in _PAGING_PARAMETERS.items())
    return os.path.exists(root / "dev/kvm") and not in_hardware


def _is_on(root: Path, module: str, name: str) -> bool:
    # Some are booleans and some integers, by module and by release.
    return parameter(root, module, name) in ("Y", "1")
