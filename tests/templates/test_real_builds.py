"""Builds on the real stack. Each new template costs a boot, so the tests share a few."""

import json
import os
import threading
import urllib.parse
import urllib.request
from base64 import b64encode
from functools import partial

import pytest

from sandmesh import InvalidArgumentError, NotFoundError, SandmeshError, StateError
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Template
from tests.e2e.holdings import holdings, wait_for_holdings
from tests.templates.images import Image, busybox_image, debian_image, digest_of, entry, tar_of
from tests.templates.registry import ADDRESS

DOCKERFILE = """\
ARG PARENT=nothing
FROM $PARENT AS maker
USER root
RUN mkdir /out && echo made > /out/artifact && chown 7:8 /out/artifact && \\
    echo printed by a step && (sleep 600 &)

FROM $PARENT
ARG WHO=nobody
ENV GREETING="hello $WHO"
WORKDIR work
COPY --chown=app . .
ADD bundle.tar /unpacked/
COPY --from=maker /out/art* /opt/
EXPOSE 8080
RUN rm ../index.html && echo "$GREETING from $(id -u)" > last
"""
FETCH = "wget -qO- http://127.0.0.1:8080/"


@pytest.fixture(scope="module", autouse=True)
def _leaves_nothing(stack, client):
    before = holdings(stack)
    yield
    for template in client.templates.list():
        if template.provenance:
            client.templates.delete(template.name or template.digest)
    wait_for_holdings(stack, before)
    wait_until(lambda: not list((stack.home / "worker/builds").iterdir()), "builds to be removed")
    assert not list((stack.home / "controller/uploads").iterdir())


@pytest.fixture(scope="module")
def busybox(client, registry):
    return client.templates.build("busybox", image=registry.busybox, login=registry.login)


@pytest.fixture
def context(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/run.sh").write_text("echo running\n")
    (tmp_path / "src/run.sh").chmod(0o755)
    (tmp_path / "src/key.secret").write_text("never copied")
    (tmp_path / "bundle.tar").write_bytes(tar_of([entry("inside/file", "unpacked\n")]))
    (tmp_path / ".dockerignore").write_text("**/*.secret\nDockerfile\n")
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    return tmp_path


def http(stack, path, body=None, token=""):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(stack.url + path, data, headers)) as got:
        return got.read().decode()


def ran(template):
    return [step.line for step in template.provenance.steps if step.ran]


def test_a_busybox_image_runs_commands_with_its_own_defaults(client, stack, registry, busybox):
    with client.create(busybox.digest) as box:
        shown = box.run('echo "$GREETING, $(id -u):$(id -g), $PWD"; ls /etc/removed-later')
        assert shown.text == "hello from the image, 1234:1235, /srv/app\n"
        assert shown.exit_code == 1
        assert box.run("command -v bash python3").stdout == b""
    assert busybox.provenance.source == registry.busybox
    assert busybox.provenance.source_digest == digest_of(busybox_image().manifest)
    assert busybox.provenance.builder == client.identity().api_key_id
    assert client.templates.get("busybox:latest") == busybox
    stored = [*stack.home.glob("logs/*"), *stack.home.glob("controller/*.db*")]
    stored += stack.home.glob("worker/build-logs/*")
    assert not [path for path in stored if registry.login[1].encode() in path.read_bytes()]


@pytest.mark.slow
def test_an_image_is_built_on_its_first_use_and_later_asks_its_registry_nothing(
    client, stack, registry, tmp_path
):
    (password := tmp_path / "password").write_text(registry.login[1])
    login = ("--username", registry.login[0], "--password-file", str(password))
    with pytest.raises(StateError, match="authentication required") as caught:
        client.create(image=registry.busybox)
    assert caught.value.reason == "PULL_FAILED"

    first = stack.cli("run", "--image", registry.busybox, *login, "sh", "-c", "echo $GREETING")
    assert first.stdout == "hello from the image\n"
    assert f"==> FROM {registry.busybox}" in first.stderr
    asked = registry.requests()
    with client.create(image=registry.busybox, on_log=pytest.fail) as box:
        assert (box.info.template, registry.requests()) == (registry.busybox, asked)
    token = json.loads(http(stack, "/v1/tokens:exchange", {"apiKey": stack.api_key}))["accessToken"]
    shown = http(
        stack, f"/v1/templates/{urllib.parse.quote(registry.busybox, safe='')}", None, token
    )
    body = {
        "image": registry.busybox,
        "pull": dict(zip(("username", "password"), registry.login, strict=True), refresh=True),
    }
    made = json.loads(http(stack, "/v1/sandboxes?wait=300s", body, token))["response"]
    client.get(made["id"]).delete()
    assert json.loads(shown)["digest"] == made["templateDigest"] == box.info.template_digest
    assert {request.split()[0] for request in registry.requests()[len(asked) :]} == {"HEAD"}


