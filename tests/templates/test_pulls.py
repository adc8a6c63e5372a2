"""What a pull asks of a real registry and of its mirrors, and how it finds them."""

import asyncio
import base64
import contextlib
import itertools

import dns.message
import dns.rrset
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sandmesh.v1.templates_pb2 import BuildStep
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_common.settings import load_settings
from sandmesh_worker.templates import importing
from sandmesh_worker.templates.build_env import BuildEnv, InUse
from sandmesh_worker.templates.cache import Cache
from sandmesh_worker.templates.log import BuildLog
from sandmesh_worker.templates.manifest_head import ManifestHead
from sandmesh_worker.templates.registry_proxy import open_proxy
from tests.templates.images import Image, digest_of, entry, tar_of
from tests.templates.registry import ADDRESS, LOGIN, PORT
from tests.worker.fake_host import FakeHost

IMAGE = Image([tar_of([entry("file", "content")])])
DIGEST = digest_of(IMAGE.manifest)


@pytest.fixture
async def pull(tmp_path):
    """Imports an image as a build does, on a worker with no VMs. Every call shares one cache."""
    host, cache, names = FakeHost(tmp_path), Cache(tmp_path / "cache"), itertools.count()
    await host.start_worker()

    async def run(reference, *, logins=(ADDRESS,), listed=(ADDRESS,), **settings):
        (folder := tmp_path / f"build-{next(names)}").mkdir()
        spec = {
            "resources": {"vcpus": 1, "memory_mib": 512, "disk_mib": 64},
            "registry_logins": [
                {"registry": each, "username": LOGIN[0], "password": LOGIN[1]} for each in logins
            ],
        }
        settings["template_registries"] = tuple(f"http://{each}" for each in listed)
        build = BuildEnv(
            host.settings.model_copy(update=settings),
            host.worker,
            cache,
            RunBuildRequest(project_id="prj_a", spec=spec),
            folder,
            BuildLog(tmp_path / "log"),
            InUse(),
        )
        await importing.from_registry(build, reference, step := BuildStep())
        return step

    yield run
    await host.stop_worker()


@contextlib.asynccontextmanager
async def fake_registry(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"127.0.0.1:{server.port}"


async def test_a_cached_image_costs_no_pull_and_a_moved_tag_is_noticed(registry, pull):
    reference = registry.push("counted", "1", IMAGE)
    first, again = await pull(reference), await pull(reference)
    assert (first.ran, again.ran, again.digest) == (True, False, DIGEST)
    pulls = [each for each in registry.requests() if each.startswith("GET /v2/counted/manifests/")]
    assert len(pulls) == 1

    with pytest.raises(ServiceError, match="authentication required"):
        await pull(reference, logins=())
    registry.push("counted", "1", moved := Image([tar_of([entry("file", "moved")])]))
    assert (await pull(reference)).digest == digest_of(moved.manifest)


async def test_a_registry_that_only_claims_a_cached_digest_does_not_get_its_image(registry, pull):
    async def claim(request):
        found = request.method == "HEAD" or request.path == "/v2/"
        return web.Response(status=200 if found else 404, headers={"Docker-Content-Digest": DIGEST})

    await pull(registry.push("private", "1", IMAGE))
    async with fake_registry(claim) as address:
        with pytest.raises(ServiceError) as caught:
            await pull(f"{address}/private:1", listed=[address])
    assert caught.value.reason is Reason.PULL_FAILED


async def test_head_trades_its_login_for_a_token_as_docker_hub_asks():
    login = base64.b64encode(b"me:secret").decode()

    async def hub(request):
        given = request.headers.get("Authorization")
        if request.path == "/token":
            wanted = {"service": "hub", "scope": "repository:team/app:pull"}
            assert (dict(request.query), given) == (wanted, f"Basic {login}")
            return web.json_response({"token": "granted"})
        if given == "Bearer granted":
            return web.Response(headers={"Docker-Content-Digest": DIGEST})
        challenge = f'Bearer realm="http://{request.host}/token",service="hub"'
        return web.Response(status=401, headers={"WWW-Authenticate": challenge})

    async with fake_registry(hub) as address:
        for listed, expected in (([f"http://{address}"], DIGEST), ([], None)):
            async with open_proxy(listed, (), ()) as proxy:
                head = ManifestHead(proxy, parse_reference(f"{address}/team/app"), True, login, b"")
                assert await head.digest() == expected


async def test_a_mirror_serves_docker_hubs_images_under_its_path(registry, pull):
    registry.push("hub/library/python", "3.12", IMAGE)
    step = await pull("python:3.12", listed=(), template_mirrors=(f"http://{ADDRESS}/hub",))
    assert step.digest == DIGEST


async def test_a_failing_mirror_is_passed_over_and_never_sees_the_origins_login(
    registry, pull, tmp_path
):
    seen = []

    async def ask_for_a_login(request):
        seen.append(request.headers.get("Authorization", ""))
        return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="mirror"'})

    async with fake_registry(ask_for_a_login) as address:
        mirrors = (f"{ADDRESS}=http://{address}",)
        step = await pull(registry.push("mirrored", "1", IMAGE), template_mirrors=mirrors)
    assert (step.digest, bool(seen)) == (DIGEST, True)
    assert LOGIN[1].encode() not in [base64.b64decode(each[6:]).split(b":")[-1] for each in seen]
    assert f"passing over a mirror: cannot pull {address}" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("bad", ["me:secret@mirror.test", "mirror", "a b=mirror.test/UP PER"])
def test_a_bad_mirror_is_refused_at_the_start(bad):
    with pytest.raises(StartupError, match="a mirror is"):
        load_settings({"SANDMESH_TEMPLATE_MIRRORS": bad}, file=False)


class _Resolver(asyncio.DatagramProtocol):
    """Gives every name a loopback address where nothing listens, and then the registry's."""

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, sender):
        answer = dns.message.make_response(query := dns.message.from_wire(data))
        name = query.question[0].name
        answer.answer.append(dns.rrset.from_text(name, 1, "IN", "A", "127.0.0.9", "127.0.0.1"))
        self.transport.sendto(answer.to_wire(want_shuffle=False), sender)


async def test_a_pull_asks_the_operators_resolver_and_tries_every_address(registry, pull):
    registry.push("resolved", "1", IMAGE)
    loop, name = asyncio.get_running_loop(), f"registry.test:{PORT}"
    server, _ = await loop.create_datagram_endpoint(_Resolver, ("127.0.0.1", 0))
    options = {
        "logins": [name],
        "egress_dns": (f"127.0.0.1:{server.get_extra_info('sockname')[1]}",),
    }
    with contextlib.closing(server):
        assert (await pull(f"{name}/resolved:1", listed=[name], **options)).digest == DIGEST
        with pytest.raises(ServiceError, match="not a public address"):
            await pull(f"{name}/resolved:1", **options)
        with pytest.raises(ServiceError, match="the operator denies"):
            await pull(f"{name}/resolved:1", listed=[name], egress_deny=("127.0.0.1",), **options)
