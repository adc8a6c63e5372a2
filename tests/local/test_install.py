"""Sandmesh as users install it, away from the checkout. Packages come from setup's cache."""

import os
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest

from sandmesh_checks.harness.stack import start_stack

CHECKOUT = Path(__file__).parents[2]
VENV = CHECKOUT / ".venv"
CONSOLE = "sandmesh_gateway/console/static/"


def run(*command, cwd=None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*args) -> None:
    assert (VENV / "uv-cache").exists(), "run scripts/setup --tests"
    run(VENV / "bin" / "uv", "--offline", "--cache-dir", VENV / "uv-cache", *args)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a new repository, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    # The checkout may belong to the user who ran sudo.
    git = ("git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT)
    for name in run(*git, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for args in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *args, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository)
    [built] = folder.glob("*.whl")
    return built


def install(requirement: str, folder: Path) -> dict[str, str]:
    """Returns the environment in which `sandmesh` is this installation's."""
    uv("venv", "--python", sys.executable, folder)
    lock = CHECKOUT / "requirements.lock"
    uv("pip", "install", "--python", folder / "bin/python", "--constraints", lock, requirement)
    assert list(folder.glob("lib/*/site-packages/sandmesh_worker/__main__.py"))
    return {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": ""}


@pytest.mark.slow
def test_a_wheel_and_then_a_git_url_run_a_second_stack(stack, client, wheel, repository, tmp_path):
    from_wheel = install(f"sandmesh[server] @ {wheel.as_uri()}", tmp_path / "wheel")
    from_git = install(f"sandmesh[server] @ git+{repository.as_uri()}", tmp_path / "git")
    with start_stack(from_wheel) as second, client.create("base") as neighbour:

        def check_that_it_runs_from(folder):
            command = Path(f"/proc/{second.pid('worker')}/cmdline").read_text()
            assert command.startswith(f"{folder}/bin/")
            result = second.cli("run", "--", "sh", "-c", "echo hello; exit 7")
            assert (result.returncode, result.stdout) == (7, "hello\n"), result.stderr
            with urllib.request.urlopen(f"{second.url}/console/") as page:
                assert b"/console/assets/" in page.read()

        check_that_it_runs_from(tmp_path / "wheel")
        assert second.api_key != stack.api_key
        second.down()
        assert neighbour.run("echo unharmed").text == "unharmed\n"

        second.env |= from_git
        second.up()
        check_that_it_runs_from(tmp_path / "git")


def console_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith(CONSOLE)]
        return {name.removeprefix(CONSOLE): archive.read(name) for name in names}


def test_the_wheel_of_a_fresh_clone_carries_the_console(wheel):
    files = console_files(wheel)
    linked = re.findall(r'"/console/assets/([^"]+)"', files["index.html"].decode())

    assert any(name.endswith(".js") for name in linked)
    assert all(files[name] for name in linked)


def test_without_node_a_wheel_is_still_built(repository, tmp_path):
    run("git", "clone", repository, tmp_path / "clone")
    for name in ("bash", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    result = subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel"],
        cwd=tmp_path / "clone",
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert (result.returncode, "needs Node.js" in result.stderr) == (0, True), result.stderr
    [built] = tmp_path.glob("clone/dist/*.whl")
    assert console_files(built) == {}


def test_the_plain_install_is_a_client_without_the_server(stack, wheel, tmp_path):
    light = install(f"sandmesh @ {wheel.as_uri()}", tmp_path)
    for heavy in ("cryptography", "envoy", "sqlalchemy"):
        assert not list(tmp_path.glob(f"lib/*/site-packages/{heavy}"))
    result = stack.cli("run", "--", "echo", "hello", env=light)
    assert (result.returncode, result.stdout) == (0, "hello\n"), result.stderr
    refused = stack.cli("up", env=light)
    [line] = refused.stderr.splitlines()
    assert refused.returncode != 0
    assert "[server]" in line
