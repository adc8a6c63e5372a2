"""One booted and saved template, from which the tests restore their guests; and a fake agent."""

import asyncio
from contextlib import suppress

import pytest
import pytest_asyncio

from sandmesh_worker.guest import GuestFault, channel
from tests.drivers.machines import open_host
from tests.guest.boxes import Template
from tests.guest.fake_agent import FakeAgent


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def template():
    async with open_host() as host:
        yield await Template.build(host)


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def box(template):
    """Shared by a module's tests, which must leave it usable."""
    async with template.create() as created:
        yield created


@pytest.fixture
async def agent(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_TICK_SECONDS", 1 / 32)
    fake = FakeAgent(tmp_path)
    yield fake
    fake.task.cancel()
    with suppress(asyncio.CancelledError, GuestFault):
        await fake.task
    while not fake.connections.empty():
        fake.connections.get_nowait().close()
    if fake.socket:
        fake.socket.close()
