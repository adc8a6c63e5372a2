"""Fetching and unpacking, with the real tools and no VM."""

import asyncio
import base64
import gzip
import http.server
import json
import os
import subprocess
import tarfile
import threading

import pytest
import zstandard

from sandmesh.v1.templates_pb2 import RegistryLogin
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings import load_settings
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.templates import fetching, unpacking
from sandmesh_worker.templates.build import view_of
from sandmesh_worker.templates.tars import Budget
from tests.templates.images import Image, digest_of, entry, folder, link, tar_of
from tests.templates.registry import ADDRESS, LOGIN, PORT, serve_registry

LISTED = f"http://{ADDRESS}"
RAW_SOCKETS = "\x01\0\0\x02\0\x20" + "\0" * 14


def budget():
    return Budget(8 << 20, 1000)


async def import_archive(upload, tmp_path):
    (job := tmp_path / "job").mkdir()
    await fetching.copy_archive(await fetching.check_archive(upload, job, budget()), job, budget())
    return await unpacking.unpack(job, tmp_path / "disk", budget()), job / "tree"


def as_layout(image, tmp_path):
    with tarfile.open(tmp_path / "upload", "w:gz") as tar:
        tar.add(image.write_layout(tmp_path / "layout"), ".")
    return tmp_path / "upload"


def as_saved(image, tmp_path):
    return image.write_docker_archive(tmp_path / "upload")


async def pull(reference, folder, *, listed=LISTED, login=LOGIN, deny="", ca=""):
    variables = {"SANDMESH_TEMPLATE_REGISTRIES": listed, "SANDMESH_EGRESS_DENY": deny}
    variables["SANDMESH_EGRESS_EXTRA_CA"] = str(ca)
    settings = load_settings(variables, file=False)
    parsed = parse_reference(reference)
    logins = [RegistryLogin(registry=parsed.registry, username=login[0], password=login[1])]
    async with fetching.pulling(
        settings, parsed, logins * bool(login[0]), folder, budget()
    ) as image:
        await image.copy(digest := await image.resolve())
    return digest


@pytest.mark.parametrize("pack", [as_layout, as_saved])
async def test_an_archive_keeps_owners_modes_links_and_removals(pack, tmp_path):
    first = [
        folder("dev"),
        entry("dev/null", kind=tarfile.CHRTYPE),
        entry("bin/su", "program", mode=0o4755),
        link("bin/same", "bin/su", tarfile.LNKTYPE),
        link("bin/absolute", "/etc/passwd"),
        entry("home/mine", uid=1234, gid=99, mode=0o600),
        entry("bin/ping", pax_headers={"SCHILY.xattr.security.capability": RAW_SOCKETS}),
        entry("run/pipe", kind=tarfile.FIFOTYPE),
        entry("gone/file"),
    ]
    config = {"User": "1234", "WorkingDir": "/new/folder", "Env": ["A=b=c"], "Cmd": ["run"]}
    image = Image([tar_of(first), tar_of([entry(".wh.gone")])], config)

    defaults, tree = await import_archive(pack(image, tmp_path), tmp_path)

    assert (defaults.user, defaults.cwd, defaults.cmd) == ("1234", "/new/folder", ("run",))
    assert defaults.env["A"] == "b=c"
    assert (tree / "bin/su").stat().st_mode & 0o7777 == 0o4755
    assert (tree / "bin/same").samefile(tree / "bin/su")
    assert (tree / "home/mine").stat().st_uid == 1234
    assert os.getxattr(tree / "bin/ping", "security.capability") == RAW_SOCKETS.encode()
    assert (tree / "new/folder").is_dir()
    assert not (tree / "gone").exists()
    assert not (tree / "dev/null").exists()
    subprocess.run(["e2fsck", "-fn", tmp_path / "disk"], check=True, capture_output=True)


async def test_device_nodes_are_left_out_and_still_replace_what_was_there(tmp_path):
    devices = [
        entry("dev/agpgart", kind=tarfile.CHRTYPE, devmajor=10, devminor=175),
        link("dev/same", "dev/agpgart", tarfile.LNKTYPE),
        entry("lib/udev/devices/loop0", kind=tarfile.BLKTYPE, devmajor=7),
        entry("dev/replaced", kind=tarfile.CHRTYPE),
        entry("dev/pipe", kind=tarfile.FIFOTYPE),
    ]
    image = Image([tar_of([entry("dev/replaced")]), tar_of(devices)])
    _, tree = await import_archive(as_saved(image, tmp_path), tmp_path)
    assert [path.name for path in tree.rglob("*") if not path.is_dir()] == ["pipe"]


