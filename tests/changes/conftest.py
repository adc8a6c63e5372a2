from tests.support.filesystems import xfs, xfs_path  # noqa: F401
