"""What the rest of the worker sees of the filesystem that holds its data."""

import os
from pathlib import Path
from typing import Literal

from sandmesh_common.errors import StartupError


class VolumeError(StartupError):
    """The volume cannot be used, so the worker must not go on."""


class Volume:
    """The worker's folder on a filesystem of the host's, which neither grows nor shrinks."""

    def __init__(
        self, folder: Path, kind: Literal["native", "image", "plain"] = "plain", reason: str = ""
    ) -> None:
        self.folder = folder
        self.kind = kind
        # Why it is plain, and so copies what the others clone.
        self.reason = reason

    def free_bytes(self) -> int:
        """What can be written now, without `provide`."""
        return available_bytes(self.folder)

    def host_free_bytes(self) -> int:
        """What `provide` could still take from the host."""
        return 0

    def total_bytes(self) -> int:
        """The size of the host's filesystem."""
        filesystem = os.statvfs(self.folder.parent if self.kind == "image" else self.folder)
        return filesystem.f_blocks * filesystem.f_frsize

    def provide(self, slack_bytes: int, keep_host_bytes: int) -> None:
        """Raises `free_bytes` to `slack_bytes`, as far as the host can and keep `keep_host_bytes`.

        It blocks, is thread-safe, and does not raise for lack of room.
        """

    def give_back(self, slack_bytes: int) -> None:
        """Returns what is free beyond `slack_bytes` to the host. It blocks, and is thread-safe."""

    def close(self) -> None:
        """Closes this process's descriptors. A volume stays mounted, since VMs outlive a worker."""


def available_bytes(place: Path | int) -> int:
    filesystem = os.statvfs(place)
    return filesystem.f_bavail * filesystem.f_frsize
