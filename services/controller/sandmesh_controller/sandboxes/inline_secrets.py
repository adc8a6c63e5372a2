"""Stores the secrets that belong to one sandbox.

Their values are sealed in the sandbox's own row. So they are committed with it and removed with it,
and no path can leave one behind.
"""

from collections.abc import Sequence
from typing import Any

from sandmesh import policy as rules
from sandmesh.v1.network_pb2 import SECRET_FORMAT_BEARER, InlineSecret, SecretAttachment
from sandmesh.v1.sandboxes_pb2 import Sandbox as SandboxMessage
from sandmesh.v1.secrets_pb2 import Secret
from sandmesh_common import fields
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import views


def check(inline: InlineSecret) -> None:
    """Raises `RuleError`. Whether it may lack a value is for `store` to say."""
    given: dict[str, Any] = {field.name: value for field, value in inline.ListFields()}
    given.setdefault("value", "kept")
    rules.check_secret(Secret(**given))


def with_values(tx: Transaction, sandbox: Sandbox) -> list[SecretAttachment]:
    """The sandbox's attachments, with the values of the inline ones."""
    if not sandbox.sealed_secrets:
        return views.attachments_of(sandbox)
    opened = tx.vault.open(sandbox.sealed_secrets, sandbox.id)
    return list(SandboxMessage.FromString(opened).secrets)


def store(
    tx: Transaction, sandbox: Sandbox, attachments: Sequence[SecretAttachment], field: str
) -> None:
    """Replaces the sandbox's attachments. Only the sealed copy of them has values."""
    old = {each.secret: each.inline for each in with_values(tx, sandbox)}
    whole = SandboxMessage(secrets=attachments)
    inlines = [(index, each) for index, each in enumerate(whole.secrets) if each.HasField("inline")]
    for index, attachment in inlines:
        new = _normalized(attachment.inline)
        if not new.value:
            kept = old.get(attachment.secret, InlineSecret())
            new.value = kept.value
            # Or whoever can edit it could have the value sent to a host of their own.
            if new != kept:
                problem = "is required, unless the sandbox has this secret with the same fields"
                raise fields.invalid(f"{field}[{index}].inline.value", problem)
        attachment.inline.CopyFrom(new)
    sealed = tx.vault.seal(whole.SerializeToString(), sandbox.id) if inlines else None
    for _, attachment in inlines:
        attachment.inline.ClearField("value")
    sandbox.sealed_secrets, sandbox.attachments = sealed, whole.SerializeToString()


def _normalized(inline: InlineSecret) -> InlineSecret:
    return InlineSecret(
        value=inline.value.strip(),
        hosts=[str(host) for host in rules.parse_secret_hosts(inline.hosts)],
        header=inline.header or rules.DEFAULT_SECRET_HEADER,
        format=inline.format or SECRET_FORMAT_BEARER,
        username=inline.username,
    )
