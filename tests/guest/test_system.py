"""The system that commands find, and its survival of what they do to it."""

import shlex
from dataclasses import replace

import pytest

from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_checks.harness.waiting import async_wait_until
from tests.guest.boxes import make_certificate

pytestmark = pytest.mark.asyncio(loop_scope="session")

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


async def test_base_has_its_tools_and_nothing_of_the_build_host(box):
    await box.text("which python pip node npm bash git curl ip ps adduser jq make rg ssh wget")
    assert await box.text(["sudo", "id", "-u"]) == "0"
    assert await box.text(["cat", "/etc/resolv.conf"]) == "nameserver 192.0.0.1"
    assert "mmdebstrap" not in await box.text("ls /etc/apt/apt.conf.d /etc/dpkg/dpkg.cfg.d")
    assert await box.text(["ls", "/usr/local/share/ca-certificates"]) == "sandmesh.crt"


async def test_the_network_is_set_up_without_ipv6(box):
    addresses = (await box.text(["ip", "-brief", "address", "show", "eth0"])).split()
    assert addresses[2:] == ["192.0.0.2/30"]
    assert "default via 192.0.0.1" in await box.text(["ip", "route"])
    assert await box.text("getent ahostsv4 $(hostname) localhost")


async def test_the_root_is_real(box):
    assert await box.text("unshare --user --map-root-user --mount id -u") == "0"
    rename = "rename '/usr/share/doc', '/usr/share/moved' or die $!"
    await box.text(["perl", "-e", rename], user="root")
    assert await box.text(["bash", "-c", "cat <(echo hi) > /dev/shm/a; cat /dev/shm/a"]) == "hi"


async def test_clients_trust_the_deployments_ca(box, template):
    pem = (template.identity.ca_certificate + template.ca_key).decode()
    serve = "openssl s_server -cert /tmp/pem -accept 127.0.0.1:443 -www"
    server = await box.start(f'echo "$PEM" > /tmp/pem; {serve}', env={"PEM": pem})
    await box.expect(server, b"ACCEPT")
    url = "https://localhost/"
    python = (
        "import socket, ssl; ssl.create_default_context().wrap_socket("
        "socket.create_connection(('localhost', 443)), server_hostname='localhost')"
    )
    node = "require('tls').connect(443, 'localhost', () => process.exit())"
    await box.text(["env", "-i", "curl", "-sS", url])
    await box.text(f"python -c {shlex.quote(python)}")
    await box.text(["sudo", "node", "-e", node])
    await box.guest.kill(server)


async def test_a_new_ca_takes_the_place_of_the_old(box):
    new, _ = make_certificate()
    await box.guest.prepare(replace(box.identity, ca_certificate=new))
    bundle = (await box.run(["cat", BUNDLE])).stdout
    await box.guest.prepare(box.identity)
    assert new in bundle
    assert box.identity.ca_certificate not in bundle
    assert bundle.count(b"BEGIN CERTIFICATE") > 50


async def test_memory_exhaustion_is_reported_as_such(box):
    result = await box.run("tail /dev/zero; exit $?")
    assert result.outcome.kind == Outcome.KIND_OUT_OF_MEMORY
    assert (await box.run("kill -9 $$")).outcome.kind == Outcome.KIND_SIGNALED


async def test_a_fork_bomb_leaves_room_for_other_commands_and_can_be_killed(box):
    script = "$| = 1; while (1) { defined fork or print 'full' and sleep 600 }"
    bomb = await box.start(["perl", "-e", script], user="root")
    await box.expect(bomb, b"full")
    assert await box.text(["echo", "hi"]) == "hi"
    await box.guest.kill(bomb)
    assert (await box.collect(bomb)).outcome.signal == 9

    async def gone():
        return (await box.run(["pgrep", "perl"])).exit_code == 1

    await async_wait_until(gone)


async def test_root_cannot_kill_the_agent(box):
    await box.run("kill -9 -1; kill -9 1; kill -STOP 1; kill -INT 1", user="root")
    assert await box.text(["echo", "hi"]) == "hi"
