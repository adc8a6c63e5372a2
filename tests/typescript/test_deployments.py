"""The packed SDK behind a real proxy, and on a stack of its own that has TLS."""

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from tests.support.programs import program
from tests.support.traefik import traefik
from tests.typescript.conftest import environment_of

pytestmark = pytest.mark.slow


def test_calls_outlast_a_proxys_limits(play, stack, on_stack):
    with traefik(stack.url, stack.data_url, read_seconds=23, streams=100) as proxy:
        play("proxied", on_stack | {"TEST_URL": proxy.url, "TEST_DATA_URL": proxy.data_url})


@pytest.mark.timeout(900)
def test_tls_is_verified_and_a_new_signing_key_is_outlived(play, tmp_path):
    with start_stack(up=False) as stack:
        assert stack.cli("pki", "public", str(tmp_path), "*.sandmesh.test").returncode == 0
        stack.env["SANDMESH_PUBLIC_TLS_FOLDER"] = str(tmp_path / "public")
        stack.up()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SANDMESH_HOME", str(stack.home))
            client = Client()
        with client, client.create() as box:
            env = environment_of(stack, box) | {"TEST_CA_FILE": str(tmp_path / "public/ca.crt")}
            play("tls", env)
            play("tls", env, program("node"))
