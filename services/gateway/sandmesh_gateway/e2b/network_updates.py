"""The route that replaces a sandbox's network policy and its header rules."""

from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.permissions_pb2 import SCOPE_POLICY
from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import header_rules, limits, network
from sandmesh_gateway.e2b.bodies import parse
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.e2b.sandboxes import NO_CONTENT
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply


async def replace(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, update = account.native, parse(network.NetworkUpdate, await exchange.body())
    may_write = account.has_scope(SCOPE_POLICY)
    policy = network.policy_of(update, update.internet, may_write=may_write)
    # What would refuse the header rules must do so before the policy has changed.
    sandbox = await native.call("GetSandbox", sandbox_id=sandbox_id)
    changed = header_rules.attachments_of(update.rules, sandbox.secrets) != list(sandbox.secrets)
    if changed and not may_write:
        message = "adding or clearing header rules needs the policy scope"
        raise ServiceError(Reason.MISSING_SCOPE, message)
    await _set_policy(native, sandbox.id, policy)
    if changed:
        await _set_header_rules(native, sandbox.id, update)
    return NO_CONTENT


async def _set_policy(native: NativeClient, sandbox_id: str, policy: NetworkPolicy | None) -> None:
    async def put(policy: NetworkPolicy) -> None:
        change = await native.call("SetNetworkPolicy", sandbox_id=sandbox_id, network_policy=policy)
        await native.wait_for(change, Sandbox())

    try:
        await put(NetworkPolicy(name="default") if policy is None else policy)
    except ServiceError as error:
        if policy is not None or error.reason is not Reason.NOT_FOUND:
            raise
        # As at a create: a project without a default policy denies everything.
        await put(NetworkPolicy())


async def _set_header_rules(native: NativeClient, sandbox_id: str, update: network.Egress) -> None:
    """Uses the etag, so that it neither drops nor brings back a secret that another has changed."""
    for attempts_left in reversed(range(limits.MAX_EDIT_ATTEMPTS)):
        sandbox = await native.call("GetSandbox", sandbox_id=sandbox_id)
        secrets = header_rules.attachments_of(update.rules, sandbox.secrets)
        try:
            change = await native.call(
                "SetSecrets", sandbox_id=sandbox_id, secrets=secrets, etag=sandbox.etag
            )
        except ServiceError as error:
            if error.reason is not Reason.ETAG_MISMATCH or not attempts_left:
                raise
        else:
            await native.wait_for(change, Sandbox())
            return
