"""Checks and stores a sandbox's network policy and secrets, and assembles them for its worker."""

import contextlib
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from sandmesh import policy as rules
from sandmesh.policy.limits import MAX_SECRETS_PER_SANDBOX
from sandmesh.v1 import secrets_pb2
from sandmesh.v1.network_pb2 import InlineSecret, NetworkPolicy, NetworkRule, SecretAttachment
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_controller import limits
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.network_models import Policy, Secret, SecretUse
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker
from sandmesh_controller.resources import access, operations
from sandmesh_controller.sandboxes import inline_secrets
from sandmesh_controller.scheduling import placement

_NAMED_POLICY = (
    sa.select(Policy)
    .where(Policy.project_id == sa.bindparam("project_id"), Policy.name == sa.bindparam("name"))
    .with_for_update(read=True)
)


@contextlib.contextmanager
def rule_errors(parent: str, reason: Reason = Reason.INVALID_RULE) -> Iterator[None]:
    """Turns a `RuleError` into a `ServiceError` that names its field in the request."""
    try:
        yield
    except rules.RuleError as error:
        field = ".".join(filter(None, (parent, error.field)))
        placed = rules.RuleError(error.cause, field=field, rule=error.rule)
        raise ServiceError(reason, str(placed), field=field) from None


def has_rules(policy: NetworkPolicy) -> bool:
    return bool(policy.allow or policy.deny or policy.rules or policy.allow_public)


def checked_rules(policy: NetworkPolicy, field: str) -> NetworkPolicy:
    """The policy as it is stored: as it was written, and with its effective rules."""
    with rule_errors(field):
        compiled = rules.compile_policy(policy)
    return NetworkPolicy(
        allow=policy.allow,
        deny=policy.deny,
        rules=policy.rules,
        allow_public=policy.allow_public,
        effective_rules=[rule.to_message() for rule in compiled.rules],
    )


def checked_policy(caller: Principal, policy: NetworkPolicy, field: str) -> NetworkPolicy:
    """A sandbox's policy from a request: a name, or rules that the caller may write."""
    if policy.name:
        if policy.allow or policy.deny or policy.rules:
            raise fields.invalid(f"{field}.name", "cannot be given together with rules")
        fields.check_name(policy.name, f"{field}.name")
        return NetworkPolicy(name=policy.name, allow_public=policy.allow_public)
    if has_rules(policy):
        access.require_policy_scope(caller, "giving rules instead of a policy's name", field)
    return checked_rules(policy, field)


def require_network(sandbox: Sandbox, field: str) -> None:
    """Raises if the sandbox is offline."""
    if sandbox.offline:
        raise fields.invalid(
            field,
            "is refused, since an offline sandbox has no network device; to give its disk one, "
            "create a sandbox from a snapshot of it with offline=False and cold=True",
        )


def choose_policy(
    tx: Transaction, sandbox: Sandbox, policy: NetworkPolicy | None, field: str
) -> None:
    """Gives a sandbox a policy from `checked_policy`, or else its default."""
    if policy is None and sandbox.offline:
        policy = NetworkPolicy()
    if policy is not None and _may_allow(policy):
        require_network(sandbox, field)
    set_policy(sandbox, resolved_policy(tx, sandbox.project_id, policy, field))


def _may_allow(policy: NetworkPolicy) -> bool:
    """Whether a policy could let traffic out. A named one may come to, whatever it says now."""
    allows = any(rule.action != NetworkRule.ACTION_DENY for rule in policy.effective_rules)
    return allows or policy.allow_public or bool(policy.name)


def resolved_policy(
    tx: Transaction, project_id: str, policy: NetworkPolicy | None, field: str
) -> NetworkPolicy:
    """Fills in a named policy's rules. No policy means the project's default, or deny-all."""
    if policy is not None and not policy.name:
        return policy
    name = limits.DEFAULT_POLICY if policy is None else policy.name
    named = tx.sql.scalar(_NAMED_POLICY, {"project_id": project_id, "name": name})
    if named is not None:
        followed = followed_policy(named)
        # A policy that was read from a sandbox can be sent back, but must not seem to be widened.
        if policy is not None and policy.allow_public and not followed.allow_public:
            raise fields.invalid(
                f"{field}.allow_public", f"cannot be added to the named policy {name!r}"
            )
        return followed
    if policy is not None:
        raise access.not_found("policy", name, f"{field}.name")
    return NetworkPolicy()


def followed_policy(named: Policy) -> NetworkPolicy:
    """A named policy as it is stored on a sandbox that follows it."""
    policy = NetworkPolicy.FromString(named.network_policy)
    policy.name = named.name
    return policy


def set_policy(sandbox: Sandbox, policy: NetworkPolicy) -> None:
    sandbox.network_policy = policy.SerializeToString()
    sandbox.policy_name = policy.name or None


