"""Ordinary tools in a real guest: they work under an allowlist, and say why not without one."""

import contextlib
import hashlib
import os
import subprocess
import zlib
from pathlib import Path

import pytest
import zstandard

from sandmesh import SecretAttachment
from sandmesh_checks.harness.guests import CURL, attempt, denials, run
from tests.internet.packages import GIT_TOKEN, GIT_USER, PACKAGE

APT = (
    "sudo apt-get -qq -o Acquire::Retries=0"
    " -o Dir::Etc::SourceList=/tmp/test.list -o Dir::Etc::SourceParts=-"
)
# An interpreter is slow to start in an emulated guest, so each runs its package and its own TLS.
STRICT_PYTHON = f"""
import runpy, ssl, urllib.request
assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
assert urllib.request.urlopen("https://pypi.test/simple/{PACKAGE}/").status == 200
runpy.run_module("{PACKAGE}", run_name="__main__")
"""
NODE = f"""
https.get("https://npm.test/{PACKAGE}", response => {{
    assert.equal(response.resume().statusCode, 200)
    require("{PACKAGE}")
}})
"""
TOOLS = {
    "curl": ("allowed.test", f"{CURL} https://allowed.test", "site allowed.test"),
    "pip_and_python": (
        "pypi.test",
        "pip install -q --retries 0 --disable-pip-version-check --no-cache-dir"
        f" -i https://pypi.test/simple {PACKAGE} && python -c '{STRICT_PYTHON}'",
        "hello from pip",
    ),
    "npm_and_node": (
        "npm.test",
        "npm install --registry https://npm.test --fetch-retries 0 --no-audit --no-update-notifier"
        f" {PACKAGE} && node -e '{NODE}'",
        "hello from npm",
    ),
    "apt": (
        "apt.test",
        "echo 'deb [trusted=yes] https://apt.test/ ./' > /tmp/test.list"
        f" && {APT} update --error-on=any && {APT} install {PACKAGE} && {PACKAGE}",
        "hello from apt",
    ),
}


@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(
            tool,
            marks=pytest.mark.slow if tool in ("pip_and_python", "npm_and_node", "apt") else (),
        )
        for tool in TOOLS
    ],
)
def test_a_tool_needs_its_rule_and_nothing_else(box, internet, tool):
    host, command, greeting = TOOLS[tool]
    assert attempt(box, command, user=None).exit_code != 0
    assert (host, 0, "no_rule") in denials(box)
    assert internet.packets() == 0
    box.set_policy(allow=[host])
    assert run(box, command, user=None).splitlines()[-1] == greeting


@pytest.fixture
def token(online_client, box):
    online_client.secrets.create(
        "git", GIT_TOKEN, hosts=["git.test"], format="basic", username=GIT_USER
    )
    yield SecretAttachment("git", placeholder_env="GIT_TOKEN")
    box.set_secrets([])
    online_client.secrets.delete("git")


@pytest.mark.slow
def test_a_large_push_uses_a_token_that_the_guest_never_sees_on_one_repository(
    box, token, internet
):
    granted, other = "https://git.test/org/granted.git", "https://git.test/org/other.git"
    options = {"user": None, "env": {"GIT_TERMINAL_PROMPT": "0"}}
    assert attempt(box, f"git clone {granted}", **options).exit_code != 0
    assert ("git.test", 0, "no_rule") in denials(box)
    box.set_policy(allow=["git.test/org/granted.git"])
    assert attempt(box, f"git clone {granted}", **options).exit_code != 0
    box.set_secrets([token])
    # Made here, since the guest would take long to hash it. It leaves the guest uncompressed.
    blob = b"blob %d\0" % (100 << 20) + bytes(100 << 20)
    name = hashlib.sha1(blob).hexdigest()
    push = f"""
        set -e
        git clone --quiet {granted}; cd granted; cat README
        git config core.compression 0; git config core.bigFileThreshold 1m
        mkdir -p .git/objects/{name[:2]}; cat > .git/objects/{name[:2]}/{name[2:]}
        git update-index --add --cacheinfo 100644,{name},large
        git -c user.name=Tests -c user.email=tests@git.test commit --quiet -m Large
        git push --quiet
    """
    assert run(box, push, stdin=zlib.compress(blob), **options) == "hello from git\n"
    size = ["git", "-C", internet.folder / "sites/git.test/org/granted.git", "cat-file", "-s"]
    assert int(subprocess.check_output([*size, "main:large"])) == 100 << 20
    assert max(seen.size for seen in internet.seen(kind="body")) > 100 << 20

    for url in (other, f"{granted}/../other.git", f"{granted}/..%2fother.git"):
        refused = attempt(box, f"cd granted && git push {url} main", **options)
        assert b"Sandmesh denied" in refused.stderr
    assert not [seen for seen in internet.seen(kind="http") if "other" in seen.path]
    run(box, "rm -r granted", **options)


@pytest.mark.slow
def test_a_secret_is_in_no_guest_snapshot_log_or_answer(
    online_client, online_stack, token, internet
):
    refs = "https://git.test/org/granted.git/info/refs?service=git-upload-pack"
    status = f"{CURL} --output /dev/null --write-out '%{{http_code}}' '{refs}'"
    with online_client.create(allow=["git.test"], secrets=[token]) as box:
        assert run(box, status) == "200"
        placeholder = run(box, "printenv GIT_TOKEN").strip()
        assert placeholder not in ("", GIT_TOKEN)
        for inherit, expected in ((False, "401"), (True, "200")):
            (child,) = box.fork(count=1, inherit_secrets=inherit)
            try:
                assert run(child, status) == expected
            finally:
                child.delete()
        # What a guest did hold is found by the same search.
        run(box, "printf 'held-%s' by-the-guest > /dev/shm/marker")
        box.suspend()
        answers = repr([box.refresh(), box.info, box.egress_log(), online_client.secrets.list()])
        assert GIT_TOKEN not in answers
        basic = internet.seen(kind="http")[0].headers["authorization"].split()[1]
        needles = {GIT_TOKEN.encode(), basic.encode(), b"held-by-the-guest"}
        folders = (online_stack.home, online_stack.settings.run_dir)
        assert find_in_files(folders, needles) == {b"held-by-the-guest"}


def find_in_files(folders, needles: set[bytes]) -> set[bytes]:
    found = set()
    # Unlike `rglob`, this goes on when the worker collects a folder meanwhile.
    walk = (entry for folder in folders for entry in os.walk(folder))
    for path in filter(Path.is_file, (Path(top, name) for top, _, names in walk for name in names)):
        with contextlib.suppress(FileNotFoundError):
            tail = b""
            for block in blocks_of(path):
                tail = tail[-256:] + block
                found |= {needle for needle in needles if needle in tail}
    return found


def blocks_of(path: Path):
    """A file's data, decompressed, or without its holes."""
    with path.open("rb", buffering=0) as file:
        if path.stat().st_size >= 4 and os.pread(file.fileno(), 4, 0) == zstandard.FRAME_HEADER:
            reader = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            yield from iter(lambda: reader.read(1 << 20), b"")
            return
        # ENXIO says that no data follows.
        with contextlib.suppress(OSError):
            while file.seek(file.tell(), os.SEEK_DATA) >= 0 and (block := file.read(1 << 20)):
                yield block
