"""`PolicyService`: a project's named network policies."""

import secrets
from collections.abc import Sequence

import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import policies_pb2 as pb
from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.policies_pb2_grpc import PolicyServiceServicer
from sandmesh_common import fields
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api import named
from sandmesh_controller.api.base import Api, read_page
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.network_models import Policy
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, operations, views
from sandmesh_controller.sandboxes import network_policy

_CHANGEABLE = ("description", "network_policy")


class PolicyApi(Api, PolicyServiceServicer):
    """Serves `PolicyService`. An update ends once it is in force on every follower."""

    async def CreatePolicy(self, request: pb.CreatePolicyRequest, context: Context) -> pb.Policy:
        caller, spec = access.caller_of(context), request.policy

        def work(tx: Transaction) -> pb.Policy:
            named.admit(tx, Policy, caller, spec.name, limits.MAX_POLICIES_PER_PROJECT)
            _check_may_change(caller, spec.name, [])
            policy = Policy(
                project_id=caller.project_id,
                name=spec.name,
                description=_description(spec),
                network_policy=_rules(spec),
                etag=secrets.token_hex(8),
                create_time=tx.now,
                update_time=tx.now,
            )
            tx.sql.add(policy)
            return _view(policy)

        return await mutate(self._db, caller, request, pb.Policy, work)

    async def GetPolicy(self, request: pb.GetPolicyRequest, context: Context) -> pb.Policy:
        caller = access.caller_of(context)
        return _view(await self._db.read(lambda tx: named.find(tx, Policy, caller, request.name)))

    async def ListPolicies(
        self, request: pb.ListPoliciesRequest, context: Context
    ) -> pb.ListPoliciesResponse:
        caller = access.caller_of(context)
        page = Page.of(request.page_size, request.page_token, "policies", caller.project_id)
        own = [Policy.project_id == caller.project_id]
        found, token = await self._db.read(
            lambda tx: read_page(tx, page, Policy, Policy.name, own, _view)
        )
        return pb.ListPoliciesResponse(policies=found, next_page_token=token)

    async def UpdatePolicy(
        self, request: pb.UpdatePolicyRequest, context: Context
    ) -> OperationView:
        caller, spec = access.caller_of(context), request.policy
        if spec.name not in ("", request.name):
            raise fields.invalid("policy.name", "cannot be changed")
        implied = [field.name for field, _ in spec.ListFields() if field.name in _CHANGEABLE]
        paths = fields.mask_paths(request.update_mask, implied, _CHANGEABLE)

        def work(tx: Transaction) -> Operation:
            policy = named.find(tx, Policy, caller, request.name, lock=True)
            access.check_etag(policy.etag, request.etag, spec.etag)
            followers = _followers(tx, policy)
            _check_may_change(caller, policy.name, followers)
            if "description" in paths:
                policy.description = _description(spec)
            if "network_policy" in paths:
                policy.network_policy = _rules(spec)
                size = network_policy.followed_policy(policy).ByteSize()
                growth = sum(max(0, size - len(each.network_policy)) for each in followers)
                project_limit.admit(tx, caller.project_id, growth)
            policy.etag, policy.update_time = secrets.token_hex(8), tx.now
            operation = operations.begin_many(tx, Verb.UPDATE_POLICY, caller, _view(policy))
            for sandbox in followers if "network_policy" in paths else ():
                network_policy.set_policy(sandbox, network_policy.followed_policy(policy))
                named.propagate(tx, Verb.SET_NETWORK_POLICY, sandbox, operation)
            operations.finish_if_parts_ended(tx, operation)
            return operation

        return await self._operate(caller, request, work)

    async def DeletePolicy(self, request: pb.DeletePolicyRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            policy = named.find(tx, Policy, caller, request.name, lock=True)
            _check_may_change(caller, policy.name, [])
            named.check_unused(caller, policy, _followers(tx, policy))
            tx.sql.delete(policy)
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)


def _followers(tx: Transaction, policy: Policy) -> Sequence[Sandbox]:
    query = sa.select(Sandbox).where(
        Sandbox.project_id == policy.project_id, Sandbox.policy_name == policy.name
    )
    return tx.sql.scalars(query).all()


def _check_may_change(caller: Principal, name: str, followers: Sequence[Sandbox]) -> None:
    # The default reaches every sandbox that is yet to be created.
    if caller.sandbox_labels and name == limits.DEFAULT_POLICY:
        raise named.outside_labels("policy", name)
    named.check_all_visible(caller, "policy", name, followers)


def _description(spec: pb.Policy) -> str:
    fields.check_text(spec.description, limits.MAX_DESCRIPTION_LENGTH, "policy.description")
    return spec.description


def _rules(spec: pb.Policy) -> bytes:
    if spec.network_policy.name:
        raise fields.invalid("policy.network_policy.name", "cannot be set: give the rules here")
    return network_policy.checked_rules(
        spec.network_policy, "policy.network_policy"
    ).SerializeToString()


def _view(policy: Policy) -> pb.Policy:
    return pb.Policy(
        name=policy.name,
        description=policy.description,
        network_policy=NetworkPolicy.FromString(policy.network_policy),
        create_time=views.timestamp(policy.create_time),
        update_time=views.timestamp(policy.update_time),
        etag=policy.etag,
    )
