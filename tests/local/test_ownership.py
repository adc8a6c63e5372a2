"""What root does in and around folders that a service's user can write."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sandmesh_common.confinement.ownership import MAX_DEPTH, SERVICE_UIDS, hand_over
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service, socket_path
from sandmesh_common.settings import Settings, load_settings
from sandmesh_local.stack import logs, users
from sandmesh_local.stack.inputs import Inputs
from sandmesh_local.stack.layout import private_folder
from sandmesh_local.stack.sockets import share_sockets

UID, OTHER_UID = SERVICE_UIDS[:2]


@pytest.fixture
def state(tmp_path):
    (tmp_path / "home/controller/uploads").mkdir(parents=True)
    for name in ("controller.db", "keys.json", "uploads/first"):
        (tmp_path / "home/controller" / name).write_text(name)
    return tmp_path / "home/controller"


@pytest.fixture
def precious(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/precious").write_text("precious")
    (tmp_path / "outside/precious").chmod(0o640)
    yield tmp_path / "outside/precious"
    status = (tmp_path / "outside/precious").stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (0, 0, 0o640)
    assert (tmp_path / "outside").stat().st_uid == 0


@pytest.fixture
def configure(tmp_path):
    with TemporaryDirectory() as run_folder:
        yield lambda **given: Settings(
            **{"home": tmp_path / "home", "run_folder": run_folder} | given
        )


def contents(folder: Path) -> dict[str, tuple[int, int, str]]:
    return {
        str(path.relative_to(folder)): (
            path.stat().st_uid,
            path.stat().st_mode & 0o777,
            path.read_text() if path.is_file() else "",
        )
        for path in (folder, *folder.rglob("*"))
    }


HANDED_OVER = {
    ".": (UID, 0o700, ""),
    "uploads": (UID, 0o700, ""),
    **{name: (UID, 0o600, name) for name in ("controller.db", "keys.json", "uploads/first")},
}


def test_a_hand_over_follows_no_link_and_opens_no_pipe(state, precious):
    (state / "to-a-file").symlink_to(precious)
    (state / "uploads/to-a-folder").symlink_to(precious.parent)
    os.mkfifo(state / "pipe")
    hand_over(state, UID)
    assert contents(state).items() > HANDED_OVER.items()


def test_a_hard_link_to_another_users_file_is_refused(state, precious):
    hand_over(state, OTHER_UID)
    (state / "loot").hardlink_to(precious)
    with pytest.raises(StartupError, match="loot is a hard link to another user's file"):
        hand_over(state, UID)


@pytest.mark.parametrize("steps", range(len(HANDED_OVER)))
def test_an_interrupted_hand_over_is_finished_and_spares_a_hard_linked_backup(
    state, tmp_path, monkeypatch, steps
):
    subprocess.run(["cp", "-al", state, tmp_path / "backup"], check=True)
    backup, chown, left = contents(tmp_path / "backup"), os.chown, iter(range(steps))

    def chown_until_interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        chown(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "chown", chown_until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            hand_over(state, UID)
    hand_over(state, UID)
    assert contents(state) == HANDED_OVER
    assert contents(tmp_path / "backup") == backup


def test_a_folder_of_any_depth_gets_one_line(state):
    (state / ("d/" * MAX_DEPTH)).mkdir(parents=True)
    with pytest.raises(StartupError, match="deeper than any folder"):
        hand_over(state, UID)


def test_stacks_whose_ids_would_meet_get_others_and_keep_them(configure, monkeypatch):
    monkeypatch.setattr(users, "_FIRST_UIDS", SERVICE_UIDS[:16:4])
    stacks = [configure(home=f"/stack-{number}") for number in range(4)]
    assert len({users.uid_of(stack, "gateway") for stack in stacks}) < len(stacks)
    claimed = []
    for stack in stacks * 2:
        users.claim_users(stack)
        claimed += [users.uid_of(stack, name) for name in users.UNPRIVILEGED]
    assert len(set(claimed)) == 12
    assert claimed[:12] == claimed[12:]


def test_no_setting_gives_a_vmm_a_services_id():
    def most(name: str) -> int:
        return next(m.le for m in Settings.model_fields[name].metadata if hasattr(m, "le"))

    assert most("vm_first_uid") + most("vm_uid_count") <= SERVICE_UIDS.start


def test_only_a_services_own_socket_is_shared(configure, precious):
    settings = configure()
    uid = users.uid_of(settings, "tokens")
    shared = socket_path(settings, callee=Service.TOKENS, caller=Service.GATEWAY)
    private = private_folder(settings, Service.TOKENS) / "run/rpc"
    elsewhere = settings.run_folder / "elsewhere"
    for folder in (shared.parent, private, elsewhere):
        folder.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(elsewhere / shared.name))
    os.chown(elsewhere / shared.name, uid, uid)

    (private / shared.name).symlink_to(elsewhere / shared.name)
    (private / "tokens-for-local.sock").hardlink_to(precious)
    share_sockets(settings, Service.TOKENS)
    private.rename(private.with_name("old"))
    private.symlink_to(elsewhere)
    share_sockets(settings, Service.TOKENS)
    assert list(shared.parent.iterdir()) == []

    private.unlink()
    elsewhere.rename(private)
    share_sockets(settings, Service.TOKENS)
    assert shared.stat().st_gid == users.uid_of(settings, "gateway")


def test_root_copies_no_file_that_a_service_could_have_chosen(configure, state, precious, tmp_path):
    hand_over(state, UID)
    (state / "planted").symlink_to(precious)
    (named := tmp_path / "named").symlink_to("home/controller/planted")
    settings = configure(controller_key_file=named, tokens_key_file=named)
    own = Inputs(settings, Service.CONTROLLER, {})
    own.copy_files()
    assert own.variables["SANDMESH_CONTROLLER_KEY_FILE"] == str(state / "planted")
    with pytest.raises(StartupError, match="another service can write in"):
        Inputs(settings, Service.TOKENS, {}).copy_files()
    assert not settings.run_dir.exists()


def test_a_service_gets_only_the_settings_that_it_declares(configure, tmp_path):
    (tmp_path / "root.pem").write_text("roots")
    settings = configure(
        database_url=f"postgresql://u:db-secret@/d?host={tmp_path}&sslrootcert={tmp_path}/root.pem",
        store_url="s3://bucket",
        store_access_key="store-secret",
        store_secret_key="store-secret",
        egress_deny="a.test:22,25, GET,POST b.test",
        template_registries="a.test:5000, http://b.test",
        audit_reads=False,
        trace_ratio=0.25,
    )
    inherited = {"PGPASSWORD": "db-secret", "SANDMESH_API_KEY": "store-secret"}
    gateway, tokens, controller = (Inputs(settings, n, inherited) for n in users.UNPRIVILEGED)
    assert "-secret" not in str(gateway.variables)
    assert "store-secret" not in str([tokens.variables, controller.variables])
    seen = load_settings(gateway.variables, file=False)
    assert (seen.audit_reads, seen.trace_ratio) == (False, 0.25)
    assert not seen.model_fields_set & {"store_url", "egress_deny", "template_registries"}
    seen = load_settings(controller.variables, file=False)
    assert seen.template_registries == ("a.test:5000", "http://b.test")

    tokens.copy_files()
    assert tokens.variables["PGPASSWORD"] == "db-secret"
    assert tokens.variables["SANDMESH_DATABASE_URL"].endswith(f"=/copy-of{tmp_path}/root.pem")
    assert str(tmp_path) in tokens.folders
    [copy] = private_folder(settings, Service.TOKENS).rglob("root.pem")
    assert (copy.read_text(), copy.stat().st_uid) == ("roots", users.uid_of(settings, "tokens"))


@pytest.mark.parametrize("line", ["[" * 50_000, r'{"event": "\ud800"}'], ids=["deep", "surrogate"])
def test_no_line_in_a_services_log_can_end_the_supervisor(tmp_path, line):
    (tmp_path / "log").write_text(line)
    assert logs.last_message(tmp_path / "log", 0).encode()


_ON_A_FULL_DISK = f"""
import asyncio, sys
from pathlib import Path
from sandmesh_common.confinement.view import Confinement, confine
from sandmesh_common.database.sqlite import open_sqlite
from sandmesh_common.errors import ServiceError
from sandmesh_tokens.db.schema import MIGRATIONS

