"""Key files, and their rotation under a running service."""

import subprocess
import sys

import pytest

from sandmesh_common import encrypted_columns
from sandmesh_common.db_admin import change_keys
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.keyring import Keyring, Keys
from sandmesh_controller.db.runner import sealed_columns
from tests.controller.world import World, until
from tests.support import databases

SECRET = {"name": "key", "value": "hunter2-value", "hosts": ["example.com"]}


@pytest.fixture
def path(tmp_path):
    change_keys("new", tmp_path / "keys.json")
    return tmp_path / "keys.json"


def test_a_sealed_value_opens_only_for_its_owner_and_under_its_key(path, tmp_path):
    change_keys("new", tmp_path / "other.json")
    ours, theirs = Keyring(path), Keyring(tmp_path / "other.json")
    assert ours.open(ours.seal(b"value", "mine"), "mine") == b"value"
    for sealed in (ours.seal(b"value", "yours"), theirs.seal(b"value", "mine"), b""):
        with pytest.raises(ServiceError):
            ours.open(sealed, "mine")


def test_replicas_that_are_one_step_apart_read_each_other(path, tmp_path):
    ahead = Keyring(path)
    for step in ("add", "promote"):
        (tmp_path / "behind.json").write_bytes(path.read_bytes())
        behind = Keyring(tmp_path / "behind.json")
        change_keys(step, path)
        ahead.refresh()
        assert behind.open(ahead.seal(b"a", ""), "") == ahead.open(behind.seal(b"a", ""), "")
    assert ahead.header != behind.header


@pytest.mark.parametrize(
    "spoil", [Keys.generate().write, lambda path: path.write_text("{"), lambda path: path.unlink()]
)
def test_a_running_service_ignores_a_key_file_that_has_gone_bad(path, spoil):
    running, restored = Keyring(path), Keyring(path)
    spoil(path)
    running.refresh()
    assert restored.open(running.seal(b"value", ""), "") == b"value"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_file_reads_the_same_however_it_was_saved(path, encoding):
    keys = Keys.read(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert Keys.read(path) == keys


@pytest.mark.parametrize(
    ("step", "complaint"), [("new", "exists"), ("promote", "add` first"), ("drop", "one of")]
)
def test_a_step_out_of_order_changes_nothing(path, step, complaint):
    before = path.read_bytes()
    with pytest.raises(StartupError, match=complaint):
        change_keys(step, path)
    assert path.read_bytes() == before


def test_the_commands_make_a_private_key_file_and_reseal_with_it(tmp_path):
    def tokens(*arguments):
        env = {"SANDMESH_HOME": str(tmp_path), "SANDMESH_TOKENS_KEY_FILE": str(path)}
        command = [sys.executable, "-m", "sandmesh_tokens", *arguments]
        return subprocess.check_output(command, env=env, text=True)

    path = tmp_path / "made.json"
    assert "seals with 1" in tokens("--keys", "new", path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert tokens("--reseal") == "resealed 0 values\n"
    change_keys("add", path)
    change_keys("promote", path)
    assert tokens("--reseal") == "resealed 1 values\n"


@databases.on_both
async def test_after_a_rotation_the_old_key_is_not_needed(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(encrypted_columns, "RESEAL_BATCH", 1)
    async with World(tmp_path, backend) as world:
        api, db = world.api, world.controller.db
        path = encrypted_columns.key_file(world.settings, "controller")
        await api.CreateSecret(secret=SECRET)
        request = {"sandbox": {"env": {"A": "hunter2-env"}}, "request_id": "one"}
        box = (await api.result(api.CreateSandbox(**request))).id
        snapshot = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
        upload = await api.CreateUpload(size_bytes=14)
        await api.WriteUpload(upload_id=upload.id, data=b"hunter2-upload")
        derived, old_file = db.vault.derive("snapshots"), path.read_bytes()
        if url := world.settings.database_url:
            dump = databases.server().dump(url)
            assert box in dump
            assert [form for form in ("hunter2-", b"hunter2-".hex()) if form in dump] == []

        change_keys("add", path)
        change_keys("promote", path)
        keyring = Keyring(path)
        await until(lambda: db.vault.seal(b"", "").startswith(keyring.header))
        assert await encrypted_columns.reseal(db.database, keyring, sealed_columns()) >= 7
        assert await encrypted_columns.reseal(db.database, keyring, sealed_columns()) == 0
        change_keys("retire", path)
        await world.restart()

        assert world.controller.db.vault.derive("snapshots") == derived
        assert (await api.result(api.CreateSandbox(**request))).id == box
        copy = await api.create(snapshot=snapshot.id, secrets=[{"secret": "key"}])
        machine = world.worker.machines[copy]
        assert dict(machine.start.env) == {"A": "hunter2-env"}
        assert machine.egress.credentials[0].value == SECRET["value"]

        path.write_bytes(old_file)
        with pytest.raises(
            StartupError, match=r"controller_key_file: .* lacks this database's key"
        ):
            await world.restart()
