"""Makes sandboxes: from a template, from a named snapshot, or by a fork."""

import json
from collections.abc import Collection

from sandmesh.v1 import sandboxes_pb2
from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.permissions_pb2 import SCOPE_EXEC
from sandmesh_common import fields
from sandmesh_common.compatibility import DISK_ONLY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller import limits
from sandmesh_controller.db import label_index, project_limit, stored_snapshots
from sandmesh_controller.db.enums import Cause, State, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker
from sandmesh_controller.resources import access, operations, rate_limits, sizes
from sandmesh_controller.sandboxes import (
    annotations,
    inline_secrets,
    issuing,
    network_policy,
    sessions,
    specs,
    state_machine,
    transitions,
)
from sandmesh_controller.scheduling import cordons, quotas, restores
from sandmesh_controller.scheduling.capacity import WorkerCapacity
from sandmesh_controller.templates import catalog, first_use
from sandmesh_controller.templates.built_in import Found
from sandmesh_controller.templates.names import plain_name


def create(
    tx: Transaction,
    caller: Principal,
    request: sandboxes_pb2.CreateSandboxRequest,
    just_built: Collection[str],
) -> Operation:
    """Checks a request, adds its sandbox, and opens the create operation.

    Raises `UnbuiltError` only after every other check, so that a bad request starts no build.
    """
    spec, project_id = request.sandbox, caller.project_id
    capacity_seconds = fields.capacity_seconds(request.capacity_timeout)
    fields.check_alias(spec.alias, "sandbox.alias")
    fields.check_enum(spec.isolation, sandboxes_pb2.Isolation.values(), "sandbox.isolation")
    shape = sizes.checked(spec.resources, "sandbox.resources")
    rates = rate_limits.checked(spec.rate_limits, tx.settings)
    if spec.cold and not spec.snapshot:
        raise fields.invalid("sandbox.cold", "needs a snapshot, whose disk it boots")
    image = first_use.checked_image(spec.image, spec.pull, "sandbox.")
    if image and (spec.template or spec.snapshot):
        raise fields.invalid("sandbox.image", "cannot be given with a template or a snapshot")
    labels = specs.layered_labels(caller, "sandbox.labels", spec.labels)
    policy = None
    if spec.HasField("network_policy"):
        policy = network_policy.checked_policy(
            caller, spec.network_policy, "sandbox.network_policy"
        )
    if spec.secrets:
        access.require_policy_scope(caller, "attaching a secret", "sandbox.secrets")
        network_policy.check_attachments(spec.secrets, "sandbox.secrets")

    pinned = _pinned_worker(tx, caller, request.worker_id) if request.worker_id else None
    template_store_id = ""
    snapshot = _source_snapshot(tx, caller, spec, shape) if spec.snapshot else None
    if snapshot is not None:
        name, digest, worker_id = snapshot.template, snapshot.template_digest, snapshot.worker_id
        shape = sizes.of_row(snapshot) | shape
        inherited_env = tx.vault.open_env(snapshot.sealed_env, snapshot.id)
    else:
        if image:
            found = first_use.find_image(tx, project_id, image, spec.pull, just_built)
        else:
            found = _template(tx, project_id, spec.template or limits.DEFAULT_TEMPLATE, pinned)
        name = spec.template or found.template.name
        digest, worker_id = found.template.digest, found.worker_id
        template_store_id = found.store_id
        shape = sizes.of_template(found.template) | shape
        inherited_env = {}

    sandbox_id = new_id("sbx")
    env = specs.layered_env("sandbox.env", inherited_env, spec.env)
    sandbox = Sandbox(
        id=sandbox_id,
        project_id=project_id,
        alias=access.claim_alias(tx, Sandbox, project_id, spec.alias, "sandbox.alias"),
        labels=labels,
        annotations=annotations.checked(spec.annotations, labels, "sandbox.annotations"),
        template=name,
        template_digest=digest,
        template_store_id=template_store_id,
        worker_id=worker_id,
        pinned_worker_id=pinned.id if pinned else None,
        vcpus=shape["vcpus"],
        memory_mib=shape["memory_mib"],
        disk_mib=shape["disk_mib"],
        isolation=spec.isolation if spec.isolation == sandboxes_pb2.ISOLATION_KVM else 0,
        cold=spec.cold,
        offline=snapshot.offline if snapshot and not spec.HasField("offline") else spec.offline,
        rate_limits=rates,
        sealed_env=tx.vault.seal_env(env, sandbox_id),
        idle_seconds=limits.DEFAULT_IDLE_SECONDS,
        create_time=tx.now,
        update_time=tx.now,
        last_active_time=tx.now,
    )
    if snapshot is not None:
        sandbox.source_snapshot = snapshot.id
        stored_snapshots.assign_to_sandbox(sandbox, stored_snapshots.of_snapshot(snapshot))
    specs.apply_lifecycle(sandbox, spec.lifecycle, specs.LIFECYCLE_PATHS, tx.now)
    network_policy.choose_policy(tx, sandbox, policy, "sandbox.network_policy")
    network_policy.attach_secrets(tx, sandbox, spec.secrets, "sandbox.secrets")
    quotas.admit_sandboxes(tx, sandbox, 1)
    if not digest:
        catalog.check_allowed(tx, sandbox)
        raise first_use.UnbuiltError(
            plain_name(name),
            image,
            spec.pull,
            worker_id=pinned.id if pinned else "",
            kvm=bool(sandbox.isolation),
            capacity_seconds=capacity_seconds,
        )
    return _admit(tx, caller, sandbox, caller, capacity_seconds)


