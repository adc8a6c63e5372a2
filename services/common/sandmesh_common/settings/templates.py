"""Settings of template builds."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, field_validator

from sandmesh_common.dockerfile.references import (
    DOCKER_HUB,
    Reference,
    parse_reference,
    parse_registry,
)
from sandmesh_common.settings.base import StackSettings


@dataclass(frozen=True)
class Mirror:
    """A registry that serves another's images, perhaps under a path."""

    origin: str
    # `host[:port][/path]`.
    location: str
    plain: bool

    @classmethod
    def parse(cls, entry: str) -> Self:
        origin, _, url = entry.lower().rpartition("=")
        location = url.removeprefix("http://").removeprefix("https://").removesuffix("/")
        host = location.partition("/")[0]
        try:
            if parse_reference(f"{location}/a/b").registry == host:
                return cls(parse_registry(origin or DOCKER_HUB), location, url.startswith("http:"))
        except ValueError:
            pass
        # It is not quoted, since it may have a password in it.
        raise ValueError("a mirror is [REGISTRY=][http://]HOST[:PORT][/PATH], with a dot or a port")

    def of(self, image: Reference) -> Reference:
        """The mirror's name for one of its origin's images."""
        host, *path = self.location.split("/")
        return Reference(host, "/".join((*path, image.repository)), image.version)


class TemplateSettings(StackSettings):
    template_registries: tuple[str, ...] = Field(
        (),
        description="Comma-separated `host:port` of registries that builds may reach at a "
        "non-public address. With `http://` in front, also without TLS.",
    )
    template_mirrors: tuple[str, ...] = Field(
        (),
        description="Comma-separated [mirrors](templates.md#registries) to try before a registry, "
        "as `REGISTRY=URL`. A URL alone is a mirror of Docker Hub.",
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

    @field_validator("template_registries", "template_mirrors", mode="before")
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

    @field_validator("template_mirrors")
    @classmethod
    def _check_mirrors(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            Mirror.parse(entry)
        return entries

    def mirrors_of(self, registry: str) -> list[Mirror]:
        return [
            each for each in map(Mirror.parse, self.template_mirrors) if each.origin == registry
        ]
