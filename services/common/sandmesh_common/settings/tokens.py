"""Settings of the token service."""

from pydantic import Field

from sandmesh_common.settings.base import StackSettings

# Revocations and retired signing keys are kept this long, so no token may last longer.
MAX_TOKEN_SECONDS = 24 * 3600


class TokensSettings(StackSettings):
    service_token_seconds: int = Field(
        3600, ge=2, le=MAX_TOKEN_SECONDS, description="How long a token from an API key lasts."
    )
    user_token_seconds: int = Field(
        12 * 3600, ge=2, le=MAX_TOKEN_SECONDS, description="How long a login lasts."
    )
    attachment_token_seconds: int = Field(
        300, ge=2, le=300, description="How long a session's token can be used to attach."
    )
    sandbox_session_seconds: int = Field(
        3600,
        ge=2,
        le=3600,
        description="The same for a session on a whole sandbox. Renewing it needs the controller.",
    )
