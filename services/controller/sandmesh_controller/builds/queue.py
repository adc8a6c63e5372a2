"""The builds that a first use asks for. Each waits in its project's queue until it may run.

A queued build has no worker, so it holds no capacity.
"""

import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import SCOPE_TEMPLATES
from sandmesh.v1.sandboxes_pb2 import Resources
from sandmesh.v1.templates_pb2 import BuildTemplateRequest
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_controller.builds import lifecycle
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.template_models import QUEUED, RUNNING, Build
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import sizes, views
from sandmesh_controller.scheduling import placement, quotas
from sandmesh_controller.scheduling.capacity import load_capacities
from sandmesh_controller.templates import catalog, limits
from sandmesh_controller.templates.built_in import NO_PROJECT
from sandmesh_controller.templates.first_use import UnbuiltError

_PROJECTS = sa.select(Build.project_id).where(QUEUED).distinct()
# They end as sandboxes and other builds do.
_SHORTAGES = (Reason.NO_CAPACITY, Reason.DISK_FULL, Reason.QUOTA_EXCEEDED)


def join(tx: Transaction, caller: Principal, wanted: UnbuiltError) -> Build:
    """Returns the template's open build, or else adds one."""
    project_id = tx.project(caller.project_id).id if wanted.image else NO_PROJECT
    same = lifecycle.OPEN.where(Build.project_id == project_id, Build.name == wanted.name)
    if wanted.worker_id and not wanted.image:
        same = same.where(Build.worker_id.in_((wanted.worker_id, "")))
    # One that still waits for another caller's chosen worker may wait for ever.
    suitable = (
        each
        for each in tx.sql.scalars(same).all()
        if each.worker_id
        or wanted.image
        or _open(tx, each).only_worker_id in ("", wanted.worker_id)
    )
    if build := next(suitable, None):
        if wanted.capacity_seconds:
            # It waits for room for as long as any of its creates would.
            operation = tx.sql.get_one(Operation, build.operation_id)
            wanted_time = tx.now + wanted.capacity_seconds
            operation.capacity_time = max(operation.capacity_time, wanted_time)
        return build
    lifecycle.check_not_shutting_down(tx)
    if wanted.image:
        if SCOPE_TEMPLATES not in caller.scopes:
            raise ServiceError(
                Reason.MISSING_SCOPE,
                f"building a template of {wanted.image} needs the templates scope; "
                "once it is built, creating from it does not",
            )
        quotas.admit_template(tx, project_id, [wanted.name])
    is_first = tx.sql.scalar(_queue_of(project_id).limit(1)) is None
    owner = Principal(project_id=project_id, subject=caller.subject if wanted.image else "")
    owner.credential_id = caller.credential_id
    build, operation = lifecycle.add(tx, owner, _order(tx, project_id, wanted), "", "")
    operation.capacity_time = tx.now + wanted.capacity_seconds
    build.deadline_time = operation.deadline_time = tx.now + limits.MAX_QUEUED_SECONDS
    if is_first or not wanted.image:
        _try_to_start(tx, build)
    return build


def projects(tx: Transaction) -> list[str]:
    """The projects that have a queue."""
    return list(tx.sql.scalars(_PROJECTS))


def advance(tx: Transaction, project_id: str) -> None:
    """Starts a project's queued builds in order, and fails those that never will start."""
    for build in tx.sql.scalars(_queue_of(project_id).limit(limits.QUEUE_BATCH)).all():
        try:
            if tx.now >= build.deadline_time:
                message = "the build waited too long for its turn; see the project's quota"
                raise ServiceError(Reason.DEADLINE_EXCEEDED, message)
            # Built-in templates serve every project, so none holds up another.
            if not _try_to_start(tx, build) and project_id != NO_PROJECT:
                return
        except ServiceError as error:
            lifecycle.end(tx, build.id, error)


def _open(tx: Transaction, build: Build) -> RunBuildRequest:
    return RunBuildRequest.FromString(tx.vault.open(build.sealed_order, build.id))


def _queue_of(project_id: str) -> "sa.Select[Build]":
    return sa.select(Build).where(QUEUED, Build.project_id == project_id).order_by(Build.id)


def _order(tx: Transaction, project_id: str, wanted: UnbuiltError) -> RunBuildRequest:
    spec = BuildTemplateRequest(
        name=wanted.name, timeout=views.duration(limits.DEFAULT_BUILD_SECONDS)
    )
    if wanted.image:
        spec.image = wanted.image
        spec.resources.CopyFrom(Resources(**sizes.DEFAULT))
        if username := wanted.pull.username:
            registry = wanted.image.partition("/")[0]
            spec.registry_logins.add(
                registry=registry, username=username, password=wanted.pull.password
            )
    else:
        template = catalog.find(tx, NO_PROJECT, wanted.name, "name").template
        spec.resources.CopyFrom(template.resources)
    return RunBuildRequest(
        build_id=new_id("bld"),
        project_id=project_id,
        spec=spec,
        built_in=not wanted.image,
        only_worker_id=wanted.worker_id,
        needs_kvm=wanted.kvm,
    )


def _try_to_start(tx: Transaction, build: Build) -> bool:
    """Places a queued build, or says that it must wait. Raises if waiting would not help."""
    if tx.shutting_down:
        return False
    order = _open(tx, build)
    operation = tx.sql.get_one(Operation, build.operation_id)
    try:
        if not order.built_in:
            quotas.admit_build(tx, build.project_id, build.vcpus, build.memory_mib)
        build.worker_id = _place(tx, order)
    except ServiceError as error:
        running = sa.select(Build.id).where(RUNNING, Build.project_id == build.project_id)
        may_wait = tx.now < operation.capacity_time or tx.sql.scalar(running.limit(1))
        if error.reason is Reason.UNAVAILABLE or (error.reason in _SHORTAGES and may_wait):
            return False
        raise
    build.deadline_time = operation.deadline_time = tx.now + order.spec.timeout.ToSeconds()
    order.deadline_time.CopyFrom(views.timestamp(build.deadline_time))
    build.sealed_order = tx.vault.seal(order.SerializeToString(), build.id)
    tx.signals.update((Build.__tablename__, build.id))
    return True


def _place(tx: Transaction, order: RunBuildRequest) -> str:
    resources, workers = order.spec.resources, load_capacities(tx)
    if order.built_in:
        workers = [worker for worker in workers if order.spec.name in worker.report.recipes]
    need = placement.Need(
        vcpus=resources.vcpus,
        memory_mib=resources.memory_mib,
        disk_mib=resources.disk_mib,
        kvm=order.needs_kvm,
        every_port=placement.opens_every_port(order.spec.network_policy),
        only=order.only_worker_id,
    )
    return placement.choose(need, workers).id
