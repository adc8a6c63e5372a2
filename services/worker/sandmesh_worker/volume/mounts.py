"""Finds the mounts at the worker's folder."""

from pathlib import Path

from sandmesh_common.host.mounts import read_mounts


def at_or_below(folder: Path) -> list[Path]:
    return [mount.point for mount in read_mounts() if mount.point.is_relative_to(folder)]


def is_mounted(folder: Path, device: int) -> bool:
    """Reads the mount table, since `stat` fails on a filesystem that has shut down."""
    return any(mount.point == folder and mount.device == device for mount in read_mounts())
