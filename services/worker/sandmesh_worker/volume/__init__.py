"""Puts the worker's folder on a filesystem with reflinks: its own, or XFS in an image file."""

from sandmesh_worker.volume.interface import Volume, VolumeError
from sandmesh_worker.volume.opening import open_volume, tearing_down

__all__ = ["Volume", "VolumeError", "open_volume", "tearing_down"]