def _template(tx: Transaction, project_id: str, name: str, pinned: WorkerCapacity | None) -> Found:
    found = catalog.find(tx, project_id, name, "sandbox.template")
    if pinned is None or found.worker_id is not None or found.store_id == pinned.report.store_id:
        return found
    # Its own copy of a built-in template may not be the newest, or may have yet to be built.
    offered = (*pinned.report.templates, *pinned.report.unbuilt_templates)
    return next((Found(each) for each in offered if each.name == plain_name(name)), found)


def _pinned_worker(tx: Transaction, caller: Principal, name: str) -> WorkerCapacity:
    if not caller.operator:
        message = "only an operator's login may choose a sandbox's worker"
        raise ServiceError(Reason.PERMISSION_DENIED, message, field="worker_id")
    return cordons.find(tx, name)


def _source_snapshot(
    tx: Transaction, caller: Principal, spec: sandboxes_pb2.Sandbox, shape: dict[str, int]
) -> Snapshot:
    if spec.template:
        raise fields.invalid("sandbox.snapshot", "cannot be given together with a template")
    snapshot = access.find_snapshot(tx, caller, spec.snapshot, "sandbox.snapshot")
    if shape.get("disk_mib", snapshot.disk_mib) != snapshot.disk_mib:
        raise fields.invalid(
            "sandbox.resources.disk_mib",
            f"must be unset or {snapshot.disk_mib}, since a snapshot's disk keeps its size",
        )
    machine = {f"resources.{name}": (shape[name], getattr(snapshot, name)) for name in shape}
    if spec.HasField("offline"):
        machine["offline"] = (spec.offline, snapshot.offline)
    for field, (wanted, saved) in machine.items():
        if wanted != saved and not spec.cold and snapshot.compatibility != DISK_ONLY:
            raise fields.invalid(
                f"sandbox.{field}",
                f"must be unset or {saved}, since memory is restored only into the machine that "
                f"it was saved from; {restores.COLD_START}",
            )
    return snapshot


def _admit(
    tx: Transaction,
    caller: Principal,
    sandbox: Sandbox,
    origin: Principal | Operation,
    capacity_seconds: float,
) -> Operation:
    catalog.check_allowed(tx, sandbox)
    try:
        issuing.reserve(tx, sandbox)
    except ServiceError as error:
        if error.retry_after is None or not capacity_seconds:
            raise
    tx.add_sandbox(sandbox)
    label_index.add(tx, sandbox)
    if SCOPE_EXEC in caller.scopes:
        sessions.add_shared(tx, caller, sandbox)
    transitions.record_event(tx, sandbox, None, Cause.REQUESTED)
    return operations.enqueue(tx, Verb.CREATE, sandbox, origin, capacity_seconds=capacity_seconds)


def check_can_snapshot(tx: Transaction, sandbox: Sandbox, action: str) -> None:
    """Raises if the sandbox's state allows no snapshot.

    Call it before anything is reserved, so that the error is about the state.
    """
    if (
        sandbox.worker_id is None
        or state_machine.eventual_state(sandbox, tx.operation_queue(sandbox)) is State.FAILED
    ):
        raise state_machine.wrong_state(sandbox, sandbox.state, action)


