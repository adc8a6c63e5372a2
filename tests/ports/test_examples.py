"""The programs in examples/, in real VMs. One of them is the whole job that Sandmesh is for."""

import shutil

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until
from tests.internet.fixtures import internet, sealed_internet
from tests.internet.packages import PACKAGE
from tests.ports.browser import browse
from tests.ports.python_image import python_image
from tests.support.examples import EXAMPLES, output_of, start
from tests.templates.registry import ADDRESS, registry

__all__ = ["internet", "registry", "sealed_internet"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack(sealed_internet):
    registries = {"SANDMESH_TEMPLATE_REGISTRIES": f"http://{ADDRESS}"}
    with start_stack(sealed_internet.environment | registries) as running:
        yield running


@pytest.fixture(scope="module")
def client(stack):
    with Client(url=stack.url, api_key=stack.api_key) as connected:
        yield connected


def test_a_project_is_developed_on_an_image_from_a_registry_and_previewed_in_a_browser(
    stack, client, registry, internet, tmp_path
):
    image = registry.push("team/python", "3", python_image(tmp_path / "scratch"))
    client.templates.build("python", image=image, login=registry.login)
    project, results = shutil.copytree(EXAMPLES / "counter", tmp_path / "project"), tmp_path / "out"
    (project / "requirements.txt").write_text(f"{PACKAGE}\n")
    (project / "test_dependency.py").write_text(f"import {PACKAGE}\n")
    options = ("--template", "python", "--index", "https://pypi.test/simple", "--results", results)

    with start(stack, "develop.py", project, *options) as job:

        def said(what):
            line = job.stdout.readline()
            assert line.startswith(f"{what}: "), line
            return line.removeprefix(f"{what}: ").strip()

        def shown_in_the_browser():
            job.stdin.write("\n")
            said("copied to")
            log = results / "shown.txt"
            return int(["0", *(log.read_text().split() if log.exists() else ())][-1])

        box = client.get(said("sandbox"))
        with browse(said("preview")):
            wait_until(shown_in_the_browser, "the page to count", interval=0.5)
            report = (results / "tests.txt").read_text()
            assert {"hello from pip", "OK"} <= set(report.splitlines())
            assert internet.seen(name="pypi.test")
            assert box.refresh().network_policy.allow == ()

            box.suspend()

            # Asking for the state wakes nothing, so only the browser can have.
            wait_until(lambda: box.state == "running", "the page to wake the sandbox")
            woken_at = shown_in_the_browser()
            wait_until(lambda: shown_in_the_browser() > woken_at, "it to go on", interval=0.5)
    assert (job.returncode, box.state) == (0, "deleted")


def test_untrusted_code_reaches_only_the_allowed_host(stack, internet):
    assert output_of(stack, "allowlist.py", "https://allowed.test/", "https://blocked.test/") == [
        "https://allowed.test/ 200",
        "https://blocked.test/ unreachable",
        "denied: blocked.test",
    ]
