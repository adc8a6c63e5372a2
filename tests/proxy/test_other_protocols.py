"""Real SSH and PostgreSQL sessions by name. The SSH server is Dropbear, which starts no daemon."""

import shlex
import subprocess

import pytest

from sandmesh_checks.harness.internet.layout import SPEAKER
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_worker.network.slots import GUEST_GATEWAY
from tests.support.postgres import start_postgres
from tests.support.programs import program

PORT = 2222


def with_file(source, target: str, *command: object) -> list[str]:
    """A command that alone finds `source` at `target`."""
    script = f'mount --bind {shlex.quote(str(source))} {target} && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *map(str, command)]


@pytest.fixture
def key(internet, tmp_path):
    """Opens an account on a server at db.test."""
    key, host_key, accounts = (tmp_path / name for name in ("key", "host_key", "passwd"))
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    subprocess.run(["dropbearkey", "-t", "ed25519", "-f", host_key], check=True)
    (tmp_path / ".ssh").mkdir(mode=0o700)
    key.with_suffix(".pub").rename(tmp_path / ".ssh/authorized_keys")
    accounts.write_text(f"root:x:0:0::{tmp_path}:/bin/sh\n")
    options = ["-FEsjk", "-r", host_key, "-P", tmp_path / "pid", "-p", f"{SPEAKER}:{PORT}"]
    command = with_file(accounts, "/etc/passwd", "/usr/sbin/dropbear", *options)
    with subprocess.Popen([*internet.enter, *command]) as server:
        try:
            listening = [*internet.enter, "ss", "-Hlt", f"sport = {PORT}"]
            wait_until(lambda: subprocess.check_output(listening), "the SSH server")
            yield key
        finally:
            server.kill()


@pytest.fixture
def resolver(tmp_path):
    (tmp_path / "resolv.conf").write_text(f"nameserver {GUEST_GATEWAY}\n")
    return tmp_path / "resolv.conf"


def test_postgresql_works_by_name_and_only_with_its_port(visit, internet, resolver):
    with start_postgres(SPEAKER, internet.enter[1].removeprefix("--net=")) as server:
        url = server.new_database().replace(SPEAKER, "db.test")
        command = with_file(
            resolver, "/etc/resolv.conf", program("psql"), url, "-Atc", "SELECT 6*7"
        )
        guest = visit("db.test")

        def query() -> subprocess.CompletedProcess:
            with guest.guest.namespace.entered():
                return subprocess.run(command, capture_output=True, timeout=60)

        assert b"Connection refused" in query().stderr
        guest.set_policy(f"db.test:{server.port}")
        assert query().stdout == b"42\n"


def test_ssh_works_by_name_and_only_with_its_port(visit, internet, key, resolver, tmp_path):
    options = ["-F", "none", "-i", key, "-p", PORT, "-o", "BatchMode=yes"]
    options += ["-o", "StrictHostKeyChecking=no", "-o", f"UserKnownHostsFile={tmp_path}/known"]
    command = with_file(resolver, "/etc/resolv.conf", "ssh", *options, "root@db.test", "wc -c")
    guest = visit("db.test")

    def ssh() -> subprocess.CompletedProcess:
        with guest.guest.namespace.entered():
            return subprocess.run(command, input=bytes(1 << 20), capture_output=True, timeout=60)

    assert b"Connection refused" in ssh().stderr
    assert guest.denials() == [("db.test", PORT, "port_not_allowed")]
    assert internet.packets(SPEAKER) == 0
    guest.set_policy(f"db.test:{PORT}")
    session = ssh()
    assert (session.returncode, session.stdout) == (0, b"%d\n" % (1 << 20)), session.stderr
