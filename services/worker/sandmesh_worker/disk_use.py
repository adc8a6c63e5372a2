"""Says what uses the disk that a worker is on, by kind of data."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from sandmesh_common.host.volume import VolumeFiles
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker.sandbox.registry import JOURNALS, SANDBOXES
from sandmesh_worker.storage.usage import Part, Usage, measure
from sandmesh_worker.volume import Volume

OTHER_FILES = "other_files"
_WORDS = {OTHER_FILES: "other files on the host"}
# Enough to show the cause, in an error of one line.
_NAMED_KINDS = 4


def measure_disk(
    settings: WorkerServiceSettings, volume: Volume, snapshot_owners: Mapping[str, str]
) -> Usage:
    """Measures the worker's folder, and the rest of the host's filesystem. It blocks.

    `snapshot_owners` has, by snapshot, the sandbox that it would be deleted with.
    """
    folder = volume.folder.resolve()
    usage = measure(_worker_parts(settings, folder, snapshot_owners), folder.stat().st_dev)
    image = VolumeFiles(settings.home).image
    host = image if volume.kind == "image" else folder
    if volume.kind == "image":
        # By weight, since the volume's log and indexes are in no file, and its balloon is a hole.
        del usage.by_kind["worker_files"]
        weight = image.stat().st_blocks * 512 - volume.free_bytes()
        usage.by_kind["worker_files"] = max(0, weight - usage.by_kind.total())
    usage.by_kind += measure(_host_parts(settings), host.stat().st_dev).by_kind
    slack = volume.free_bytes() if volume.kind == "image" else 0
    usage.by_kind[OTHER_FILES] = max(
        0, shutil.disk_usage(host).used - slack - usage.by_kind.total()
    )
    return usage


def describe(by_kind: Counter[str]) -> str:
    """The largest kinds with their sizes. It names no sandbox, so any project may be told."""
    return ", ".join(
        f"{_WORDS.get(kind, kind.replace('_', ' '))} {size >> 20} MiB"
        for kind, size in by_kind.most_common(_NAMED_KINDS)
        if size >> 20
    )


def _worker_parts(
    settings: WorkerServiceSettings, folder: Path, owners: Mapping[str, str]
) -> list[Part]:
    """Originals come before their clones, and caches last: those show what dropping them frees."""

    def snapshots(parent: Path, kind: str) -> list[Part]:
        return [Part(parent / name, kind, owners.get(name, "")) for name in _names(parent)]

    return [
        Part(folder / "assets", "templates"),
        Part(folder / "bases", "boot_snapshots"),
        *snapshots(settings.snapshot_folder or folder / "snapshots", "snapshots"),
        *(
            Part(folder / SANDBOXES / name, "sandboxes", name)
            for name in _names(folder / SANDBOXES)
        ),
        *snapshots(folder / "images", "sandboxes"),
        Part(folder / "pool", "worker_files"),
        Part(folder / "builds", "builds", trusted=False),
        *snapshots(folder / "cache", "store_cache"),
        Part(folder / "downloads", "store_cache"),
        Part(folder / "build-cache", "build_cache"),
        Part(folder / "build-logs", "logs"),
        Part(folder / JOURNALS, "logs"),
        Part(folder, "worker_files", trusted=False),
    ]


def _host_parts(settings: WorkerServiceSettings) -> list[Part]:
    home = settings.home
    databases = (home / name for name in ("controller", "tokens", "gateway"))
    return [
        Part(path, kind, trusted=False)
        for kind, paths in (
            ("builds", [home / "controller" / "uploads"]),
            ("logs", [home / "logs", home / "egress" / "logs"]),
            ("databases", databases),
            ("asset_cache", [settings.cache]),
        )
        for path in paths
    ]


def _names(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []
