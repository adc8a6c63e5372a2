import subprocess
import tempfile
from pathlib import Path

import pytest

from sandmesh import Client
from sandmesh_checks.harness.waiting import wait_until
from tests.files.rig import open_rig
from tests.sdk.blocking import KINDS, open_client


@pytest.fixture(scope="module")
def rig():
    with open_rig() as running:
        yield running


@pytest.fixture(scope="module")
def files(rig):
    with Client(rig.url, api_key=rig.api_key) as client:
        yield client.get(rig.sandbox_id).files


@pytest.fixture(params=KINDS)
def each_files(rig, request):
    """Those of the blocking client, and of the asyncio one."""
    with open_client(request.param, rig.url, api_key=rig.api_key) as client:
        yield client.get(rig.sandbox_id).files


@pytest.fixture
def there(rig):
    """An empty folder of the sandbox's. No operation may outlive the test."""
    folder = Path(tempfile.mkdtemp(dir=rig.home))
    folder.chmod(0o755)
    yield folder
    rig.resume()
    wait_until(lambda: not rig.children(), "every operation to end")


@pytest.fixture
def small_disk(there):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", there], check=True)
    yield there
    subprocess.run(["umount", "--lazy", there], check=True)
