"""The examples in the docs, run as written against a real stack, and their table of errors."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from sandmesh_common.errors import CODES
from sandmesh_gateway.http.errors import HTTP_STATUSES
from scripts.generate_stubs import copy_google_protos
from tests.gateway.api import TIMEOUT_SECONDS
from tests.support.programs import ROOT, program


def block(page, heading):
    """The first fenced block under a heading."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"^#+ {heading}\n.*?^```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def run(script, tools, folder, **variables):
    """With nothing on its PATH but `tools`."""
    for tool in tools:
        (folder / tool).symlink_to(program(tool))
    result = subprocess.run(
        [shutil.which("bash"), "-euo", "pipefail", "-c", script],
        env={"PATH": str(folder), **variables},
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


@pytest.mark.parametrize("tool", ["curl", "grpcurl"])
def test_the_whole_job_runs_as_the_docs_show(stack, client, tmp_path, tool):
    script = stack.cli("env").stdout + block("api.md", f"With {tool}")

    assert run(script, [tool, "jq"], tmp_path) == block("api.md", "What both print")
    assert list(client.list(labels={"example": tool})) == []


def test_a_node_program_runs_a_command_with_only_the_protos(stack, client):
    command = ["sh", "-c", "uname; echo 'to the other' >&2; exit 3"]
    result = subprocess.run(
        [program("node"), ROOT / "examples/node/run.js", *command],
        env={
            "NODE_PATH": str(ROOT / ".tools/node/node_modules"),
            "SANDMESH_URL": stack.url,
            "SANDMESH_API_KEY": stack.api_key,
        },
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT_SECONDS,
    )

    assert (result.returncode, result.stdout, result.stderr) == (3, "Linux\n", "to the other\n")
    assert list(client.list(labels={"example": "node"})) == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_go_program_runs_a_command_with_only_the_protos(stack, client, tmp_path):
    source = shutil.copytree(ROOT / "examples/go", tmp_path / "examples/go")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    copy_google_protos(tmp_path / "googleapis")
    tools = {
        "GOOGLEAPIS": str(tmp_path / "googleapis"),
        "PROTOC": f"{sys.executable} -m grpc_tools.protoc",
        "GOPROXY": "off",
    }
    build = './generate && go vet . && test -z "$(gofmt -l main.go)" && go build -o run .'
    subprocess.run(build, shell=True, cwd=source, env=os.environ | tools, check=True)

    direct = {"SANDMESH_URL": stack.url, "SANDMESH_API_KEY": stack.api_key}

    def go_run(*command, key=stack.api_key):
        variables = direct | {"SANDMESH_API_KEY": key}
        done = subprocess.run([source / "run", *command], env=variables, capture_output=True)
        return done.returncode, done.stdout, done.stderr

    assert go_run("sh", "-c", "uname; echo other >&2; exit 3") == (3, b"Linux\n", b"other\n")
    for failed, cause in ((go_run("missing"), b"missing"), (go_run("true", key="x"), b"API key")):
        assert (failed[0], failed[1], cause in failed[2]) == (125, b"", True)
    subprocess.run("./run yes | head -c 1", shell=True, cwd=source, env=stack.env | direct)
    assert list(client.list(labels={"example": "go"})) == []


def test_a_key_is_made_as_the_docs_show(deployment, api, tmp_path):
    script = block("authority.md", "A key for an application")
    url, password = deployment.settings.management_url, deployment.first.password

    secret = run(script, ["curl", "jq"], tmp_path, SANDMESH_URL=url, password=password)

    identity = api.get("/v1/identity", api.exchange(secret)["accessToken"])
    assert identity["sandboxLabels"] == {"team": "search"}


def test_the_table_of_errors_has_every_reason_with_its_codes():
    text = (ROOT / "docs" / "api.md").read_text()

    assert set(re.findall(r"^\| `(\w+)` \| `(\w+)` \| (\d+) \|", text, re.MULTILINE)) == {
        (reason.name, code.name, str(HTTP_STATUSES[code])) for reason, code in CODES.items()
    }