def edited_policy(
    policy: NetworkPolicy, allow: Sequence[str], revoke: Sequence[str]
) -> NetworkPolicy:
    """Returns the policy with allow rules added and revoked.

    It compares rules by meaning, not by spelling. The result follows no named policy.
    """
    with rule_errors(""):
        added = rules.compile_policy(NetworkPolicy(allow=allow))
    meanings = [rules.parse_rule(text) for text in policy.allow]
    full = [_meaning(rule) for rule in policy.rules]
    present = {rule for meaning in (*meanings, *full) for rule in meaning}
    revoked: set[rules.Rule] = set()
    for index, text in enumerate(revoke):
        with rule_errors(f"revoke[{index}]"):
            meaning = rules.parse_rule(text)
            if not present.issuperset(meaning):
                raise rules.RuleError("the policy has no such allow rule", rule=text)
            if set(meaning) & set(added.rules):
                raise rules.RuleError("the same request also allows it", rule=text)
        revoked.update(meaning)

    edited = NetworkPolicy(deny=policy.deny, allow_public=policy.allow_public)
    for text, meaning in zip(policy.allow, meanings, strict=True):
        rest = [rule.text for rule in meaning if rule not in revoked]
        edited.allow.extend([text] if len(rest) == len(meaning) else rest)
    for written, meaning in zip(policy.rules, full, strict=True):
        kept = [rule.to_message() for rule in meaning if rule not in revoked]
        edited.rules.extend([written] if len(kept) == len(meaning) else kept)
    for text in allow:
        if not present.issuperset(meaning := rules.parse_rule(text)):
            present.update(meaning)
            edited.allow.append(text)
    try:
        return checked_rules(edited, "network_policy")
    except ServiceError as error:
        message = f"with this change, {error.message}"
        raise ServiceError(error.reason, message, field="allow") from None


def _meaning(rule: NetworkRule) -> tuple[rules.Rule, ...]:
    return rules.compile_policy(NetworkPolicy(rules=[rule])).rules


def check_attachments(attachments: Sequence[SecretAttachment], field: str) -> None:
    fields.check_size(attachments, MAX_SECRETS_PER_SANDBOX, "secrets", field)
    for index, attachment in enumerate(attachments):
        with rule_errors(f"{field}[{index}]", Reason.INVALID_FIELD):
            rules.check_attachment(attachment)
        fields.check_name(attachment.secret, f"{field}[{index}].secret")
        if attachment.HasField("inline"):
            with rule_errors(f"{field}[{index}].inline", Reason.INVALID_FIELD):
                inline_secrets.check(attachment.inline)
            if sum(other.secret == attachment.secret for other in attachments) > 1:
                raise fields.invalid(f"{field}[{index}].secret", "is another attachment's name too")
        variable = attachment.placeholder_env
        if variable and any(
            other.placeholder_env == variable and other.secret != attachment.secret
            for other in attachments[:index]
        ):
            raise fields.invalid(
                f"{field}[{index}].placeholder_env", "already stands for another secret"
            )


def attach_secrets(
    tx: Transaction, sandbox: Sandbox, attachments: Sequence[SecretAttachment], field: str
) -> None:
    """Replaces the sandbox's secrets with these."""
    if attachments:
        require_network(sandbox, field)
    named = {at: each.secret for at, each in enumerate(attachments) if not each.HasField("inline")}
    for index, name in named.items():
        if tx.sql.get(Secret, (sandbox.project_id, name), with_for_update={"read": True}) is None:
            raise access.not_found("secret", name, f"{field}[{index}].secret")
    if sandbox.attachments:
        tx.sql.execute(sa.delete(SecretUse).where(SecretUse.sandbox_id == sandbox.id))
    for name in set(named.values()):
        tx.sql.add(SecretUse(sandbox_id=sandbox.id, name=name, project_id=sandbox.project_id))
    inline_secrets.store(tx, sandbox, attachments, field)


def begin_change(
    tx: Transaction, verb: Verb, sandbox: Sandbox, origin: Principal | Operation
) -> Operation:
    """Opens the operation that ends once the sandbox's changed policy or secrets are in force."""
    if verb is Verb.SET_NETWORK_POLICY and sandbox.reserved:
        placement.check_policy(sandbox, load_worker(tx, sandbox.worker_id))
    sandbox.egress_revision += 1
    if isinstance(origin, Principal):
        sandbox.spec_version += 1
        sandbox.update_time = tx.now
    operation = operations.begin(tx, verb, sandbox, origin)
    operation.egress_revision = sandbox.egress_revision
    return operation


def seal_secret(tx: Transaction, project_id: str, secret: secrets_pb2.Secret) -> bytes:
    return tx.vault.seal(secret.SerializeToString(), f"{project_id}/{secret.name}")


def open_secret(tx: Transaction, row: Secret) -> secrets_pb2.Secret:
    opened = tx.vault.open(row.sealed_secret, f"{row.project_id}/{row.name}")
    return secrets_pb2.Secret.FromString(opened)


def egress_config(tx: Transaction, sandbox: Sandbox) -> EgressConfig:
    """Assembles the policy and the secrets' values for the sandbox's worker."""
    config = EgressConfig(revision=sandbox.egress_revision)
    config.policy.SetInParent()
    config.policy.MergeFromString(sandbox.network_policy)
    for attachment in inline_secrets.with_values(tx, sandbox):
        secret: secrets_pb2.Secret | InlineSecret = attachment.inline
        if not attachment.HasField("inline"):
            row = tx.sql.get_one(Secret, (sandbox.project_id, attachment.secret))
            secret = open_secret(tx, row)
        credential = config.credentials.add(
            attachment=attachment,
            hosts=secret.hosts,
            header=secret.header,
            format=secret.format,
            username=secret.username,
            value=secret.value,
            inline=attachment.HasField("inline"),
        )
        # Workers take care of a credential's `value` only.
        credential.attachment.ClearField("inline")
    return config
