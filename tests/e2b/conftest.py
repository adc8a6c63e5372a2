import tempfile
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.internal.v1.sandbox_tokens_pb2 import RedeemSandboxTokenResponse
from tests.e2b.sdk_process import e2b_variables
from tests.e2b.wire import Box
from tests.files.rig import open_rig


@pytest.fixture(scope="session")
def variables(stack):
    return e2b_variables(stack)


@pytest.fixture(scope="module")
def rig():
    with open_rig() as running:
        yield running


@pytest.fixture
def box(rig):
    token = {"access_token": rig.api.exchange(rig.api_key)["accessToken"]}
    redeemed = RedeemSandboxTokenResponse(sandbox_id=rig.sandbox_id, access_token=token)
    rig.controller.answer("RedeemSandboxToken", redeemed)
    yield Box(rig.api, rig.sandbox_id, "any")
    wait_until(lambda: not rig.children(), "every operation to end")


@pytest.fixture
def there(rig):
    return Path(tempfile.mkdtemp(dir=rig.home))
