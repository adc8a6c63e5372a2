"""Real clients open an allowed site with no set-up, in an image that knows nothing of Sandmesh."""

import shlex

import pytest

from sandmesh_checks.harness.guests import CURL, attempt
from sandmesh_checks.harness.guests import run as run_as_root
from tests.internet.packages import PACKAGE
from tests.support.debian_images import CLIENTS, SLIM, other_makers_layer
from tests.support.public_registry import public_registry
from tests.templates.images import Image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

URL, PAGE = "https://allowed.test/", "site allowed.test"
# What an MCP host passes to its servers.
BARE = "env -i HOME=$HOME PATH=/usr/local/bin:/usr/bin:/bin"
BROWSER = f"--no-sandbox --disable-gpu --disable-background-networking --dump-dom {URL}"
NODE = f"https.get('{URL}', response => response.pipe(process.stdout))"
PYTHON = f"""
import certifi, httpx, requests, ssl, urllib.request
named = ssl.create_default_context(cafile=certifi.where())
assert requests.get("{URL}").ok and urllib.request.urlopen("{URL}", context=named).status == 200
print(httpx.get("{URL}").text)
"""
JAVA = f"""
class Fetch {{
    public static void main(String[] none) throws Exception {{
        java.net.URI.create("{URL}").toURL().openStream().transferTo(System.out);
    }}
}}
"""
CLIENTS_OF_THE_PAGE = {
    "wget": f"{BARE} wget -qO- {URL}",
    "openssl": r"printf 'GET / HTTP/1.1\r\nHost: allowed.test\r\nConnection: close\r\n\r\n' |"
    " openssl s_client -quiet -verify_return_error -no-CAfile -no-CAstore -CApath /etc/ssl/certs"
    " allowed.test:443",
    "ruby": f"""{BARE} ruby -rnet/http -e 'puts Net::HTTP.get(URI("{URL}"))'""",
    "debians_node": f'{BARE} node -e "{NODE}"',
    "node_with_its_own_roots": f'/opt/conda/bin/node -e "{NODE}"',
    "chromium_for_a_new_user": f"{BARE} HOME=$(mktemp -d) chromium --headless {BROWSER}",
    "headless_shell": f"{BARE} chromium-headless-shell {BROWSER}",
}
# The site is no index, so these get its page and then fail.
CLIENTS_OF_AN_INDEX = {
    "go": f"{BARE} GOPROXY={URL} GOSUMDB=off go list -m example.test/module@v1.0.0",
    "cargo": f"{BARE} cargo search --index sparse+{URL} anything",
    "gem": f"{BARE} gem fetch --clear-sources --source {URL} anything",
    "conda": f"{BARE} /opt/conda/bin/conda search --override-channels -c {URL}channel anything",
}


def run(box, command, **options):
    return run_as_root(box, command, **{"user": None, "timeout": 900} | options)


@pytest.fixture(scope="module")
def machine(online_client, tmp_path_factory):
    layers = [CLIENTS.layer().read_bytes(), other_makers_layer().read_bytes()]
    archive = tmp_path_factory.mktemp("clients") / "image.tar"
    Image(layers, {"User": "user", "WorkingDir": "/home/user"}).write_docker_archive(archive)
    del layers
    online_client.templates.build("clients", archive=archive, memory_mib=2048, disk_mib=8192)
    archive.unlink()
    rules = ["allowed.test", "pypi.test", "registry.test"]
    with online_client.create("clients", allow=rules, idle_action="none") as box:
        yield box


@pytest.mark.parametrize("name", CLIENTS_OF_THE_PAGE)
def test_a_client_gets_the_page(machine, name):
    assert PAGE in run(machine, CLIENTS_OF_THE_PAGE[name])


@pytest.mark.parametrize("name", CLIENTS_OF_AN_INDEX)
def test_a_package_manager_reaches_its_index(machine, internet, name):
    result = attempt(machine, CLIENTS_OF_AN_INDEX[name], user=None, timeout=600)
    assert internet.seen(kind="http", name="allowed.test", port=443), result.stderr


def test_python_clients_that_are_installed_later_need_no_environment(machine):
    run(machine, "python3 -m zipfile -e /wheels/uv-* uv; sudo install uv/*/scripts/uv /usr/bin")
    install = "uv venv -q env && uv pip install -q -p env --no-index -f /wheels httpx requests"
    assert PAGE in run(machine, f"{install} && {BARE} env/bin/python -c {shlex.quote(PYTHON)}")
    from_the_index = f"uv pip install -p env --index-url https://pypi.test/simple {PACKAGE}"
    run(machine, f"{BARE} {from_the_index}")
    assert attempt(machine, "uv cache dir", user=None).stderr == b""
    assert "Sandmesh" not in run(machine, "cat env/lib/*/site-packages/certifi/cacert.pem")
    own = """sudo sh -c 'mkdir /etc/uv; echo "cache-dir = \\"/own\\"" > /etc/uv/uv.toml'"""
    assert run(machine, f"{own}; uv cache dir; {BARE} uv cache dir") == "/own\n/own\n"


def test_a_java_that_is_installed_later_trusts_the_proxy(machine):
    machine.files.write("Fetch.java", JAVA)
    unpack = "mkdir jdk; tar -hc -C /unpacked/jdk bin/java conf lib release | tar -x -C jdk"
    assert PAGE in run(machine, f"{unpack}; {BARE} jdk/bin/java Fetch.java")
    packages = "/debs/*jre* /debs/*java* /debs/libpcsc*"
    assert PAGE in run(machine, f"sudo dpkg -i {packages} > /dev/null; {BARE} java Fetch.java")


def test_services_start_and_a_login_over_ssh_has_the_variables(machine):
    script = f"""
        set -e; sudo service apache2 start; sudo service ssh start
        {CURL} localhost | grep -c Apache
        mkdir -p .ssh; ssh-keygen -qN '' -f .ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys
        ssh -o StrictHostKeyChecking=no localhost "/opt/conda/bin/node -e \\"{NODE}\\""
    """
    assert PAGE in run(machine, script)


def test_a_docker_that_is_installed_later_runs_containers_that_trust_the_proxy(machine, internet):
    packages = "/debs/*container* /debs/docker* /debs/runc* /debs/tini* /debs/ip* /debs/lib[imnx]*"
    start = f"""
        set -e; sudo dpkg -i {packages} > /dev/null; sudo service docker start
        timeout 300 sh -c 'until sudo docker info > /dev/null 2>&1; do sleep 1; done'
    """
    run(machine, start)
    with public_registry(internet, {"slim": Image([SLIM.layer().read_bytes()])}):
        assert PAGE in run(
            machine, f"sudo docker run --read-only registry.test/slim wget -qO- {URL}"
        )
    assert run(machine, "sudo docker info --format '{{.Driver}}'") == "overlay2\n"
