"""Template builds through the E2B API of a real stack."""

import contextlib
import gzip
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_gateway.e2b.templates import scripts
from sandmesh_gateway.methods import Plane
from tests.e2b.leftovers import delete_uploads, deleting_what_is_built
from tests.e2b.sdk_process import VERSIONS, e2b_variables, run_program
from tests.e2b.wire import Key, send
from tests.frameworks.environment import Environment
from tests.gateway.api import Api, Tenant
from tests.support.debian_images import SLIM
from tests.support.programs import ROOT
from tests.templates.images import Image, entry, link, tar_of
from tests.templates.registry import LOGIN, serve_registry


@pytest.fixture(scope="module")
def api(stack):
    with contextlib.closing(Api(stack.url, stack.data_url)) as opened:
        yield opened


@pytest.fixture
def key(api, stack):
    return Key(api, stack.api_key)


@pytest.fixture(autouse=True)
def _leaves_nothing(stack, client):
    with deleting_what_is_built(stack, client):
        yield


def link_for(key, files_hash):
    status, answer = key.send("GET", f"/templates/app/files/{files_hash}")
    assert status == 201, answer
    return answer


def put(api, url, data):
    parts = urlsplit(url)
    assert url.startswith(api.urls[Plane.DATA])
    return send(api, Plane.DATA, "PUT", f"{parts.path}?{parts.query}", data, {})[0]


def copying(key, data, *arguments):
    files_hash = secrets.token_hex(32)
    assert put(key.api, link_for(key, files_hash)["url"], data) == 200
    return {"type": "COPY", "args": arguments, "filesHash": files_hash}


def build(key, name, *steps):
    status, reserved = key.send("POST", "/v3/templates", {"name": name, "memoryMB": 512})
    assert status == 202, reserved
    path = f"/templates/{reserved['templateID']}/builds/{reserved['buildID']}"
    status, answer = key.send("POST", f"/v2{path}", {"fromImage": "e2bdev/base", "steps": steps})
    assert status == 202, answer

    def ended():
        progress = key.send("GET", f"{path}/status")[1]
        return progress["status"] != "building" and progress

    return wait_until(ended, "the build to end", timeout=120)


@pytest.mark.slow
def test_a_build_copies_its_uploads_and_a_damaged_one_leaves_the_template_in_place(
    key, client, stack
):
    files = gzip.compress(tar_of([entry("src/a", "copied")]))
    first = copying(key, files, "src", "app", "", "0600")
    built = build(key, "app:v1", first, copying(key, tar_of([link("to", "app/a")]), "to", "."))
    assert built["status"] == "ready", built

    damaged = copying(key, files[:-20], "src", "/other")
    failed = build(key, "app:v1", first, damaged)
    assert (failed["status"], failed["reason"]["step"]) == ("error", "2")
    assert (
        f"step 2: the context is refused: in the upload {damaged['filesHash']}"
        in failed["logs"][-1]
    )
    assert not link_for(key, damaged["filesHash"])["present"]

    [tag] = key.send("GET", "/templates/app/tags")[1]
    assert (tag["tag"], tag["buildID"]) == ("v1", built["buildID"])
    with client.get(key.create(templateID=f"app:{tag['buildID']}").id) as box:
        assert (
            box.run("cat to; stat -c ' %U %a %n' $(readlink to)").text == "copied user 600 app/a\n"
        )
        box.delete()

    # They are native builds and names.
    newest, oldest = client.templates.builds("app")[:2]
    assert (newest.state, newest.failure.reason) == ("failed", "BUILD_FAILED")
    assert client.templates.get_build(oldest.id) == oldest
    assert stack.cli("template", "tag", "app:v1", "app").stdout == f"{oldest.digest}\n"
    assert [each.name for each in client.templates.list("app")] == ["app", "app:v1"]
    listed = stack.cli("template", "builds", "app").stdout.splitlines()
    assert listed[2].split()[:3] == [oldest.id, "app:v1", "succeeded"]


