"""A real stack whose code, home, keys and certificates are all where only root can read."""

import json
import os
import shutil
import sqlite3
import ssl
import subprocess
import sys
import urllib.request
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sandmesh_checks.harness.stack import HOMES, Stack, start_stack
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common import pki
from sandmesh_common.keyring import Keys
from sandmesh_local.stack.users import UNPRIVILEGED
from tests.local.commands import user_of
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow
SECRETS = {"oidc": "secret-of-the-provider", "shell": "secret-of-the-shell"}


@pytest.fixture(scope="module")
def closed():
    with TemporaryDirectory(prefix="sandmesh-test-", dir=HOMES) as name:
        folder = Path(name)
        for service in ("common", *UNPRIVILEGED):
            package = f"sandmesh_{service}"
            shutil.copytree(ROOT / "services" / service / package, folder / "code" / package)
        pki.issue_public(folder / "pki", ["localhost"])
        Keys.generate().write(folder / "controller.json")
        subprocess.run(["chmod", "-R", "go-rwx", folder], check=True)
        yield folder


@pytest.fixture(scope="module")
def stack(closed):
    (closed / "sandmesh.toml").write_text(
        f"""
        public_tls_folder = "pki/public"
        controller_key_file = "controller.json"
        metrics_listen = "127.0.0.1:900"
        otlp_endpoint = "http://127.0.0.1:9"
        pool_size = 0
        [oidc]
        issuer = "https://login.test"
        client_id = "sandmesh"
        client_secret = "{SECRETS["oidc"]}"
        ca = "pki/public/tls.crt"
        """
    )
    env = {
        "SANDMESH_CONFIG": str(closed / "sandmesh.toml"),
        "PYTHONPATH": str(closed / "code"),
        "AWS_SECRET_ACCESS_KEY": SECRETS["shell"],
    }
    with start_stack(env, parent=closed) as running:
        yield running


def call(stack, path, body=None, token=""):
    data = None if body is None else json.dumps(body).encode()
    headers = {"authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(stack.url + path, data, headers)
    with urllib.request.urlopen(request, context=ssl._create_unverified_context()) as answer:
        return json.load(answer)


def log_in(stack) -> str:
    return call(stack, "/v1/tokens:exchange", {"apiKey": stack.api_key})["accessToken"]


def job(stack, service, *arguments):
    command = [sys.executable, "-m", f"sandmesh_{service}", *map(str, arguments)]
    return subprocess.run(command, env=stack.env, capture_output=True, text=True, timeout=120)


def owners(folder: Path) -> set[int]:
    return {path.lstat().st_uid for path in (folder, *folder.rglob("*"))}


def test_it_runs_without_opening_any_folder_and_keeps_a_port_below_1024(stack, closed):
    assert call(stack, "/v1/workers", token=log_in(stack))["workers"]
    for number, name in enumerate(UNPRIVILEGED):
        assert user_of(stack.pid(name))
        with urllib.request.urlopen(f"http://127.0.0.1:{900 + number}/metrics") as answer:
            assert b"process_open_fds" in answer.read()
    given = [closed, stack.home, *closed.glob("code/**/*"), *closed.glob("pki/**/*")]
    kept = [path.stat() for path in given if "__pycache__" not in path.parts]
    assert {(status.st_uid, status.st_mode & 0o077) for status in kept} == {(0, 0)}


def test_a_secret_goes_only_to_the_service_that_uses_it(stack, closed):
    secrets = {name: secret.encode() for name, secret in SECRETS.items()} | {
        "tls": (closed / "pki/public/tls.key").read_bytes(),
        "sealing": (closed / "controller.json").read_bytes(),
    }
    for name, expected in {"gateway": "tls", "tokens": "oidc", "controller": "sealing"}.items():
        process = Path(f"/proc/{stack.pid(name)}")
        files = [process / "environ", *filter(Path.is_file, (process / "root/copy-of").rglob("*"))]
        given = b"".join(file.read_bytes() for file in files)
        assert [kind for kind, secret in secrets.items() if secret in given] == [expected]
        assert not (process / "root" / closed.relative_to("/") / "sandmesh.toml").exists()


def test_a_renewed_certificate_is_served(stack, closed):
    address = "127.0.0.1", int(stack.url.rpartition(":")[2])
    before = ssl.get_server_certificate(address)
    pki.issue_public(closed / "pki", ["localhost"])
    wait_until(lambda: ssl.get_server_certificate(address) != before, "the new certificate")


def test_root_rotates_keys_and_backs_up_while_the_services_run(stack, closed):
    files = {"controller": closed / "controller.json", "tokens": stack.home / "tokens/keys.json"}
    for service, file in files.items():
        for arguments in (["--keys", "add", file], ["--keys", "promote", file], ["--reseal"]):
            result = job(stack, service, *arguments)
            assert result.returncode == 0, result.stderr
        assert "resealed 0" not in result.stdout
        wait_until(lambda: '"current": 2' in stack.log(service), "the new key")  # noqa: B023
        with (
            closing(sqlite3.connect(stack.home / service / f"{service}.db")) as live,
            closing(sqlite3.connect(closed / f"{service}.backup")) as backup,
        ):
            live.backup(backup)
        assert owners(stack.home / service) == {user_of(stack.pid(service))}
    assert files["controller"].stat().st_uid == 0
    assert log_in(stack)


def test_root_migrates_and_resets_the_password_from_a_file_of_its_own(stack, closed):
    (closed / "password").write_text("a password that root chose")
    for command in (["migrate"], ["bootstrap", "--reset", f"--password-file={closed}/password"]):
        result = stack.cli(*command)
        assert result.returncode == 0, result.stderr
    login = {"project": "default", "username": "admin", "password": "a password that root chose"}
    assert call(stack, "/v1/tokens:login", login)["accessToken"]
    assert owners(stack.home / "tokens") == {user_of(stack.pid("tokens"))}


def test_roots_commands_follow_no_link_that_a_service_has_left(stack, closed):
    precious, link = closed / "controller.json", stack.home / "tokens/planted.json"
    link.symlink_to(precious)
    try:
        result = job(stack, "tokens", "--keys", "retire", link)
        assert (result.returncode, link.is_symlink()) == (78, True), result.stderr
    finally:
        link.unlink()
    refused = stack.cli("serve", "tokens", env={"SANDMESH_METRICS_LISTEN": "127.0.0.1:910"})
    assert "root does not open its database" in refused.stderr


def test_a_home_that_was_moved_and_restored_by_root_opens_whole(stack, closed):
    secret = {"name": "kept", "value": "text", "hosts": ["example.com"]}
    call(stack, "/v1/secrets", secret, log_in(stack))
    stack.down()
    moved = Stack(closed / "moved", stack.env | {"SANDMESH_HOME": str(closed / "moved")})
    subprocess.run(["cp", "-al", stack.home, moved.home], check=True)
    os.unlink(restored := moved.home / "controller/controller.db")
    shutil.copyfile(stack.home / "controller/controller.db", restored)
    before = owners(stack.home / "tokens")
    try:
        moved.up()
        listed = call(moved, "/v1/secrets", token=log_in(moved))["secrets"]
        assert [secret["name"] for secret in listed] == ["kept"]
        assert owners(moved.home / "tokens") == {user_of(moved.pid("tokens"))} != before
        assert owners(stack.home / "tokens") == before
    finally:
        moved.down("--force")
