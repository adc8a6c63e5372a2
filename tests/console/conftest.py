import contextlib
import secrets

import pytest

from sandmesh import Client
from tests.console.browsing import Profile, chromium

PASSWORD = "a-long-enough-password"


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def profile(browser, stack):
    """Fails a test whose pages broke the policy, raised an error or asked another host."""
    with contextlib.closing(Profile(browser, stack.url, stack.data_url)) as fresh:
        yield fresh


@pytest.fixture
def labels(client):
    """Labels of this test alone. What has them is deleted afterwards."""
    own = {"console": secrets.token_hex(4)}
    yield own
    client.purge(labels=own)
    for snapshot in client.snapshots.list(labels=own):
        client.snapshots.delete(snapshot.id)


@pytest.fixture(scope="module")
def box(client):
    """A running sandbox that a module's tests share."""
    with client.create() as shared:
        yield shared


@pytest.fixture
def add_user(stack, operator):
    """Makes a user with a role, and returns a client that is logged in, and the username."""
    with contextlib.ExitStack() as undo:

        def add(role):
            name = f"{role}-{secrets.token_hex(4)}"
            user = operator.users.create(name, password=PASSWORD, role=role)
            undo.callback(operator.users.delete, user.id)
            token = operator.login(name, PASSWORD).access_token
            return undo.enter_context(Client(url=stack.url, access_token=token)), name

        yield add
