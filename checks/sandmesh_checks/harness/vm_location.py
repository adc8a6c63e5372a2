"""Finds the VM and the VMM process of a sandbox in a temporary stack."""

import hashlib
from pathlib import Path

from sandmesh import Sandbox
from sandmesh_checks.harness.failure import Failure
from sandmesh_checks.harness.stack import Stack
from sandmesh_worker.drivers.jails import JAILS
from sandmesh_worker.drivers.record import read_record
from sandmesh_worker.sandbox.registry import SANDBOXES
from sandmesh_worker.storage.records import RECORD_NAME, SandboxRecord, VmInfo


def locate_vm(stack: Stack, box: Sandbox) -> VmInfo:
    """Reads what the worker has recorded about the sandbox's VM."""
    record = SandboxRecord.read(stack.home / "worker" / SANDBOXES / box.id / RECORD_NAME)
    if record.vm_info is None:
        raise Failure(f"sandbox {box.id} has no VM")
    return record.vm_info


def vmm_pid(stack: Stack, box: Sandbox) -> int:
    record = read_record(stack.home / "worker" / "vms" / JAILS / locate_vm(stack, box).vm_id)
    if record is None:
        raise Failure(f"the VM of sandbox {box.id} has no record")
    return record.process.pid


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