async def test_an_images_volumes_health_check_signal_and_triggers_are_recorded(tmp_path):
    check = {"Test": ["CMD", "true"], "Interval": 1_500_000_000, "Retries": 2}
    config = {"Volumes": {"/a": {}}, "Healthcheck": check, "StopSignal": "9", "OnBuild": ["RUN a"]}
    image = Image([tar_of([entry("file")])], config, architecture="x86_64")
    defaults, _ = await import_archive(as_saved(image, tmp_path), tmp_path)
    shown = view_of(Template.decode(defaults.encode()), 0)
    assert (shown.volumes, shown.stop_signal, shown.on_build) == (["/a"], "9", ["RUN a"])
    assert (shown.health_check.test, shown.health_check.retries) == (["CMD", "true"], 2)
    assert shown.health_check.interval.ToMilliseconds() == 1500


def hostile_layers(outside):
    climb = "../" * 12 + str(outside).lstrip("/")
    return {
        "leads out of the tree": [
            [entry(f"{climb}/planted")],
            [link("up", climb)],
            [link("hard", f"{climb}/kept", tarfile.LNKTYPE)],
        ],
        "reached through the link": [[link("out", str(outside)), entry("out/planted")]],
        "more than 8 MiB": [[entry("bomb", bytes(9 << 20))]],
        "more than 1000 files": [[entry(str(number)) for number in range(1001)]],
        "folders deep": [[entry("a/" * 200 + "file")]],
        "oversized header": [[entry("file", pax_headers={"comment": "x" * (1 << 20)})]],
        "root is not a folder": [[link(".", str(outside))]],
    }


async def test_a_hostile_layer_is_refused_and_touches_nothing(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    cases = [(why, layer) for why, layers in hostile_layers(outside).items() for layer in layers]
    for number, (why, layer) in enumerate(cases):
        (case := tmp_path / str(number)).mkdir()
        with pytest.raises(ValueError, match=f"in layer 1, .*{why}"):
            await import_archive(as_layout(Image([tar_of(layer)]), case), case)
    assert [path.name for path in outside.iterdir()] == ["kept"]
    assert (outside / "kept").stat().st_nlink == 1


async def test_a_link_from_an_earlier_layer_stays_inside_the_image(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    layers = [tar_of([link("out", str(outside))]), tar_of([entry("out/planted")])]
    _, tree = await import_archive(as_saved(Image(layers), tmp_path), tmp_path)
    assert not list(outside.iterdir())
    assert (tree / str(outside).lstrip("/") / "planted").exists()


async def test_another_architecture_is_refused(tmp_path):
    image = Image([tar_of([entry("file")])], architecture="arm64")
    with pytest.raises(ValueError, match="'linux/arm64', and sandboxes are linux/amd64"):
        await import_archive(as_saved(image, tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"not a tar" * 100, "not a tar"),
        (gzip.compress(tar_of([entry("manifest.json", "x" * 9000)]))[:-20], "damaged"),
        (zstandard.compress(tar_of([entry("file")])), "neither a `docker save` archive"),
        (tar_of([entry("../manifest.json")]), "leads out of the tree"),
    ],
    ids=["garbage", "cut", "other", "traversal"],
)
async def test_a_bad_archive_is_refused(content, why, tmp_path):
    (tmp_path / "upload").write_bytes(content)
    with pytest.raises(ValueError, match=why):
        await import_archive(tmp_path / "upload", tmp_path)


async def test_a_pull_logs_in_and_gives_the_manifests_digest(registry, tmp_path):
    image = Image([tar_of([entry("file", "content")])])
    assert await pull(registry.push("small", "1", image), tmp_path) == digest_of(image.manifest)
    await unpacking.unpack(tmp_path, tmp_path / "disk", budget())
    assert (tmp_path / "tree/file").read_text() == "content"


async def test_a_corrupt_blob_is_refused(registry, tmp_path):
    image = Image([tar_of([entry("file", "to be damaged")])])
    reference = registry.push("corrupt", "1", image)
    registry.stored(image.blobs[1]).write_bytes(image.blobs[1][:-1] + b"!")
    with pytest.raises(ServiceError, match=r"(?i)digest did not match"):
        await pull(reference, tmp_path)


async def test_neither_a_wrong_password_nor_the_hosts_login_pulls(registry, tmp_path, monkeypatch):
    auth = base64.b64encode(":".join(LOGIN).encode()).decode()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {ADDRESS: {"auth": auth}}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "config.json"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for login in (("builder", "a-wrong-password"), ("", "")):
        with pytest.raises(ServiceError, match="authentication required") as caught:
            await pull(registry.busybox, tmp_path, login=login)
        assert caught.value.reason is Reason.PULL_FAILED
        assert "a-wrong-password" not in caught.value.message


@pytest.fixture
def serve():
    """Starts servers on loopback, each of which redirects, and records what it is asked."""
    servers = []

    def start(location=""):
        class Redirecting(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200 if self.path == "/v2/" else 307)
                self.send_header("Location", location)
                self.end_headers()

            def setup(self):
                server.connections += 1
                super().setup()

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Redirecting)
        server.connections = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


