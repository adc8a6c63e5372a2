"""Checks what the VM offers its guest: the processor's features, and its devices."""

import json
from pathlib import PurePath

from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.harness.guests import python
from sandmesh_checks.verify.boundaries.lifecycle import OWN_DEVICE
from sandmesh_checks.verify.subject import Subject, check

NESTING_FLAGS = {"vmx", "svm"}
# Every x86-64 processor has these, one in each of the leaves that hold the two above.
CERTAIN_FLAGS = {"sse2", "lm"}

# The guest's kernel hides a flag that it cannot use, so the processor is asked too. The code runs
# CPUID for the leaf in its argument, and returns EDX above ECX:
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov eax, edx; shl rax, 32; or rax, rcx; pop rbx; ret
READ_FLAGS = """
import ctypes, json, mmap
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("53 89f8 31c9 0fa2 89d0 48c1e020 4809c8 5b c3"))
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
cpuid = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint32)(address)
bits = {"vmx": (1, 5), "sse2": (1, 32 + 26), "svm": (0x80000001, 2), "lm": (0x80000001, 32 + 29)}
lines = [line for line in open("/proc/cpuinfo") if line.startswith("flags")]
print(json.dumps({
    "/proc/cpuinfo": [name for name in bits if any(name in line.split() for line in lines)],
    "CPUID": [name for name, (leaf, bit) in bits.items() if cpuid(leaf) >> bit & 1],
}))
"""

_WRITE_AND_FLUSH = f"""
import json, os
disk = "/sys/block/{PurePath(OWN_DEVICE).name}/"
def counts():
    fields = open(disk + "stat").read().split()
    return int(fields[4]), int(fields[15])
before = counts()
with open("/var/tmp/flushed", "wb", buffering=0) as file:
    file.write(os.urandom(4096))
    os.fsync(file.fileno())
writes, flushes = (now - then for now, then in zip(counts(), before))
print(json.dumps([open(disk + "queue/write_cache").read().strip(), writes, flushes]))
"""


@check(
    "no-nesting",
    "The guest's processor has neither vmx nor svm",
    control="the same reading finds flags that every processor has",
)
def no_nesting(subject: Subject) -> None:
    seen = json.loads(python(subject.create(), READ_FLAGS))
    for source in ("/proc/cpuinfo", "CPUID"):
        flags = set(seen[source])
        control(flags >= CERTAIN_FLAGS, f"{source} lacks flags that every processor has")
        offered = " and ".join(sorted(flags & NESTING_FLAGS))
        expect(not offered, f"the guest has nested virtualization: {source} shows {offered}")


@check(
    "disk-flush",
    "The writable disk has a write-back cache, and the guest's fsync flushes it",
    control="the same counters show the write",
)
def disk_flush(subject: Subject) -> None:
    cache, writes, flushes = json.loads(python(subject.create(), _WRITE_AND_FLUSH))
    control(writes, "the write did not reach the disk")
    expect(cache == "write back", f"the disk's cache is {cache!r}, so the guest never flushes it")
    expect(flushes, "the guest's fsync sent the disk no flush")


CHECKS = [no_nesting, disk_flush]
