"""Counts what depends on each VMM, and retires and reinstates VMMs.

Retiring one only adds a row, which placement reads. So it deletes nothing, and can be undone.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from sandmesh.v1 import vmms_pb2 as pb
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller import limits
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_models import RetiredVmm, Worker
from sandmesh_controller.sandboxes import transitions
from sandmesh_controller.scheduling.capacity import load_capacities, vmm_of

_HAS_VM = Sandbox.state.in_([State.RUNNING, State.PAUSED])
_PLACED_AND_NOT_STARTED = sa.select(Sandbox).where(Sandbox.reserved == sa.true(), ~_HAS_VM)


class _Dependents(NamedTuple):
    """One kind of row whose memory needs a VMM."""

    kind: pb.VmmDependent.Kind.ValueType
    # The field of `Vmm` that counts them.
    total: str
    table: type[Sandbox] | type[Snapshot]
    condition: sa.ColumnElement[bool]
    compatibility: sa.SQLColumnExpression[Any]


def _kinds(tx: Transaction) -> Iterator[_Dependents]:
    # A worker of 0.1.0 does not say what each VM runs on, and has only one VMM.
    defaults = [
        (Sandbox.worker_id == worker_id, report.compatibility)
        for worker_id, stored in tx.sql.execute(sa.select(Worker.id, Worker.report))
        if not (report := ReportRequest.FromString(stored)).protocol
    ]
    own = (Sandbox.vm_compatibility != "", Sandbox.vm_compatibility)
    kind = pb.VmmDependent
    yield _Dependents(
        kind.KIND_RUNNING, "running_sandboxes", Sandbox, _HAS_VM, sa.case(own, *defaults, else_="")
    )
    yield _Dependents(
        kind.KIND_SUSPENDED,
        "suspended_sandboxes",
        Sandbox,
        Sandbox.state == State.SUSPENDED,
        Sandbox.snapshot_compatibility,
    )
    committed = Snapshot.stored_id.is_not(None)
    yield _Dependents(kind.KIND_SNAPSHOT, "snapshots", Snapshot, committed, Snapshot.compatibility)


def _counts(tx: Transaction, each: _Dependents) -> dict[str, int]:
    """Counts the rows of one kind, by compatibility."""
    rows = sa.select(sa.label("saved", each.compatibility)).where(each.condition).subquery()
    counted = tx.sql.execute(sa.select(rows.c.saved, sa.func.count()).group_by(rows.c.saved))
    return {row[0]: row[1] for row in counted}


def list_vmms(tx: Transaction) -> list[pb.Vmm]:
    """Every VMM that is in use, that a worker has, or that is retired, by name."""
    found: dict[str, pb.Vmm] = {}

    def entry(name: str) -> pb.Vmm:
        return found.setdefault(name, pb.Vmm(name=name))

    for each in _kinds(tx):
        for compatibility, count in _counts(tx, each).items():
            vmm = entry(vmm_of(compatibility))
            setattr(vmm, each.total, getattr(vmm, each.total) + count)
    for worker in load_capacities(tx):
        entry(vmm_of(worker.report.compatibility)).is_default |= worker.leased
        for name in worker.report.kept_vmms:
            entry(name)
    for name in tx.sql.scalars(sa.select(RetiredVmm.name)):
        entry(name).retired = True
    return [found[name] for name in sorted(found) if name]


def _find(tx: Transaction, name: str) -> list[pb.Vmm]:
    if not name:
        raise fields.invalid("name", "is required")
    found = [vmm for vmm in list_vmms(tx) if name in (vmm.name, vmm.name.partition("/")[0])]
    if not found:
        message = f"there is no VMM {fields.quoted(name)}; `sandmesh vmm list` shows their names"
        raise ServiceError(Reason.NOT_FOUND, message, field="name")
    return found


def retire(tx: Transaction, name: str, *, validate_only: bool) -> pb.RetireVmmResponse:
    """Retires the VMMs that `name` matches, and lists what depends on them."""
    found = _find(tx, name)
    names = {vmm.name for vmm in found}
    for worker in load_capacities(tx):
        if worker.leased and (default := vmm_of(worker.report.compatibility)) in names:
            raise ServiceError(
                Reason.IN_USE,
                f"worker {worker.id} gives {default} to new sandboxes; upgrade or stop that "
                "worker first",
                field="name",
            )
    dependents = list(_dependents(tx, names))
    if not validate_only:
        for vmm in found:
            tx.sql.merge(RetiredVmm(name=vmm.name))
            vmm.retired = True
        _place_again(tx, names)
    return pb.RetireVmmResponse(vmms=found, dependents=dependents)


def _dependents(tx: Transaction, names: Collection[str]) -> Iterator[pb.VmmDependent]:
    for each in _kinds(tx):
        saved = [text for text in _counts(tx, each) if vmm_of(text) in names]
        query = sa.select(each.table.id, each.table.project_id).order_by(each.table.id)
        query = query.where(each.condition, each.compatibility.in_(saved))
        for row in tx.sql.execute(query.limit(limits.MAX_NAMED_DEPENDENTS)):
            yield pb.VmmDependent(id=row.id, project_id=row.project_id, kind=each.kind)


def _place_again(tx: Transaction, names: Collection[str]) -> None:
    """Releases the reservations of sandboxes that need these VMMs and have yet to start.

    Placement would not otherwise check them again.
    """
    for sandbox in tx.sql.scalars(_PLACED_AND_NOT_STARTED).all():
        waits = sandbox.awaits_snapshot or sandbox.needs_probe
        if waits and vmm_of(sandbox.snapshot_compatibility) in names:
            transitions.release(tx, sandbox)
            tx.touch(sandbox)


def reinstate(tx: Transaction, name: str) -> pb.ReinstateVmmResponse:
    found = _find(tx, name)
    for vmm in found:
        tx.sql.execute(sa.delete(RetiredVmm).where(RetiredVmm.name == vmm.name))
        vmm.retired = False
    # A worker whose default it is takes sandboxes again.
    tx.capacity_changed = True
    return pb.ReinstateVmmResponse(vmms=found)
