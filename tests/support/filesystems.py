"""Fixtures for tests that need reflinks. Import both into a `conftest.py`."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandmesh_checks.harness.stack import HOMES


@pytest.fixture(scope="session")
def xfs():
    with tempfile.TemporaryDirectory(prefix="sandmesh-xfs-", dir=HOMES) as scratch:
        image, folder = Path(scratch, "image"), Path(scratch, "mounted")
        folder.mkdir()
        subprocess.run(["truncate", "--size=4G", image], check=True)
        subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def xfs_path(xfs):
    yield (folder := Path(tempfile.mkdtemp(dir=xfs)))
    shutil.rmtree(folder)
