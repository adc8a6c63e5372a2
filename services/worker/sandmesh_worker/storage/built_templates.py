"""Which templates a worker without a bucket keeps for the controller, and not as a cache."""

from collections.abc import Mapping
from pathlib import Path

from sandmesh_worker.documents import Document


class _List(Document):
    """The stored form of `BuiltTemplates`."""

    builds: dict[str, str]


class BuiltTemplates:
    """A durable list of the built templates, which garbage collection must keep."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # By digest, the build that last made it.
        self.builds = _List.read(path).builds if path.exists() else {}

    def add(self, digest: str, build_id: str) -> None:
        self._keep(self.builds | {digest: build_id})

    def remove(self, builds: Mapping[str, str]) -> None:
        """Removes these digests, except one that another build has made since."""
        if builds:
            self._keep(dict(self.builds.items() - builds.items()))

    def _keep(self, builds: dict[str, str]) -> None:
        _List(builds=builds).write(self._path)
        self.builds = builds
