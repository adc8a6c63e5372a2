"""Kernels, disks and templates by digest, kept for as long as anything needs them.

The cache that they are built in may be emptied at any time, so the worker has its own links.
"""

import asyncio
import errno
import hashlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Self

from pydantic import Field

from sandmesh_common.dockerfile.scope import HealthCheck
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_guest.assets import Recipe
from sandmesh_worker import limits
from sandmesh_worker.documents import Document, Value
from sandmesh_worker.storage import sparse


class Start(Value):
    """A command that is running in a template's boot snapshot, and how to tell that it is ready."""

    argv: tuple[str, ...]
    ready_port: int
    ready_path: str
    ready_argv: tuple[str, ...]
    ready_seconds: float


class Shape(Value):
    """A VM's vCPUs, memory and disk size."""

    vcpus: int
    memory_mib: int
    disk_mib: int


DEFAULT_SHAPE = Shape(
    vcpus=limits.DEFAULT_VCPUS,
    memory_mib=limits.DEFAULT_MEMORY_MIB,
    disk_mib=limits.DEFAULT_DISK_MIB,
)


class Template(Document):
    """A disk and the defaults for commands. Its digest covers both."""

    FORMAT = 2

    disk: str
    user: str
    cwd: str
    env: dict[str, str]
    # By a project. Otherwise it came with a release.
    built: bool = False
    # Or two projects could build one digest, and share the memory of its start command.
    project_id: str = ""
    # The sizes of the disk's partitions, unless it is a single filesystem.
    layers_mib: tuple[int, ...] = ()
    # The digest of each partition as a file of its own. A bucket has these in place of the disk.
    # Empty for a single filesystem, and for a template of format 1 or one that is built on it.
    layers: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    labels: dict[str, str] = Field(default_factory=dict)
    ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    health_check: HealthCheck | None = None
    stop_signal: str = ""
    # The instructions that a Dockerfile runs first when it starts from this template.
    on_build: tuple[str, ...] = ()
    start: Start | None = None
    # Starts its daemons as root at each boot, and exits. A start command does not replace it.
    service: tuple[str, ...] = ()
    # The default size of its sandboxes.
    shape: Shape = DEFAULT_SHAPE

    def content(self) -> object:
        # So that a field can be added without changing the digest of what does not use it.
        return self.model_dump(mode="json", exclude_defaults=True)

    def changed(self, **changes: object) -> Self:
        return self.model_validate(dict(self) | changes)


def shape_of(recipe: Recipe) -> Shape:
    """The default size of a built-in template."""
    return Shape(**{name: getattr(recipe, name) or amount for name, amount in DEFAULT_SHAPE})


class Platform(Value):
    """The digests of what boots every guest."""

    kernel: str
    initramfs: str
    agent: str

    @property
    def files(self) -> tuple[str, ...]:
        return self.kernel, self.initramfs, self.agent


class BootSpec(Value):
    """The platform, template and shape of a VM. Its memory restores only into the same."""

    platform: Platform
    template: str
    shape: Shape
    # No network device. Left out when false, so that older boot snapshots keep their digests.
    offline: bool = Field(default=False, exclude_if=lambda offline: not offline)


class AssetLibrary:
    """The worker's folder of files and templates, by digest."""

    def __init__(self, folder: Path) -> None:
        self._files = folder / "files"
        self._templates = folder / "templates"
        for path in (self._files, self._templates):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Whether each file that was made or read by this process has its digest.
        self._intact: dict[str, bool] = {}
        self._verifying = asyncio.Lock()
        self.templates = {
            template.digest: template
            for template in map(Template.read, self._templates.glob("sha256-*"))
        }

    def add_file(self, source: Path, digest: str) -> str:
        target = self._files / _file_name(digest)
        if not target.exists() or self._intact.get(digest) is False:
            partial = self._files / f"partial-{time.time_ns()}"
            try:
                os.link(source, partial)
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EPERM, errno.EROFS):
                    raise
                sparse.clone(source, partial)
            partial.chmod(0o444)
            sync_path(partial)
            partial.rename(target)
            sync_path(self._files)
            self._intact[digest] = True
        return digest

    def has_file(self, digest: str) -> bool:
        return self._intact.get(digest) is not False and (self._files / _file_name(digest)).exists()

    def trust(self, digest: str) -> None:
        """Marks a built-in disk as intact without the check, which would slow every start-up."""
        self._intact[digest] = True

    async def is_intact(self, template_digest: str) -> bool:
        """Whether its disk has its digest. The template's own was computed when it was read."""
        return await self.is_file_intact(self.template(template_digest).disk)

    async def is_file_intact(self, digest: str) -> bool:
        if digest not in self._intact:
            async with self._verifying:
                if digest not in self._intact:
                    path = self._files / _file_name(digest)
                    self._intact[digest] = await asyncio.to_thread(has_digest, path, digest)
        return self._intact[digest]

    async def verify(self, template_digest: str) -> None:
        if not await self.is_intact(template_digest):
            raise ServiceError(
                Reason.TEMPLATE_CORRUPT,
                f"the disk of template {template_digest} no longer has its digest; build it again",
            )

    def add_template(self, template: Template) -> str:
        if template.digest not in self.templates:
            template.write(self._templates / _file_name(template.digest))
            self.templates[template.digest] = template
        return template.digest

    def file(self, digest: str) -> Path:
        path = self._files / _file_name(digest)
        if not path.exists():
            raise ServiceError(Reason.SNAPSHOT_INCOMPATIBLE, f"this worker lacks the file {digest}")
        return path

    def template(self, digest: str) -> Template:
        if digest not in self.templates:
            raise ServiceError(Reason.NOT_FOUND, f"this worker lacks the template {digest}")
        return self.templates[digest]

    def template_file(self, digest: str) -> Path:
        return self._templates / _file_name(digest)

    def added_time(self, template_digest: str) -> float:
        return self.template_file(template_digest).stat().st_mtime

    def keep_only(self, templates: Collection[str], platforms: Collection[Platform]) -> None:
        """Deletes every other template, and every file that none of these needs."""
        for digest in self.templates.keys() - templates:
            del self.templates[digest]
            (self._templates / _file_name(digest)).unlink()
        wanted = {file for each in self.templates.values() for file in (each.disk, *each.layers)}
        for platform in platforms:
            wanted.update(platform.files)
        names = set(map(_file_name, wanted))
        for path in self._files.iterdir():
            if path.name not in names:
                path.unlink()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def has_digest(path: Path, digest: str) -> bool:
    """Whether the file has this digest, by either of two methods.

    A built disk is sparse, and its digest skips the holes. A release's covers every byte.
    """
    try:
        return digest == f"sha256:{sparse.content_digest(path)}" or digest == file_digest(path)
    except FileNotFoundError:
        return False


def _file_name(digest: str) -> str:
    """The file's name for a digest.

    It names no file for what is not a digest, since another worker's manifest may say anything.
    """
    return digest.replace(":", "-") if re.fullmatch("sha256:[0-9a-z]{1,64}", digest) else "none"
