"""`SandboxService`: a sandbox's lifecycle, network policy, secrets, egress log and usage."""

import json
from collections.abc import Awaitable, Collection
from dataclasses import replace

import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.duration_pb2 import Duration

from sandmesh.policy import explain_denial
from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.sandboxes_pb2_grpc import SandboxServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import egress_pb2, worker_pb2
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page, bad_page_token
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api, none_if_missing, read_page
from sandmesh_controller.api.first_use import building_first
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db import label_index, project_limit
from sandmesh_controller.db.enums import State, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, operations, sizes, views
from sandmesh_controller.sandboxes import (
    annotations,
    attachments,
    creation,
    network_policy,
    rollback,
    sessions,
    specs,
    transitions,
)

_CHANGEABLE = ("alias", "labels", *specs.LIFECYCLE_PATHS)
_FIXED = (
    *("template", "snapshot", "cold", "resources", "isolation", "offline", "rate_limits"),
    *("env", "network_policy", "secrets", "image", "pull", "annotations"),
)
_CALLS_THAT_CHANGE = {
    "network_policy": "SetNetworkPolicy",
    "secrets": "SetSecrets",
    "resources": "RestartSandbox",
}
_Transition = (
    pb.PauseSandboxRequest
    | pb.SuspendSandboxRequest
    | pb.WakeSandboxRequest
    | pb.RestartSandboxRequest
)


