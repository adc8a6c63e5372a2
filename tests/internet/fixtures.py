"""Import both into a `conftest.py`. Ask for `sealed_internet` from a wider scope than a test's."""

import pytest

from sandmesh_checks.harness.internet.namespace import open_internet
from tests.support.programs import ROOT


@pytest.fixture(scope="session")
def sealed_internet():
    with open_internet("tests.internet.servers", ROOT) as internet:
        yield internet


@pytest.fixture
def internet(sealed_internet):
    sealed_internet.reset()
    return sealed_internet
