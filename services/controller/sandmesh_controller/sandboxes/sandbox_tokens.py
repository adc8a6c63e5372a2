"""Derives and checks the two tokens that an API key gets for a sandbox through the E2B API."""

import hmac
from enum import Enum

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.vault import Vault


class Kind(Enum):
    """A kind of token: its prefix, and its name in what it is derived from."""

    SANDBOX = "smx_", "sandbox token"
    TRAFFIC = "smt_", "traffic token"


def derive(vault: Vault, kind: Kind, sandbox_id: str, key_id: str) -> str:
    prefix, name = kind.value
    secret = vault.fingerprint(repr((name, 1, sandbox_id, key_id)).encode())
    return f"{prefix}{key_id.removeprefix('key_')}_{secret.hex()}"


def key_of(vault: Vault, kind: Kind, sandbox_id: str, token: str) -> str:
    """The key that a token stands for.

    It goes by the token alone, so that a stranger does not learn whether the sandbox exists.
    """
    key_id = f"key_{token[4:].partition('_')[0]}"
    if not hmac.compare_digest(derive(vault, kind, sandbox_id, key_id).encode(), token.encode()):
        noun = "traffic access token" if kind is Kind.TRAFFIC else "access token"
        raise ServiceError(Reason.UNAUTHENTICATED, f"the {noun} is not valid for this sandbox")
    return key_id
