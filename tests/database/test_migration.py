"""Rows of the released schema, under today's controller."""

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from sandmesh.v1.sandboxes_pb2 import RateLimits
from sandmesh_common.database import schema_differences, stored_bytes
from sandmesh_controller.db.base import Base
from sandmesh_controller.db.runner import MIGRATIONS
from tests.controller.fleets import NEW, OLD_VMM, RELEASED, run_on, snapshot_of
from tests.controller.world import World
from tests.support.databases import on_both

RELEASED_REVISION = "ledger"


def go_back_to_the_release(connection):
    """Rebuilds the tables as 0.1.0 made them, with all that they can hold of today's rows."""
    today = sa.MetaData()
    today.reflect(connection)
    rows = {
        name: connection.execute(table.select()).mappings().all()
        for name, table in today.tables.items()
        if name != "alembic_version"
    }
    # It stays, since PostgreSQL's writers lock it.
    connection.execute(today.tables["alembic_version"].delete())
    today.drop_all(connection, [today.tables[name] for name in rows])
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS))
    command.upgrade(config, RELEASED_REVISION)
    released = sa.MetaData()
    released.reflect(connection)
    assert "offline" not in released.tables["sandboxes"].c
    for name, table in released.tables.items():
        for row in rows.get(name, ()):
            connection.execute(table.insert(), {key: row[key] for key in table.c.keys()})  # noqa: SIM118


@on_both
async def test_sandboxes_and_snapshots_of_the_released_schema_open_whole(tmp_path, backend):
    async with World(tmp_path, backend) as world:
        api, worker = world.api, world.worker
        worker.protocol = 0
        await run_on(world, RELEASED)
        running = await api.create(env={"A": "b"}, network_policy={"allow": ["example.com"]})
        suspended = await api.create(alias="asleep")
        await api.do("suspend", suspended)
        snapshot = await snapshot_of(api, running)
        before = await api.ListSandboxes()

        await world.controller.db.database.write(go_back_to_the_release)
        await world.restart()

        database = world.controller.db.database
        assert await database.read(lambda sql: schema_differences(sql, Base.metadata)) == []
        assert await api.ListSandboxes() == before
        assert await database.read(lambda sql: stored_bytes.of_project(sql, "prj_a")) > 2 * 1200
        assert await api.GetSnapshot(snapshot_id=snapshot.id) == snapshot
        (vmm,) = (await api.ListVmms()).vmms
        assert (vmm.running_sandboxes, vmm.suspended_sandboxes, vmm.snapshots) == (1, 1, 1)

        worker.protocol = 1
        await run_on(world, NEW, kept_vmms=[OLD_VMM])
        settings = world.settings.model_dump(include=set(RateLimits.DESCRIPTOR.fields_by_name))
        for box in ((await api.do("wake", "asleep")).id, await api.create(snapshot=snapshot.id)):
            start = worker.machines[box].start
            assert (start.cold, start.offline) == (False, False)
            assert start.rate_limits == RateLimits(**settings)
