"""A stack that serves other machines, in plain text and then with TLS."""

import contextlib
import json
import os
import subprocess

import pytest

from sandmesh_checks.harness.stack import start_stack
from sandmesh_common.host.facts import kvm_absence
from tests.egress.namespaces import Namespace

SERVER = "192.0.2.1"


@pytest.fixture
def laptop():
    """Another machine, on a cable to this one and to nothing else."""
    with contextlib.closing(Namespace()) as other:
        cable = f"ip link add lan type veth peer name lan netns {other.path}"
        subprocess.run(cable.split(), check=True)
        setup = "ip address add {}/24 dev lan; ip link set lan up".format
        subprocess.run(["sh", "-ec", setup(SERVER)], check=True)
        other.run(setup("192.0.2.2"))
        yield other
        subprocess.run(["ip", "link", "delete", "lan"], check=True)


@pytest.mark.slow
def test_clients_here_and_on_the_lan_need_no_data_url_with_or_without_tls(laptop, tmp_path):
    listeners = {"SANDMESH_LISTEN": "0.0.0.0:17000", "SANDMESH_DATA_LISTEN": "0.0.0.0:17001"}
    driver = {"SANDMESH_DRIVER": "qemu"} if kvm_absence() else {}
    with start_stack(listeners | driver) as stack:
        remote = {"SANDMESH_HOME": str(tmp_path), "SANDMESH_API_KEY": stack.api_key}
        remote["SANDMESH_URL"] = f"http://{SERVER}:17000"

        def from_the_laptop(*arguments):
            with laptop.entered():
                return stack.cli(*arguments, env=remote)

        def works(cli, **options):
            ran = cli("exec", "box", "echo", "hello", **options)
            assert (ran.stdout, ran.stderr) == ("hello\n", "")

        assert from_the_laptop("run", "--keep", "--alias=box", "echo", "new").stdout == "new\n"
        works(from_the_laptop)
        old_shell = json.loads(stack.cli("env", "--json").stdout)
        assert stack.cli("login", stdin=stack.admin_password).returncode == 0

        # The certificate is neither for loopback nor for a name that resolves.
        pki = tmp_path / "pki"
        assert stack.cli("pki", "public", str(pki), "*.sandmesh.test", SERVER).returncode == 0
        stack.down()
        stack.env["SANDMESH_PUBLIC_TLS_FOLDER"] = str(pki / "public")
        stack.up()

        works(stack.cli)
        assert stack.cli("logout").returncode == 0
        works(stack.cli)
        works(stack.cli, env=old_shell)
        assert stack.cli("console", "--admin").stdout.startswith("https://")
        assert stack.cli("preview", "box", "80").stdout.startswith("https://80-")
        assert "use https" in from_the_laptop("ls").stderr
        remote["SANDMESH_URL"] = f"https://{SERVER}:17000"
        assert "SANDMESH_CA_FILE" in from_the_laptop("ls").stderr
        remote["SANDMESH_CA_FILE"] = str(pki / "public/ca.crt")
        works(from_the_laptop)

        # As with a certificate from a company's CA, whose root the stack was not given.
        os.remove(pki / "public/ca.crt")
        stack.up()
        works(stack.cli)
