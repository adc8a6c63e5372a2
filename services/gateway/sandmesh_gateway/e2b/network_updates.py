"""The route that replaces a sandbox's network policy and its header rules."""

from collections.abc import Callable, Sequence
from functools import partial

from sandmesh.policy import RuleError, compile_policy
from sandmesh.v1.network_pb2 import NetworkPolicy, SecretAttachment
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

_Edit = Callable[[Sequence[SecretAttachment]], list[SecretAttachment]]


async def replace(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    update = parse(network.NetworkUpdate, await exchange.body())
    await apply(account.native, sandbox_id, update, may_write=account.has_scope(SCOPE_POLICY))
    return NO_CONTENT


async def apply(
    native: NativeClient, sandbox_id: str, update: network.NetworkUpdate, *, may_write: bool
) -> None:
    """Makes the native calls in an order that never pairs an old header with the new policy.

    Nor is a new header paired with the old policy, whichever call fails.
    """
    policy = network.policy_of(update, update.internet, may_write=may_write)
    # What would refuse one part must do so before another has changed.
    sandbox = await native.call("GetSandbox", sandbox_id=sandbox_id)
    with_new_rules = partial(header_rules.attachments_of, update.rules)
    changed = with_new_rules(sandbox.secrets) != list(sandbox.secrets)
    if changed and not may_write:
        message = "adding or clearing header rules needs the policy scope"
        raise ServiceError(Reason.MISSING_SCOPE, message)

    def without_old_rules(current: Sequence[SecretAttachment]) -> list[SecretAttachment]:
        staying = with_new_rules(current)
        return [each for each in current if each in staying]

    # Under the same policy, one value gives way to the next with no request in between.
    if changed and not _allows_the_same(policy, sandbox.network_policy):
        await _edit_secrets(native, sandbox.id, without_old_rules)
    await _set_policy(native, sandbox.id, policy)
    if changed:
        await _edit_secrets(native, sandbox.id, with_new_rules)


def _allows_the_same(new: NetworkPolicy | None, old: NetworkPolicy) -> bool:
    """Raises if the new policy has a bad rule."""
    if new is None:
        return False
    try:
        rules = [rule.to_message() for rule in compile_policy(new).rules]
    except RuleError as error:
        raise ServiceError(Reason.INVALID_RULE, str(error)) from None
    return (rules, new.allow_public) == (list(old.effective_rules), old.allow_public)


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


async def _edit_secrets(native: NativeClient, sandbox_id: str, edit: _Edit) -> None:
    """Uses the etag, so that it neither drops nor brings back a secret that another has changed."""
    for attempts_left in reversed(range(limits.MAX_EDIT_ATTEMPTS)):
        sandbox = await native.call("GetSandbox", sandbox_id=sandbox_id)
        if (secrets := edit(sandbox.secrets)) == list(sandbox.secrets):
            return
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
