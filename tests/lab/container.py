"""Docker in a guest. `test_firecracker.py` runs this in the lab."""

import pytest

from sandmesh_common.settings import load_settings
from sandmesh_guest.assets import BUILT_IN, find_template
from sandmesh_worker.guest import Identity
from tests.drivers.machines import open_host
from tests.guest.boxes import make_certificate, open_box

DOCKER = BUILT_IN["docker"]
SERVE = "exec /busybox httpd -f -h ${NODE_EXTRA_CA_CERTS%/*}"


def docker_disk():
    disk = find_template(load_settings().cache, DOCKER)
    assert disk, "the docker template is missing; run scripts/setup --templates"
    return disk.path


@pytest.mark.asyncio
async def test_a_container_has_the_ca_and_serves_its_port_after_a_restore():
    certificate, _ = make_certificate()
    network = ("192.0.0.2", 30, "192.0.0.1")
    identity = Identity("docker", "root", "/", DOCKER.env, *network, certificate)
    async with open_host() as host:
        # In the lab it is on another filesystem, from which a jail cannot link it.
        (disk := await host.copy(docker_disk())).chmod(0o444)
        machine = await host.boot(template_disk=disk, memory_mib=DOCKER.memory_mib)
        async with open_box(host, machine, identity) as box:
            await box.text(DOCKER.service)
            await box.text("tar -c -C /proc/1/fd/1000/ busybox | docker import - tiny")
            container = ["docker", "run", "--detach", "--publish=8080:80", "tiny", "/busybox"]
            await box.text([*container, "sh", "-c", SERVE])
            box.guest.paused()
            saved = await host.save(box.machine)
        async with open_box(host, await host.restore(saved), identity) as box:
            fetch = "curl -fsS --retry 8 --retry-all-errors localhost:8080/sandmesh.crt"
            assert await box.text(fetch) == certificate.decode().strip()
