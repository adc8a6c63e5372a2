"""Counts what a project uses, and enforces its quota."""

from collections.abc import Collection

import sqlalchemy as sa

from sandmesh.v1.quotas_pb2 import QuotaAmounts
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.project_models import Project
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.template_models import (
    QUEUED,
    RUNNING,
    Build,
    BuiltTemplate,
    TemplateName,
    Upload,
)
from sandmesh_controller.db.transaction import Transaction

_PROJECT_ID = sa.bindparam("project_id", type_=sa.String)
# The amounts that take a query to count.
_COUNTS = {
    name: sa.select(sa.func.count()).where(table.project_id == _PROJECT_ID)
    for name, table in (
        ("snapshots", Snapshot),
        ("templates", BuiltTemplate),
        ("template_names", TemplateName),
        ("uploads", Upload),
    )
}
# Those with keys are a cache, with a bound of its own.
_COUNTS["uploads"] = _COUNTS["uploads"].where(Upload.key == "")
_BUILDS = sa.select(Build.vcpus, Build.memory_mib).where(Build.project_id == _PROJECT_ID, RUNNING)
_OPEN_BUILDS = sa.select(sa.func.count()).where(Build.project_id == _PROJECT_ID, QUEUED | RUNNING)


def limits_of(project: Project) -> QuotaAmounts:
    """What the operator has set, over the defaults."""
    amounts = QuotaAmounts(**limits.DEFAULT_QUOTA)
    amounts.MergeFromString(project.limits)
    return amounts


def account(tx: Transaction, sandbox: Sandbox) -> None:
    """Brings the project's counts up to date with one sandbox. Safe to repeat."""
    alive = sandbox.state is not State.DELETED
    active = alive and _is_active(sandbox)
    more, more_active = alive - sandbox.counted, active - sandbox.counted_active
    if more or more_active:
        sandbox.counted, sandbox.counted_active = alive, active
        project = tx.project(sandbox.project_id)
        project.sandboxes += more
        project.disk_mib += more * sandbox.disk_mib
        project.active_sandboxes += more_active
        project.vcpus += more_active * sandbox.vcpus
        project.memory_mib += more_active * sandbox.memory_mib


def account_change(tx: Transaction, sandbox: Sandbox, size: dict[str, int]) -> None:
    """Moves the project's counts to a size that the sandbox is about to be given."""
    project = tx.project(sandbox.project_id)
    for name, more in _changes(sandbox, size).items():
        setattr(project, name, getattr(project, name) + more)


def _changes(sandbox: Sandbox, size: dict[str, int]) -> dict[str, int]:
    """How this size would change each amount that the project now counts of the sandbox."""
    names = ["disk_mib"] * sandbox.counted + ["vcpus", "memory_mib"] * sandbox.counted_active
    return {name: size[name] - getattr(sandbox, name) for name in names}


def _is_active(sandbox: Sandbox) -> bool:
    return sandbox.reserved or sandbox.awaits_capacity or sandbox.state is State.PENDING


def usage(tx: Transaction, project: Project, counted: Collection[str] = _COUNTS) -> QuotaAmounts:
    """What the project uses. Of the amounts that take a query, only the `counted` ones."""
    used = QuotaAmounts(
        sandboxes=project.sandboxes,
        active_sandboxes=project.active_sandboxes,
        vcpus=project.vcpus,
        memory_mib=project.memory_mib,
        disk_mib=project.disk_mib,
        builds=0,
    )
    owner = {"project_id": project.id}
    for name in _COUNTS.keys() & counted:
        setattr(used, name, tx.sql.execute(_COUNTS[name], owner).scalar_one())
    for vcpus, memory_mib in tx.sql.execute(_BUILDS, owner):
        used.builds += 1
        used.vcpus += vcpus
        used.memory_mib += memory_mib
    return used


def admit_sandboxes(tx: Transaction, like: Sandbox, count: int) -> None:
    """Raises unless the quota allows `count` more sandboxes like this one.

    Call it, like each `admit_` function, before adding what it admits.
    """
    _admit(
        tx, like.project_id, sandboxes=count, disk_mib=like.disk_mib * count, **_vms(like, count)
    )
    existing = tx.project(like.project_id).sandboxes
    check_count(existing + count, limits.MAX_SANDBOXES_PER_PROJECT, "sandboxes")


def admit_vm(tx: Transaction, sandbox: Sandbox) -> None:
    if not _is_active(sandbox):
        account(tx, sandbox)
        _admit(tx, sandbox.project_id, **_vms(sandbox, 1))


def admit_size(tx: Transaction, sandbox: Sandbox, size: dict[str, int]) -> None:
    """Checks only the amounts that grow, so that a project over its quota can shrink."""
    account(tx, sandbox)
    growth = {name: more for name, more in _changes(sandbox, size).items() if more > 0}
    _admit(tx, sandbox.project_id, **growth)


def admit_build(tx: Transaction, project_id: str, vcpus: int, memory_mib: int) -> None:
    _admit(tx, project_id, builds=1, vcpus=vcpus, memory_mib=memory_mib)


def admit_template(tx: Transaction, project_id: str, names: Collection[str]) -> None:
    """Raises unless the quota allows a template with these names, and one for each open build."""
    open_builds = tx.sql.execute(_OPEN_BUILDS, {"project_id": project_id}).scalar_one()
    _admit(tx, project_id, templates=1 + open_builds)
    admit_names(tx, project_id, names, open_builds)


def admit_names(tx: Transaction, project_id: str, names: Collection[str], more: int = 0) -> None:
    if new := sum(tx.sql.get(TemplateName, (project_id, name)) is None for name in names):
        _admit(tx, project_id, template_names=new + more)


def admit_upload(tx: Transaction, project_id: str) -> None:
    _admit(tx, project_id, uploads=1)


def admit_snapshot(tx: Transaction, project_id: str) -> None:
    _admit(tx, project_id, snapshots=1)
    existing = tx.sql.execute(_COUNTS["snapshots"], {"project_id": project_id}).scalar_one()
    check_count(existing + 1, limits.MAX_SNAPSHOTS_PER_PROJECT, "snapshots")


def check_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise ServiceError(
            Reason.QUOTA_EXCEEDED, f"a project can have at most {most} {things}; delete some"
        )


def _vms(like: Sandbox, count: int) -> dict[str, int]:
    return {
        "active_sandboxes": count,
        "vcpus": like.vcpus * count,
        "memory_mib": like.memory_mib * count,
    }


def _admit(tx: Transaction, project_id: str, **wanted: int) -> None:
    stored = limits_of(tx.project(project_id))
    allowed = {field.name: most for field, most in stored.ListFields() if field.name in wanted}
    if not allowed:
        return
    used = usage(tx, tx.project(project_id), allowed)
    for name, most in allowed.items():
        if getattr(used, name) + wanted[name] > most:
            raise ServiceError(
                Reason.QUOTA_EXCEEDED,
                f"the project's quota of {name} is {most}, it uses {getattr(used, name)}, and this "
                f"needs {wanted[name]}; free some, or have an operator raise the quota",
            )
