"""Seals the test run in a network namespace with only loopback, and offers a shared stack."""

import os
import sys
from pathlib import Path

import pytest
import structlog

from sandmesh_checks.harness.isolation import isolate_network
from tests.support.leaked_sandboxes import live_sandboxes
from tests.support.programs import ROOT

# At import, before any thread starts.
isolate_network()
os.environ["PATH"] += f":{ROOT}/.tools/bin"

# The shared stack's home, once a test has asked for that stack.
SHARED_HOME = pytest.StashKey[Path]()


def pytest_configure(config):
    # Services that run in this process log to pytest, and not into the output of a command's test.
    structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
    # The lab's VM leaves the plugin out, since it is slow to import there.
    if config.pluginmanager.has_plugin("hypothesispytest"):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded",
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=[HealthCheck.too_slow],
        )
        settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and (support := sys.modules.get("sandmesh_checks.harness.stack")):
        for live in support.live_stacks:
            report.sections.append((f"logs of the stack in {live.home}", live.log_tails()))
    return report


@pytest.fixture(scope="session")
def stack(pytestconfig):
    """One real `sandmesh up`. A test that breaks or stops it must leave it healthy again."""
    from sandmesh_checks.harness.stack import start_stack
    from tests.templates.registry import ADDRESS

    settings = {
        "SANDMESH_TEMPLATE_REGISTRIES": f"http://{ADDRESS}",
        "SANDMESH_METRICS_LISTEN": "127.0.0.1:19090",
    }
    with start_stack(settings) as running:
        pytestconfig.stash[SHARED_HOME] = running.home
        yield running


@pytest.fixture(scope="module", autouse=True)
def _leaves_no_sandbox(pytestconfig):
    """Fails a module that leaks on the shared stack. It ends after the module's own fixtures."""

    def live():
        home = pytestconfig.stash.get(SHARED_HOME, None)
        return live_sandboxes(home) if home else {}

    before = live()
    yield
    left = [text for sandbox_id, text in live().items() if sandbox_id not in before]
    assert not left, f"this module left sandboxes on the shared stack: {left}"


@pytest.fixture(scope="session")
def client(stack):
    """A `sandmesh.Client` with the stack's first key, which has every scope."""
    from sandmesh import Client

    with Client(url=stack.url, api_key=stack.api_key) as connected:
        yield connected


@pytest.fixture
def operator(stack, client):
    """A `sandmesh.Client` that is logged in as the stack's first user."""
    from sandmesh import Client

    token = client.login(stack.admin_name, stack.admin_password).access_token
    with Client(url=stack.url, access_token=token) as connected:
        yield connected
