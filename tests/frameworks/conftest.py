"""What the tests of the native providers share: a stack on the test internet, and an image."""

import pytest

from tests.internet.fixtures import internet, sealed_internet
from tests.proxy.conftest import online_client, online_stack
from tests.support.public_registry import public_registry
from tests.templates.images import busybox_image

__all__ = ["internet", "online_client", "online_stack", "sealed_internet"]


@pytest.fixture(scope="module")
def busybox_registry(sealed_internet):
    """Serves `registry.test/busybox`."""
    with public_registry(sealed_internet, {"busybox": busybox_image()}):
        yield


@pytest.fixture
def native_variables(online_stack):
    return {"SANDMESH_URL": online_stack.url, "SANDMESH_API_KEY": online_stack.api_key}