def fork(
    tx: Transaction, caller: Principal, request: sandboxes_pb2.ForkSandboxRequest
) -> Operation:
    """Adds the children, which wait for their parent's snapshot, and opens the fork."""
    count = _child_count(request)
    capacity_seconds = fields.capacity_seconds(request.capacity_timeout)
    if request.inherit_secrets:
        access.require_policy_scope(caller, "giving children the secrets", "inherit_secrets")
    parent = access.find_sandbox(tx, caller, request.sandbox_id)
    labels = specs.layered_labels(caller, "labels", parent.labels, request.labels)
    annotations.check_distinct(parent.annotations, labels, "labels")
    env = specs.layered_env("env", tx.vault.open_env(parent.sealed_env, parent.id), request.env)
    check_can_snapshot(tx, parent, "fork it")
    quotas.admit_sandboxes(tx, parent, count)
    secrets = inline_secrets.with_values(tx, parent) if request.inherit_secrets else []
    inherited = len(parent.network_policy) + len(json.dumps([env, labels, parent.annotations]))
    inherited += sum(each.ByteSize() for each in secrets)
    project_limit.admit(tx, parent.project_id, count * inherited)

    operation = operations.enqueue(tx, Verb.FORK, parent, caller, capacity_seconds=capacity_seconds)
    operation.child_ids = sorted(new_id("sbx") for _ in range(count))
    expected = stored_snapshots.expected_for(parent, load_worker(tx, parent.worker_id))
    near = parent.worker_id
    for index, child_id in enumerate(operation.child_ids):
        field = f"children[{index}]"
        own = request.children[index] if request.children else sandboxes_pb2.ForkChild()
        fields.check_alias(own.alias, f"{field}.alias")
        child = _child_of(parent, child_id, tx.now)
        child.snapshot_store_id = expected.store_id
        child.snapshot_compatibility = expected.compatibility
        # Beside its sibling, so that each worker's download serves several children.
        child.worker_id = near
        child.alias = access.claim_alias(
            tx, Sandbox, parent.project_id, own.alias, f"{field}.alias"
        )
        child.labels = specs.layered_labels(caller, f"{field}.labels", labels, own.labels)
        annotations.check_distinct(parent.annotations, own.labels, f"{field}.labels")
        child_env = specs.layered_env(f"{field}.env", env, own.env)
        child.sealed_env = tx.vault.seal_env(child_env, child_id)
        if request.inherit_secrets:
            network_policy.attach_secrets(tx, child, secrets, "inherit_secrets")
        _admit(tx, caller, child, operation, capacity_seconds)
        near = child.worker_id
        # The result shows every child, so only a key that sees them all may read it.
        operation.labels = dict(operation.labels.items() & child.labels.items())
    return operation


def _child_count(request: sandboxes_pb2.ForkSandboxRequest) -> int:
    described = len(request.children)
    fields.check_size(request.children, limits.MAX_FORK_CHILDREN, "children", "children")
    if not request.HasField("count"):
        return described or 1
    fields.check_range(request.count, 1, limits.MAX_FORK_CHILDREN, "count")
    if described not in (0, request.count):
        raise fields.invalid("count", f"is {request.count}, but children describes {described}")
    return request.count


def _child_of(parent: Sandbox, child_id: str, now: float) -> Sandbox:
    child = Sandbox(
        id=child_id,
        project_id=parent.project_id,
        parent_id=parent.id,
        annotations=parent.annotations,
        template=parent.template,
        template_digest=parent.template_digest,
        vcpus=parent.vcpus,
        memory_mib=parent.memory_mib,
        disk_mib=parent.disk_mib,
        offline=parent.offline,
        rate_limits=parent.rate_limits,
        awaits_snapshot=True,
        idle_seconds=parent.idle_seconds,
        idle_action=parent.idle_action,
        wake_on_use=parent.wake_on_use,
        expire_time=parent.expire_time,
        run_seconds=parent.run_seconds,
        run_ends_in_delete=parent.run_ends_in_delete,
        run_ends_disk_only=parent.run_ends_disk_only,
        use_run_seconds=parent.use_run_seconds,
        create_time=now,
        update_time=now,
        last_active_time=now,
    )
    network_policy.set_policy(child, NetworkPolicy.FromString(parent.network_policy))
    return child
