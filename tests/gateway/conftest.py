import pytest

from tests.gateway.deployment import deploy
from tests.gateway.fake_service import fake_controller_and_worker, route_to

ALLOWED_ORIGIN = "https://app.example.com"


@pytest.fixture(scope="session")
def deployment():
    # One project sends every test's requests, and some are as large as a request may be.
    # One address sends all their bad tokens.
    budgets = {"cost_per_second": 100_000, "bad_tokens_per_second": 100_000}
    with deploy(**budgets, browser_origins=ALLOWED_ORIGIN) as running:
        yield running


@pytest.fixture(scope="session")
def api(deployment):
    return deployment.api


@pytest.fixture(scope="session")
def fakes(deployment):
    with fake_controller_and_worker(deployment.settings) as pair:
        yield pair


@pytest.fixture
def controller(fakes):
    for fake in fakes:
        fake.calls.clear()
        fake.scripts.clear()
    fakes[0].answer("RouteSandbox", route_to(fakes[1]))
    return fakes[0]


@pytest.fixture
def worker(fakes, controller):
    return fakes[1]


@pytest.fixture(scope="session")
def tenant(deployment):
    return deployment.tenant()


@pytest.fixture(scope="session")
def token(tenant):
    """A service token with every scope."""
    return tenant.add_key()[1]
