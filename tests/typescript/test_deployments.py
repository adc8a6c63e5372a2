"""The packed SDK behind a real proxy, and on a stack of its own with TLS and short-lived tokens."""

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from tests.support.programs import program
from tests.support.traefik import traefik
from tests.typescript.conftest import environment_of
from tests.typescript.pages import call, open_page

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
# Short enough to wait for, and long enough to be used on a loaded machine.
TOKEN_SECONDS = "8"


@pytest.fixture(scope="module")
def page(project, tmp_path_factory):
    with open_page(project, tmp_path_factory.mktemp("site")) as opened:
        yield opened


@pytest.fixture(scope="module")
def on_own_stack(page, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    settings = {
        "SANDMESH_SERVICE_TOKEN_SECONDS": TOKEN_SECONDS,
        "SANDMESH_SANDBOX_SESSION_SECONDS": TOKEN_SECONDS,
        "SANDMESH_BROWSER_ORIGINS": page.url,
    }
    with start_stack(settings, up=False) as stack:
        assert stack.cli("pki", "public", str(folder), "*.sandmesh.test").returncode == 0
        stack.env["SANDMESH_PUBLIC_TLS_FOLDER"] = str(folder / "public")
        stack.up()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SANDMESH_HOME", str(stack.home))
            client = Client()
        with client, client.create() as box:
            yield environment_of(stack, box) | {
                "TEST_URL": client.url,
                "TEST_CA_FILE": str(folder / "public/ca.crt"),
            }


def test_calls_outlast_a_proxys_limits(play, stack, on_stack):
    with traefik(stack.url, stack.data_url, read_seconds=23, streams=100) as proxy:
        play("proxied", on_stack | {"TEST_URL": proxy.url, "TEST_DATA_URL": proxy.data_url})


def test_tls_is_verified_and_a_new_signing_key_is_outlived(play, on_own_stack):
    play("tls", on_own_stack)
    play("tls", on_own_stack, program("node"))


def test_tokens_that_expire_are_replaced(play, on_own_stack):
    play("expiry", on_own_stack)


def test_a_page_of_an_allowed_origin_manages_sandboxes(page, on_own_stack):
    url, *login, sandbox_id = (
        on_own_stack[f"TEST_{name}"] for name in ("URL", "ADMIN", "PASSWORD", "SANDBOX")
    )
    seen = call(page, "logInAndManage", url, login, sandbox_id)
    assert seen.pop("field").endswith("vcpus")
    assert seen == {"labels": {"by": "page"}, "text": "hi\n", "firstEvent": "pending"}
