"""The names of images in registries, by Docker's rules."""

import re
from dataclasses import dataclass

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
MAX_REFERENCE_LENGTH = 512

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_REGISTRY = re.compile(r"[a-z0-9][a-z0-9.-]*(:[0-9]{1,5})?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(
    rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST.pattern}))?", re.ASCII
)


@dataclass(frozen=True)
class Reference:
    """An image's full name, with Docker's defaults filled in."""

    registry: str
    repository: str
    # A tag or a digest.
    version: str

    def __str__(self) -> str:
        separator = "@" if DIGEST.fullmatch(self.version) else ":"
        return f"{self.registry}/{self.repository}{separator}{self.version}"


def parse_registry(text: str) -> str:
    registry = text.lower()
    if len(registry) > MAX_REFERENCE_LENGTH or not _REGISTRY.fullmatch(registry):
        raise ValueError("a registry is named as host or host:port")
    return DOCKER_HUB if registry in _HUB_ALIASES else registry


def parse_reference(text: str) -> Reference:
    first, slash, rest = text.partition("/")
    named = bool(slash) and ("." in first or ":" in first or first == "localhost")
    match = _REST.fullmatch(rest if named else text) if len(text) <= MAX_REFERENCE_LENGTH else None
    if not match or (named and not _REGISTRY.fullmatch(first.lower())):
        # It is not quoted, since a common mistake is to put a password in it.
        raise ValueError("an image is named as [registry/]name[:tag][@digest], in lower case")
    registry = parse_registry(first) if named else DOCKER_HUB
    official = registry == DOCKER_HUB and "/" not in match[1]
    repository = f"library/{match[1]}" if official else match[1]
    return Reference(registry, repository, match[3] or match[2] or "latest")
