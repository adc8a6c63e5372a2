"""Names what saved a snapshot's memory, and decides which workers can restore it.

Databases and snapshots store this as text, in one of three forms:

    firecracker-1.17.0/machine-2/AuthenticAMD-25-1+7f/sha256:...   names its own VMM by digest
    qemu-7.2/machine-3/tsc-2600mhz                                 from 0.1.0, which kept no VMM
    firecracker-1.17.0/AuthenticAMD-25-1                           the same, and machine 1

The number after a processor's model has a bit for each of its `INSTRUCTION_SETS`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

# In place of those, for a snapshot without memory. No release takes it for one that it can restore.
DISK_ONLY = "disk-only"

_FORM = re.compile(
    r"(?P<driver>[a-z]+)-(?P<version>[0-9.]{1,32})(?:/machine-(?P<machine>[0-9]{1,6}))?"
    r"/(?P<processor>[^/+]{1,128}(?:\+[0-9a-f]{1,64})?)(?:/(?P<digest>sha256:[0-9a-f]{64}))?"
)
# The flags that programs choose their code by. Most others come and go with the kernel's version.
# Each one's position is stored, so add only at the end.
INSTRUCTION_SETS = (
    *("sse", "sse2", "pni", "ssse3", "sse4_1", "sse4_2", "sse4a", "xsave", "avx", "avx2", "fma"),
    *("f16c", "bmi1", "bmi2", "adx", "rdrand", "rdseed", "aes", "vaes", "pclmulqdq", "vpclmulqdq"),
    *("gfni", "sha_ni", "avx_vnni", "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"),
    *("avx512ifma", "avx512vbmi", "avx512_vbmi2", "avx512_vnni", "avx512_bitalg", "avx512_bf16"),
    *("avx512_vpopcntdq", "avx512_vp2intersect", "avx512_fp16", "amx_tile", "amx_int8", "amx_bf16"),
)


@dataclass(frozen=True)
class Compatibility:
    """The VMM, machine definition and processor that a snapshot depends on."""

    driver: str
    # As much of the VMM's version as its snapshot format depends on.
    version: str
    # The revision of the machine's definition: its processor features and devices.
    machine: int
    # What the host's processor must have in common with the one that saved it.
    processor: str
    # Of the VMM's files and the machine's definition, which are kept with the snapshot.
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> "Compatibility | None":
        if not (found := _FORM.fullmatch(text)):
            return None
        machine, digest = int(found["machine"] or 1), found["digest"] or ""
        return cls(found["driver"], found["version"], machine, found["processor"], digest)

    @property
    def vmm(self) -> str:
        """What operators call it, as in `firecracker-1.17.0/machine-2`."""
        return f"{self.driver}-{self.version}/machine-{self.machine}"

    def __str__(self) -> str:
        return "/".join(filter(None, (self.vmm, self.processor, self.digest)))


def name_processor(model: str, flags: Collection[str]) -> str:
    """Encodes a processor's model and instruction sets for `Compatibility.processor`."""
    mask = sum(1 << bit for bit, name in enumerate(INSTRUCTION_SETS) if name in flags)
    return f"{model}+{mask:x}"


def obstacle_to_restore(saved: str, current: str, kept_vmms: Collection[str]) -> str | None:
    """Says why a worker cannot restore a snapshot, or returns `None` if it can.

    `current` is the compatibility of the worker's new VMs, and `kept_vmms` are the names of the
    VMMs that it has for snapshots that bring none.
    """
    if saved == current:
        return None
    theirs, ours = Compatibility.parse(saved), Compatibility.parse(current)
    # A worker of 0.1.0 runs one VMM only.
    if theirs is None or ours is None or not ours.digest:
        return f"it was saved by {saved}, and the worker runs only {current}"
    if theirs.driver != ours.driver:
        return f"it was saved by {theirs.driver}, and the worker's driver is {ours.driver}"
    if obstacle := _obstacle_in_processor(theirs.processor, ours.processor):
        return obstacle
    if not theirs.digest and theirs.vmm not in kept_vmms:
        return f"it was saved by {theirs.vmm} before VMMs were kept, and the worker lacks that one"
    return None


def _obstacle_in_processor(saved: str, current: str) -> str | None:
    (saved_model, _, needed), (model, _, offered) = saved.partition("+"), current.partition("+")
    if saved_model != model:
        return f"it was saved on a {saved_model} processor, not on a {model}"
    mask = int(needed or "0", 16) & ~int(offered or "0", 16)
    if lacking := [name for bit, name in enumerate(INSTRUCTION_SETS) if mask >> bit & 1]:
        return f"its guest may use {', '.join(lacking)}, which the worker's processor lacks"
    return None