class SandboxApi(Api, SandboxServiceServicer):
    """Serves `SandboxService`."""

    async def CreateSandbox(
        self, request: pb.CreateSandboxRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)

        def attempt(built: Collection[str]) -> Awaitable[OperationView]:
            return self._operate(
                caller, request, lambda tx: creation.create(tx, caller, request, built)
            )

        return await building_first(self._db, caller, request, attempt)

    async def ForkSandbox(self, request: pb.ForkSandboxRequest, context: Context) -> OperationView:
        caller = access.caller_of(context)
        return await self._operate(caller, request, lambda tx: creation.fork(tx, caller, request))

    async def GetSandbox(self, request: pb.GetSandboxRequest, context: Context) -> pb.Sandbox:
        caller = access.caller_of(context)
        return await self._db.read(
            lambda tx: _view(tx, caller, access.find_sandbox(tx, caller, request.sandbox_id))
        )

    async def ListSandboxes(
        self, request: pb.ListSandboxesRequest, context: Context
    ) -> pb.ListSandboxesResponse:
        caller = access.caller_of(context)
        filters = [*fields.label_filters(request.label), *annotations.filters(request.annotation)]
        for index, state in enumerate(request.state):
            fields.check_enum(state, views.STATES, f"state[{index}]")
        states = sorted({views.STATES[state] for state in request.state} or set(State))
        query = ("sandboxes", caller.project_id, filters, states, request.newest_first)
        page = Page.of(request.page_size, request.page_token, *query)
        # Not through `of`, which would change the tokens that older replicas give and take.
        page = replace(page, descending=request.newest_first)
        conditions = (
            Sandbox.project_id == caller.project_id,
            Sandbox.state.in_([state for state in states if state is not State.DELETED]),
            label_index.matching(
                caller.project_id,
                caller.sandbox_labels,
                *filters,
                after=page.after,
                descending=page.descending,
            ),
        )
        found, token = await self._db.read(
            lambda tx: read_page(
                tx, page, Sandbox, Sandbox.id, conditions, lambda row: _view(tx, caller, row)
            )
        )
        return pb.ListSandboxesResponse(sandboxes=found, next_page_token=token)

    async def UpdateSandbox(self, request: pb.UpdateSandboxRequest, context: Context) -> pb.Sandbox:
        caller = access.caller_of(context)
        updated = await mutate(
            self._db, caller, request, pb.Sandbox, lambda tx: _update(tx, caller, request)
        )
        # Those that a change of labels has revoked. If this fails, the timers finish it.
        await attachments.send_revocations(
            self._db, self._clients, updated.id, lock_key=caller.project_id
        )
        # The first result may have been made under a token that could see it.
        if not access.sees_env(caller):
            updated.ClearField("env")
        return updated

    async def DeleteSandbox(
        self, request: pb.DeleteSandboxRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Operation:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            access.check_etag(views.sandbox_etag(sandbox), request.etag)
            return transitions.delete(tx, sandbox, caller)

        return await self._operate(caller, request, work, allow_on_full_disk=True)

    async def PurgeSandboxes(
        self, request: pb.PurgeSandboxesRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        if not request.labels:
            raise fields.invalid("labels", "needs at least one label")
        fields.check_labels(request.labels, "labels")
        return await self._operate(
            caller,
            request,
            lambda tx: _purge(tx, caller, request),
            allow_on_full_disk=True,
        )

    async def PauseSandbox(
        self, request: pb.PauseSandboxRequest, context: Context
    ) -> OperationView:
        return await self._transition(Verb.PAUSE, request, Duration(), context)

    async def SuspendSandbox(
        self, request: pb.SuspendSandboxRequest, context: Context
    ) -> OperationView:
        return await self._transition(Verb.SUSPEND, request, Duration(), context)

    async def WakeSandbox(self, request: pb.WakeSandboxRequest, context: Context) -> OperationView:
        return await self._transition(Verb.WAKE, request, request.capacity_timeout, context)

    async def RestartSandbox(
        self, request: pb.RestartSandboxRequest, context: Context
    ) -> OperationView:
        size = sizes.checked(request.resources, "resources")
        timeout = request.capacity_timeout
        return await self._transition(Verb.RESTART, request, timeout, context, size or None)

    async def RollbackSandbox(
        self, request: pb.RollbackSandboxRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        seconds = fields.capacity_seconds(request.capacity_timeout)

        def work(tx: Transaction) -> Operation:
            return rollback.enqueue(tx, caller, request.sandbox_id, request.snapshot_id, seconds)

        return await self._operate(caller, request, work)

    async def _transition(
        self,
        verb: Verb,
        request: _Transition,
        capacity_timeout: Duration,
        context: Context,
        size: sizes.Size | None = None,
    ) -> OperationView:
        caller = access.caller_of(context)
        seconds = fields.capacity_seconds(capacity_timeout)

        def work(tx: Transaction) -> Operation:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            operation = operations.enqueue(tx, verb, sandbox, caller, capacity_seconds=seconds)
            operation.size = size
            operation.disk_only = (
                isinstance(request, pb.SuspendSandboxRequest) and request.disk_only
            )
            return operation

        return await self._operate(caller, request, work)

    async def SetNetworkPolicy(
        self, request: pb.SetNetworkPolicyRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Operation:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            access.check_etag(views.sandbox_etag(sandbox), request.etag)
            policy = network_policy.checked_policy(caller, request.network_policy, "network_policy")
            network_policy.choose_policy(tx, sandbox, policy, "network_policy")
            return network_policy.begin_change(tx, Verb.SET_NETWORK_POLICY, sandbox, caller)

        return await self._operate(caller, request, work)

    async def EditNetworkPolicy(
        self, request: pb.EditNetworkPolicyRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        if not request.allow and not request.revoke:
            raise fields.invalid("allow", "or revoke needs at least one rule")

        def work(tx: Transaction) -> Operation:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            if request.allow:
                network_policy.require_network(sandbox, "allow")
            policy = NetworkPolicy.FromString(sandbox.network_policy)
            network_policy.set_policy(
                sandbox, network_policy.edited_policy(policy, request.allow, request.revoke)
            )
            return network_policy.begin_change(tx, Verb.SET_NETWORK_POLICY, sandbox, caller)

        return await self._operate(caller, request, work)

    async def SetSecrets(self, request: pb.SetSecretsRequest, context: Context) -> OperationView:
        caller = access.caller_of(context)
        network_policy.check_attachments(request.secrets, "secrets")

        def work(tx: Transaction) -> Operation:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            access.check_etag(views.sandbox_etag(sandbox), request.etag)
            network_policy.attach_secrets(tx, sandbox, request.secrets, "secrets")
            return network_policy.begin_change(tx, Verb.SET_SECRETS, sandbox, caller)

        return await self._operate(caller, request, work)

    async def ListEgressLog(
        self, request: pb.ListEgressLogRequest, context: Context
    ) -> pb.ListEgressLogResponse:
        caller = access.caller_of(context)
        if request.after_sequence < 0:
            raise fields.invalid("after_sequence", "must not be negative")
        sandbox, worker = await self._locate(caller, request.sandbox_id)
        page = Page.of(
            request.page_size, request.page_token, "egress", sandbox.id, request.denied_only
        )
        if page.after and not (page.after.isdecimal() and len(page.after) < 19):
            raise bad_page_token()
        if worker is None:
            return pb.ListEgressLogResponse()
        read = egress_pb2.ReadEgressLogRequest(
            sandbox_id=sandbox.id,
            after_sequence=max(request.after_sequence, int(page.after or 0)),
            limit=page.fetch,
            denied_only=request.denied_only,
        )
        log = await none_if_missing(with_retries(worker.ReadEgressLog, read))
        if log is None:
            return pb.ListEgressLogResponse()
        entries, token = page.cut(log.entries, key=lambda entry: str(entry.sequence))
        for entry in entries:
            explain_denial(entry)
        return pb.ListEgressLogResponse(entries=entries, next_page_token=token, dropped=log.dropped)

    async def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> pb.Usage:
        caller = access.caller_of(context)
        sandbox, worker = await self._locate(caller, request.sandbox_id)
        measure = worker_pb2.GetUsageRequest(sandbox_id=sandbox.id)
        usage = await none_if_missing(with_retries(worker.GetUsage, measure)) if worker else None
        return usage or pb.Usage(measure_time=views.timestamp(self._db.clock()))

    async def ListUsageSamples(
        self, request: pb.ListUsageSamplesRequest, context: Context
    ) -> pb.ListUsageSamplesResponse:
        sandbox, worker = await self._locate(access.caller_of(context), request.sandbox_id)
        request.sandbox_id = sandbox.id
        found = worker and await none_if_missing(with_retries(worker.ListUsageSamples, request))
        return found or pb.ListUsageSamplesResponse()


def _view(tx: Transaction, caller: Principal, sandbox: Sandbox) -> pb.Sandbox:
    return views.sandbox_view(tx, sandbox, with_env=access.sees_env(caller))


def _update(tx: Transaction, caller: Principal, request: pb.UpdateSandboxRequest) -> pb.Sandbox:
    sandbox, spec = access.find_sandbox(tx, caller, request.sandbox_id), request.sandbox
    access.check_etag(views.sandbox_etag(sandbox), request.etag, spec.etag)
    implied = [] if request.update_mask.paths else _implied_paths(spec, _view(tx, caller, sandbox))
    paths = fields.mask_paths(request.update_mask, implied, _CHANGEABLE)
    if "alias" in paths and spec.alias != sandbox.alias:
        fields.check_alias(spec.alias, "sandbox.alias")
        sandbox.alias = access.claim_alias(
            tx, Sandbox, caller.project_id, spec.alias, "sandbox.alias"
        )
    if "labels" in paths:
        fields.check_labels(spec.labels, "sandbox.labels")
        access.require_visible(caller, spec.labels, "sandbox.labels")
        annotations.check_distinct(sandbox.annotations, spec.labels, "sandbox.labels")
        label_index.relabel(tx, sandbox, dict(spec.labels))
        _relabel_operations(tx, sandbox)
        sessions.revoke_out_of_reach(tx, sandbox)
    specs.apply_lifecycle(sandbox, spec.lifecycle, paths, tx.now)
    sandbox.spec_version += 1
    sandbox.update_time = tx.now
    tx.touch(sandbox)
    return _view(tx, caller, sandbox)


def _implied_paths(spec: pb.Sandbox, current: pb.Sandbox) -> list[str]:
    """The fields that are set. A fixed one may be sent back unchanged, as after a read."""
    given = [field.name for field, _ in spec.ListFields()]
    for name in ("state", "desired_state"):
        # With its id, this is a whole sandbox as it was read, whose state may since have moved.
        if name in given and not spec.id:
            advice = "call PauseSandbox, SuspendSandbox or WakeSandbox"
            raise fields.invalid(f"sandbox.{name}", f"cannot be updated; {advice}")
    for name in _FIXED:
        if name in given and getattr(spec, name) != getattr(current, name):
            call = _CALLS_THAT_CHANGE.get(name)
            advice = f"; call {call}" if call else "; it is fixed when a sandbox is created"
            raise fields.invalid(f"sandbox.{name}", f"cannot be updated{advice}")
    lifecycle_paths = [f"lifecycle.{field.name}" for field, _ in spec.lifecycle.ListFields()]
    if spec.id and spec.lifecycle.run_timeout == current.lifecycle.run_timeout:
        # Sending back what was read must not start the run's time again.
        lifecycle_paths = [path for path in lifecycle_paths if path != "lifecycle.run_timeout"]
    return [path for path in (*given, *lifecycle_paths) if path in _CHANGEABLE]


def _relabel_operations(tx: Transaction, sandbox: Sandbox) -> None:
    """Copies a sandbox's new labels to its operations.

    A key that can no longer see a sandbox must not see its operations either.
    """
    own = Operation.sandbox_id == sandbox.id
    copies = tx.sql.scalar(sa.select(sa.func.count()).where(own)) or 0
    project_limit.admit(tx, sandbox.project_id, copies * len(json.dumps(sandbox.labels)))
    # These also show what they made, which has labels of its own.
    makes = Operation.verb.in_([Verb.FORK, Verb.SNAPSHOT])
    tx.sql.execute(sa.update(Operation).where(own, ~makes).values(labels=sandbox.labels))
    for operation in tx.sql.scalars(sa.select(Operation).where(own, makes)):
        operation.labels = dict(operation.labels.items() & sandbox.labels.items())


def _purge(tx: Transaction, caller: Principal, request: pb.PurgeSandboxesRequest) -> Operation:
    query = sa.select(Sandbox).where(
        Sandbox.project_id == caller.project_id,
        Sandbox.state != State.DELETED,
        label_index.matching(caller.project_id, caller.sandbox_labels, request.labels),
    )
    found = tx.sql.scalars(query.order_by(Sandbox.id).limit(limits.MAX_PURGED_SANDBOXES + 1)).all()
    if len(found) > limits.MAX_PURGED_SANDBOXES:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED,
            f"labels match more than {limits.MAX_PURGED_SANDBOXES} sandboxes; add another label",
            field="labels",
        )
    if not found:
        # It frees nothing, and its operation takes room.
        project_limit.admit(tx, caller.project_id)
    response = pb.PurgeSandboxesResponse(sandbox_ids=[sandbox.id for sandbox in found])
    purge = operations.begin_many(tx, Verb.PURGE, caller, response)
    purge.labels = {**request.labels, **caller.sandbox_labels}
    # Children first: deleting a parent would also delete those that await its snapshot.
    for sandbox in sorted(found, key=lambda sandbox: not sandbox.awaits_snapshot):
        if sandbox.state is not State.DELETED:
            transitions.delete(tx, sandbox, purge)
    operations.finish_if_parts_ended(tx, purge)
    return purge