@pytest.mark.slow
def test_a_dockerfile_is_built_and_only_changed_steps_run_again(client, stack, busybox, context):
    def build(**options):
        arguments = {"PARENT": "busybox", "WHO": "you"}
        return client.templates.build("app", context=context, build_args=arguments, **options)

    log = []
    first = build(on_log=log.append)
    assert ran(first) == [4, 10, 11, 12, 13, 15]
    assert "\nprinted by a step\n" in "".join(log)
    assert stack.cli("template", "logs", "app").stdout == "".join(log)
    box = client.create("app")
    assert box.run("cat last /opt/artifact /unpacked/inside/file; sh src/run.sh").text == (
        "hello you from 1234\nmade\nunpacked\nrunning\n"
    )
    assert box.run("stat -c '%u:%g %a' . src/run.sh /opt/artifact; ls .. src").text.split() == [
        *("1234:1235", "755", "1234:1235", "755", "7:8", "644"),
        *("..:", "work", "src:", "run.sh"),
    ]
    box.suspend()

    as_on_windows = DOCKERFILE.replace("RUN", "run").replace("FROM", "from").replace("\n", "\r\n")
    (context / "Dockerfile").write_text(as_on_windows, encoding="utf-8-sig", newline="")
    (context / "src/key.secret").write_text("changed, but ignored")
    os.utime(context / "src/run.sh", (0, 0))
    again = build()
    assert (ran(again), again.digest) == ([], first.digest)

    (context / "Dockerfile").write_text(DOCKERFILE + "RUN echo the cause >&2; exit 3\n")
    with pytest.raises(StateError, match="line 16: the command exited with 3: the cause"):
        build()
    assert client.templates.get("app").digest == first.digest

    (context / "Dockerfile").write_text(DOCKERFILE.replace("> last", "> other"))
    changed = build()
    assert ran(changed) == [15]
    assert client.templates.get("app").digest == changed.digest != first.digest

    # Its tag has moved, and now it is deleted too. The other one shows that collection has run.
    kept = stack.home / "worker/assets/templates"
    client.templates.delete(first.digest)
    client.templates.delete("app")
    wait_until(lambda: not (kept / changed.digest.replace(":", "-")).exists(), "its collection")
    with pytest.raises(NotFoundError):
        client.create(first.digest)
    assert box.run("cat last").text == "hello you from 1234\n"
    box.delete()


@pytest.mark.slow
def test_a_prepared_sandbox_becomes_a_template_whose_server_is_already_up(client, busybox):
    with client.create("busybox") as prepared:
        prepared.run("echo prepared > index.html")
        client.templates.build(
            "served", sandbox=prepared.id, start=True, ready_port=8080, ready_path="/"
        )
        assert prepared.run("echo still here").text == "still here\n"
    with client.create("served") as box:
        assert box.run(FETCH).text == "prepared\n"
        box.restart()
        assert box.run(FETCH).text == "prepared\n"
    with client.create("served", memory_mib=256) as box:
        assert box.run(FETCH).text == "prepared\n"


@pytest.mark.slow
def test_no_template_or_cached_step_keeps_a_file_that_was_deleted(client, stack, busybox):
    def holding(word: str) -> int:
        """How many files have it. A cached step is one, and a template a disk and its layer."""
        worker = stack.home / "worker"
        disks = [*worker.glob("assets/files/*"), *worker.glob("build-cache/*/disk")]
        mark = f"mark-of-{word}".encode()
        return sum(any(mark in data for _, data in sparse.read_chunks(disk)) for disk in disks)

    def write(word: str) -> str:
        return f"printf mark-of-%s {word} > {word} && sync"

    steps = (f"{write('step')} && rm step && {write('earlier')}", f"rm earlier && {write('kept')}")
    dockerfile = "FROM busybox\n" + "".join(f"RUN {step}\n" for step in steps)
    client.templates.build("scrubbed", dockerfile=dockerfile)
    # The first step has the file that the second deleted. The second, and the template, do not.
    assert (holding("step"), holding("earlier"), holding("kept")) == (0, 1, 3)
    with client.create("scrubbed") as box:
        assert box.run(f"{write('box')} && rm box && {write('new')}").exit_code == 0
        client.templates.build("scrubbed:box", sandbox=box.id)
    assert (holding("box"), holding("new")) == (0, 2)