def opened():
    return open_sqlite(Path("/state/test.db"), MIGRATIONS)

def run(database, statement, **options):
    return database.write(lambda sql: sql.exec_driver_sql(statement), **options)

def wait_for_filler():
    print("fill", flush=True)
    input()

async def while_open():
    async with opened() as database:
        await run(database, "CREATE TABLE rows (data)")
        wait_for_filler()
        try:
            while True:
                await run(database, "INSERT INTO rows VALUES (randomblob(100000))")
        except ServiceError as error:
            print(error.reason.name)
        urgent = "INSERT INTO rows VALUES (randomblob(1000000))"
        await run(database, urgent, allow_on_full_disk=True)

async def while_closed():
    async with opened() as database:
        await run(database, "CREATE TABLE rows (data)")
    wait_for_filler()
    for _ in range(3):
        async with opened() as database:
            urgent = "INSERT INTO rows VALUES (randomblob(100000))"
            await run(database, urgent, allow_on_full_disk=True)
            count = "SELECT count(*) FROM rows"
            print(await database.read(lambda sql: sql.exec_driver_sql(count).scalar()))

confine(Confinement(uid={UID}, writable={{"/state": sys.argv[1]}}))
asyncio.run(globals()[sys.argv[2]]())
"""


@pytest.mark.parametrize(
    ("when", "printed"), [("while_open", ["DISK_FULL"]), ("while_closed", ["1", "2", "3"])]
)
def test_an_urgent_write_works_after_root_has_filled_even_its_own_share_of_the_disk(
    tmp_path, when, printed
):
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m", "25", image, "128M"], check=True)
    with ExitStack() as undo:
        undo.callback(image.unlink)
        subprocess.run(["mount", "-o", "loop", image, disk], check=True)
        undo.callback(subprocess.run, ["umount", disk], check=True)
        hand_over(disk, UID)
        command = [sys.executable, "-c", _ON_A_FULL_DISK, disk, when]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        service = undo.enter_context(subprocess.Popen(command, **pipes))
        assert service.stdout.readline() == "fill\n"
        assert subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=64k"]).returncode
        assert service.communicate("full\n")[0].split() == printed
        assert service.returncode == 0
