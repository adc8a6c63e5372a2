"""The database, its key, and a disk that fills."""

import contextlib
import errno
import hashlib
import sqlite3
import stat
import subprocess

import pytest

from sandmesh_common.database import schema_differences
from sandmesh_common.errors import Reason, StartupError
from sandmesh_controller.db.base import Base
from tests.controller.world import World, refusal
from tests.support.databases import SQLITE, on_both, on_sqlite

SECRET = {"name": "key", "value": "hunter2-value", "hosts": ["example.com"]}


@on_both
async def test_the_migrations_make_exactly_the_models(world):
    database = world.controller.db.database
    assert await database.read(lambda sql: schema_differences(sql, Base.metadata)) == []


@on_sqlite
async def test_files_are_private_and_hold_no_secret_or_environment(world, api):
    await api.CreateSecret(secret=SECRET, request_id="a")
    box = await api.create(alias="findable", env={"A": "hunter2-env"})
    await api.UpdateSandbox(sandbox_id=box, request_id="b")
    await api.CreateProcess(
        sandbox_id=box, process={"argv": ["a"], "env": {"B": "hunter2-process"}}, request_id="c"
    )
    await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
    files = [path for path in (world.settings.home / "controller").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    stored = b"".join(path.read_bytes() for path in files)
    assert b"findable" in stored
    assert b"hunter2" not in stored
    assert hashlib.sha256(SECRET["value"].encode()).digest() not in stored

    await world.restart()
    await api.result(api.SetSecrets(sandbox_id=box, secrets=[{"secret": "key"}]))
    assert world.worker.machines[box].egress.credentials[0].value == SECRET["value"]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("keys.json", None, "is missing"),
        ("keys.json", b'{"version": 1, "keys": {}}', "is damaged"),
        ("keys.json", b'{"version": 2}', "newer Sandmesh"),
        ("controller.db", b"not a database" * 100, "cannot open the database"),
    ],
)
@on_sqlite
async def test_it_will_not_start_on_a_missing_or_damaged_file(world, name, content, complaint):
    await world.api.CreateSecret(secret=SECRET)
    await world.stop()
    path = world.settings.home / "controller" / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(StartupError, match=complaint):
        await world.start()


@on_sqlite
async def test_it_will_not_start_on_a_newer_database(world):
    await world.stop()
    path = world.settings.home / "controller" / "controller.db"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="newer Sandmesh"):
        await world.start()


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(path):
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


async def test_on_a_full_disk_requests_are_refused_but_delete_works(small_disk):
    async with World(small_disk, SQLITE) as world:
        api, filler = world.api, small_disk / "filler"
        kept, doomed = await api.create(env={"A": "1"}), await api.create()
        fill(filler)

        async def create_until_refused():
            for _ in range(200):
                await api.create(env={"A": "x" * 100_000})

        assert (await refusal(create_until_refused())).reason is Reason.DISK_FULL
        for _ in range(50):
            fill(filler)
            await world.report()
        await api.do("delete", doomed)
        assert doomed not in world.worker.machines

        filler.unlink()
        await world.restart()
        assert dict((await api.GetSandbox(sandbox_id=kept)).env) == {"A": "1"}
        await api.create()