# Go dials the first two itself, and sends the last, which also means loopback, through the proxy.
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1"])
async def test_an_unlisted_address_is_reached_neither_directly_nor_by_redirect(
    host, serve, tmp_path
):
    private = serve()
    with pytest.raises(ServiceError, match="not a public address"):
        await pull(f"{host}:{private.server_port}/image", tmp_path)
    listed = serve(f"http://{host}:{private.server_port}/secret")
    address = f"127.0.0.1:{listed.server_port}"
    with pytest.raises(ServiceError, match=r"not a public address|connection refused"):
        await pull(f"{address}/image", tmp_path, listed=f"http://{address}")
    assert listed.connections > 0
    assert private.connections == 0


async def test_the_operators_deny_list_binds_pulls(registry, tmp_path):
    with pytest.raises(ServiceError, match=r"the operator denies registry\.denied\.test:443"):
        await pull("registry.denied.test/image", tmp_path, deny="*.denied.test")
    with pytest.raises(ServiceError, match="the operator denies"):
        await pull(registry.busybox, tmp_path, deny="127.0.0.0/8")


async def test_a_listed_name_is_reached_through_the_proxy(registry, tmp_path):
    address = ADDRESS.replace("127.0.0.1", "127.1")
    reference = registry.busybox.replace(ADDRESS, address)
    assert await asyncio.wait_for(pull(reference, tmp_path, listed=f"http://{address}"), 120)


async def test_a_registrys_certificate_is_verified(registry, tmp_path):
    key, certificate, address = tmp_path / "key", tmp_path / "certificate", f"127.1:{PORT + 1}"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ("-addext", "subjectAltName=DNS:127.1", "-keyout", key, "-out", certificate)
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    reference = registry.busybox.replace(ADDRESS, address)
    tls = {"certificate": str(certificate), "key": str(key)}
    with serve_registry(registry.folder, PORT + 1, tls=tls):
        with pytest.raises(ServiceError, match="unknown authority"):
            await pull(reference, tmp_path, listed=address)
        (saved := tmp_path / "saved").write_text(certificate.read_text(), "utf-8-sig")
        assert await pull(reference, tmp_path, listed=address, ca=saved)
    with pytest.raises(ServiceError, match="HTTP response to HTTPS client"):
        await pull(registry.busybox, tmp_path, listed=ADDRESS)


async def test_folders_that_a_layer_only_implies_are_open_to_every_user(tmp_path):
    upload = as_layout(Image([tar_of([entry("usr/local/tool")])]), tmp_path)
    earlier = os.umask(0o077)
    try:
        _, tree = await import_archive(upload, tmp_path)
    finally:
        os.umask(earlier)

    assert {(tree / name).stat().st_mode & 0o777 for name in ("", "usr", "usr/local")} == {0o755}


async def test_a_plain_registry_is_not_blamed_for_having_no_https_port(registry, tmp_path):
    reference = registry.busybox.replace(ADDRESS, "127.0.0.1")
    with (
        serve_registry(registry.folder, 80),
        pytest.raises(ServiceError, match="authentication required"),
    ):
        await pull(reference, tmp_path, listed="http://127.0.0.1", login=("builder", "wrong"))