def test_an_uploads_url_is_good_for_those_files_once_and_while_its_key_stands(api, stack):
    tenant = Tenant(api, api.login("", stack.admin_name, stack.admin_password)["accessToken"])
    (made, token), files_hash = tenant.add_key(), secrets.token_hex(32)
    key = Key(api, made["secret"])
    first = link_for(key, files_hash)
    assert not first["present"]
    assert put(api, first["url"].replace(files_hash, "0" * 64), b"x") == 401
    assert put(api, first["url"].partition("&token")[0], b"x") == 401
    assert put(api, first["url"], b"") == 400

    def stored():
        return api.post("/v1/uploads:find", token, {"key": files_hash})

    assert put(api, first["url"], b"one") == put(api, first["url"], b"replayed") == 200
    assert stored()["sizeBytes"] == "3"
    assert not link_for(Key(api, stack.api_key), files_hash)["present"]
    forced = link_for(key, files_hash)
    assert forced["present"]
    assert put(api, forced["url"], b"forced") == 200
    assert stored()["sizeBytes"] == "6"

    reader = Key(api, tenant.add_key(["SCOPE_READ", "SCOPE_WRITE"])[0]["secret"])
    assert reader.send("GET", f"/templates/app/files/{files_hash}")[0] == 403
    assert reader.send("POST", "/v3/templates", {"name": "app"})[0] == 403
    unused = link_for(key, files_hash)["url"]
    delete_uploads(stack, api, token)
    assert put(api, forced["url"], b"revived") == 200
    assert stored().reason == "NOT_FOUND"
    assert api.post(f"/v1/apiKeys/{made['id']}:revoke", tenant.admin).reason == "OK"
    assert put(api, unused, b"late") == 401


@pytest.mark.slow
def test_a_user_whose_home_is_elsewhere_builds_and_starts_there(key, client):
    built = build(
        key,
        "homes",
        {"type": "RUN", "args": ["useradd -m -d /srv/db db", "root"]},
        {"type": "USER", "args": ["db"]},
        copying(key, tar_of([entry("a", "copied")]), "a", "a"),
        {"type": "RUN", "args": ["cp a b"]},
    )
    assert built["status"] == "ready", built
    with client.get(key.create(templateID="homes").id) as box:
        assert box.run("pwd -P; cat ~/b").text == "/srv/db\ncopied"
        box.delete()


@pytest.mark.slow
def test_the_home_of_an_images_own_user_is_linked_to_and_keeps_its_owner(client):
    move_home = "sed -i s,/home/user,/srv, /etc/passwd; rm -r /home/user"
    with client.create() as box:
        for script in (move_home, scripts.SET_UP, scripts.FINISH):
            assert box.run(["/bin/sh", "-c", script], user="root", cwd="/").exit_code == 0
        assert box.run("readlink /home/user; stat -c %U /srv", cwd="/").text == "/srv\nroot\n"


@pytest.mark.slow
def test_the_python_builder_builds_thousands_of_files_with_only_the_domain(stack, tmp_path):
    run_program(e2b_variables(stack, urls=False), "building.py", "a_real_size", str(tmp_path))


@pytest.mark.slow
def test_older_python_builders_and_npms_build_too(variables, tmp_path):
    small = ("a_small_build", str(tmp_path))
    oldest = Environment("openai-agents", tmp_path, variables)
    oldest.run("python", Path(__file__).with_name("programs") / "building.py", *small)
    older = {"PYTHONPATH": str(ROOT / ".tools" / "e2b" / VERSIONS[0])}
    run_program(variables | older, "building.py", *small)
    run_program(variables, "building.cjs", str(tmp_path))


@pytest.mark.slow
def test_a_private_image_is_pulled_only_with_its_login(variables, tmp_path):
    own = tar_of([entry("etc/apt/sources.list"), entry("private", "mine")])
    with serve_registry(tmp_path) as registry:
        image = registry.push("debian", "slim", Image([SLIM.layer().read_bytes(), own]))
        run_program(variables, "building.py", "with_a_login", str(tmp_path), image, *LOGIN)
