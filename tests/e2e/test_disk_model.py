"""Every disk equals its model, on real VMs. The lab runs the same on Firecracker."""

import pytest

from sandmesh import Client
from sandmesh_checks.harness.s3 import start_s3
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.file_model import run_file_model


@pytest.mark.slow
def test_disks_equal_their_model(client):
    run_file_model(client, seed=1, steps=10)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_disks_equal_their_model_after_many_generations(client):
    run_file_model(client, seed=2, steps=100)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_disks_equal_their_model_through_a_bucket():
    settings = {"SANDMESH_STORE_CACHE_MIB": "0", "SANDMESH_STORE_SWEEP_SECONDS": "2"}
    with (
        start_s3() as s3,
        start_stack(s3.env() | settings) as stack,
        Client(url=stack.url, api_key=stack.api_key) as client,
    ):

        def wait_for_eviction():
            """So that the wake has to download."""
            latest = max((stack.home / "worker/cache").glob("snp_*"), default=None)
            wait_until(lambda: not (latest and latest.exists()), "the cache to drop it")

        run_file_model(client, seed=3, steps=50, after_suspend=wait_for_eviction)
