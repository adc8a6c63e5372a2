import secrets

import pytest

from sandmesh_checks.harness.s3 import start_s3
from sandmesh_common.settings import load_settings
from sandmesh_worker.storage.bucket import connect
from tests.store.hosts import calls, deployment, first, new_host  # noqa: F401
from tests.support.filesystems import xfs, xfs_path  # noqa: F401


@pytest.fixture(scope="session")
def s3():
    with start_s3() as service:
        yield service


@pytest.fixture
def store_env(s3):
    """Settings for a prefix that no other test uses."""
    return s3.env(secrets.token_hex(8))


@pytest.fixture(scope="session")
def whole_bucket(s3):
    return connect(load_settings(s3.env() | {"SANDMESH_STORE_URL": "s3://sandmesh"}, file=False))


@pytest.fixture
def bucket(whole_bucket, store_env):
    return whole_bucket.below(store_env["SANDMESH_STORE_URL"].rpartition("/")[2])
