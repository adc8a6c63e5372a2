"""Settings of template builds."""

from pydantic import Field, field_validator

from sandmesh_common.dockerfile.references import parse_registry
from sandmesh_common.settings.base import StackSettings


class TemplateSettings(StackSettings):
    template_registries: tuple[str, ...] = Field(
        (),
        description="Comma-separated `host:port` of registries that builds may reach at a "
        "non-public address. With `http://` in front, also without TLS.",
    )
    template_max_mib: int = Field(
        16384, ge=1, description="The most that an upload, or an image once unpacked, may hold."
    )
    template_cache_mib: int = Field(
        20480, ge=0, description="The disk that a worker's cache of build steps may take."
    )
    template_cache_hours: float = Field(
        168, ge=0, description="How long an unused build step or image stays in that cache."
    )

    @field_validator("template_registries", mode="before")
    @classmethod
    def _split_registries(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("template_registries")
    @classmethod
    def _check_registries(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        cleaned = [entry.lower().removeprefix("https://").removesuffix("/") for entry in entries]
        for entry in cleaned:
            parse_registry(entry.removeprefix("http://"))
        return tuple(cleaned)