@pytest.mark.slow
def test_an_image_is_copied_onto_nothing_and_a_suspended_sandbox_is_a_source(
    client, stack, registry, tmp_path
):
    (tmp_path / "note").write_text("renamed\n")
    (tmp_path / "Dockerfile").write_text(
        f"FROM scratch\nCOPY --from={registry.busybox} / /\nCOPY --chmod=600 note /new/name\n"
    )
    login = ("--registry", ADDRESS, "--username", registry.login[0], "--password-file", "-")
    built = stack.cli("template", "build", "bare", str(tmp_path), *login, stdin=registry.login[1])
    assert built.returncode == 0, built.stderr
    with client.create(built.stdout.strip()) as box:
        box.run("rm /srv/app/index.html; mv /new /moved")
        box.suspend()
        client.templates.build("stacked", sandbox=box.id)
        assert box.state == "suspended"
    with client.create("stacked") as box:
        shown = box.run("cat /moved/name; stat -c '%a %u' /moved/name /srv/app; ls /srv/app /new")
        assert shown.text == "renamed\n600 0\n755 1234\n/srv/app:\n"


@pytest.mark.slow
def test_an_image_of_a_usual_size_is_imported_and_runs(client, registry, tmp_path):
    image = debian_image(tmp_path / "tree")
    assert len(image.layers[0]) > 300 << 20
    reference = registry.push("debian", "1", image)
    template = client.templates.build("debian", image=reference, login=registry.login)
    with client.create(template.digest) as box:
        shown = box.run("python3 -c 'print(6 * 7)'; stat -c '%U %a' . /etc/sudoers.d/user")
        assert shown.text == "42\nuser 755\nroot 440\n"
    client.templates.delete("debian")


def test_a_start_command_that_fails_fails_the_build(client, busybox):
    with pytest.raises(StateError, match="start command exited with 4: no config"):
        client.templates.build(
            "broken", dockerfile="FROM busybox", start="echo no config; exit 4", ready_port=1
        )
    with pytest.raises(NotFoundError):
        client.templates.get("broken")


def test_steps_are_under_the_network_policy_and_a_cancelled_build_ends(client, stack):
    result = stack.cli(
        "template", "build", "denied", "-f", "-", stdin="FROM base\nRUN curl -sS http://a.test/"
    )
    assert result.returncode == 1
    assert "line 2: the network policy did not allow a.test" in result.stderr

    def interrupt(text):
        if "started\n" in text:
            raise KeyboardInterrupt

    slow = "FROM base\nRUN echo start''ed; sleep 600"
    with pytest.raises(KeyboardInterrupt):
        client.templates.build("slow", dockerfile=slow, on_log=interrupt)
    assert client.operations.list()[-1].failure.reason == "OPERATION_ABORTED"


@pytest.mark.slow
def test_a_build_outlives_its_worker_and_controller_and_a_changed_disk_is_refused(
    client, stack, busybox
):
    dockerfile = "FROM base\nRUN touch ~/one\nRUN echo wait''ing; sleep 2; sudo rm /usr/bin/git"
    killed, log = threading.Event(), []

    def kill_once(text):
        log.append(text)
        if "waiting\n" in text and not killed.is_set():
            killed.set()
            # The next worker has not yet checked this disk.
            assets = stack.home / "worker/assets"
            stored = Template.read(assets / "templates" / busybox.digest.replace(":", "-"))
            disk = assets / "files" / stored.disk.replace(":", "-")
            with disk.open("r+b") as file:
                file.write(b"changed")
            stack.kill("worker")
            stack.kill("controller")

    template = client.templates.build("resumed", dockerfile=dockerfile, on_log=kill_once)
    stack.wait_healthy()
    assert "The worker was restarted" in "".join(log)
    assert ran(template) == [3]
    with client.create("resumed") as box:
        assert box.run("ls; command -v git; sudo python3 -c 'print(6 * 7)'").text == "one\n42\n"
    with pytest.raises(SandmeshError) as refused:
        client.create("busybox")
    assert refused.value.reason == "TEMPLATE_CORRUPT"


def test_a_hostile_archive_is_refused_over_http(client, stack, tmp_path):
    archive = Image([tar_of([entry("../outside")])]).write_docker_archive(tmp_path / "saved.tar")
    with pytest.raises(InvalidArgumentError, match=r"'\.\./outside' leads out of the tree"):
        client.templates.build("hostile", archive=archive)

    call = partial(http, stack)
    token = json.loads(call("/v1/tokens:exchange", {"apiKey": stack.api_key}))["accessToken"]
    upload = json.loads(call("/v1/uploads", {"sizeBytes": archive.stat().st_size}, token))["id"]
    call(f"/v1/uploads/{upload}:write", {"data": b64encode(archive.read_bytes()).decode()}, token)
    body = {"name": "hostile:v1", "archiveUploadId": upload}
    operation = json.loads(call("/v1/templates:build", body, token))
    ended = json.loads(call(f"/v1/{operation['name']}:wait", {}, token))
    assert ended["error"]["details"][0]["reason"] == "INVALID_IMAGE"
    assert '"end"' in call(f"/v1/builds/{operation['metadata']['buildId']}/log", token=token)
    digest = client.templates.get("base").digest
    assert json.loads(call(f"/v1/templates/{digest}", token=token))["name"] == "base"
