"""A sandbox's files: `FileService`, on top of the guest's file operations."""

from sandmesh_worker.api.files.servicer import FileServicer

__all__ = ["FileServicer"]
