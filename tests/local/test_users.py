"""What the real gateway, token service and controller can reach, under `sandmesh up`."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from sandmesh_local.stack.users import UNPRIVILEGED
from tests.local.commands import status_of, user_of

# Prints which of the paths a user can read, write or connect to, from a given root folder.
_TRY = """
import json, os, socket, stat, sys
uid, root, paths = json.load(sys.stdin)
def kind(path):
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except OSError:
        return None
os.chroot(root); os.chdir("/"); os.setgroups([]); os.setgid(uid); os.setuid(uid)
def reaches(path):
    if kind(path) == stat.S_IFSOCK:
        return socket.socket(socket.AF_UNIX).connect_ex(path) == 0
    return os.access(path, os.R_OK) or os.access(path, os.W_OK)
print(json.dumps([path for path in paths if reaches(path)]))
"""
SOCKETS = {
    "gateway": {"tokens-for-gateway", "controller-for-gateway", "worker-for-gateway"},
    "tokens": set(),
    "controller": {"tokens-for-controller", "worker-for-controller"},
}


def reached(uid: int, root: str, paths) -> set[Path]:
    request = json.dumps([uid, root, [str(path) for path in paths]])
    command = [sys.executable, "-c", _TRY]
    answer = subprocess.run(command, input=request, capture_output=True, text=True, check=True)
    return set(map(Path, json.loads(answer.stdout)))


def everything_in(folder: Path) -> set[Path]:
    return {Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files}


@pytest.fixture(scope="module")
def pids(stack, client):
    """Of services that have a sandbox running, and so have all of their threads and sockets."""
    with client.create("base") as sandbox:
        assert sandbox.run("echo hello").text == "hello\n"
        yield {name: stack.pid(name) for name in UNPRIVILEGED}


def test_each_service_and_the_gateways_envoy_is_a_user_without_privileges(stack, pids):
    uids = {name: user_of(pid) for name, pid in pids.items()}
    assert len(set(uids.values())) == len(pids)
    vmms = stack.settings.vm_first_uid, stack.settings.vm_uid_count
    assert not set(uids.values()) & {account.pw_uid for account in pwd.getpwall()}
    assert min(uids.values()) >= sum(vmms)
    [envoy] = Path(f"/proc/{pids['gateway']}/task/{pids['gateway']}/children").read_text().split()
    for name, pid in (*pids.items(), ("gateway", envoy)):
        threads = [status_of(task) for task in Path(f"/proc/{pid}/task").iterdir()]
        assert len(threads) > 1
        for status in threads:
            assert set(status["Uid"] + status["Gid"]) == {str(uids[name])}
            assert (status["Groups"], status["NoNewPrivs"]) == ([], ["1"])
            for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb"):
                assert int(status[f"Cap{kind}"][0], 16) == 0


@pytest.mark.parametrize("name", UNPRIVILEGED)
@pytest.mark.parametrize("seen_from", ["its own root", "the host's root"])
def test_a_service_reaches_its_own_state_and_nothing_else_in_the_home(stack, pids, name, seen_from):
    root = f"/proc/{pids[name]}/root" if seen_from == "its own root" else "/"
    mode = stack.home.stat().st_mode
    # As a home that `up` has made is, so that it is not the home that keeps the user out.
    stack.home.chmod(0o711)
    try:
        paths = everything_in(stack.home)
        found = reached(user_of(pids[name]), root, paths)
    finally:
        stack.home.chmod(mode)
    assert {stack.home / "local/credentials.json", stack.home / "worker/worker.json"} <= paths
    own = stack.home / name
    assert {path for path in found if not path.is_relative_to(own)} == set()
    files = ("audit.db",) if name == "gateway" else (f"{name}.db", "keys.json")
    assert {own / file for file in files} <= found


@pytest.mark.parametrize("name", UNPRIVILEGED)
def test_a_service_connects_only_to_the_sockets_that_are_meant_for_it(stack, pids, name):
    run_dir, uid = stack.settings.run_dir, user_of(pids[name])
    sockets = set((run_dir / "rpc").iterdir())
    assert {"egress-for-worker", "tokens-for-local"} <= {path.stem for path in sockets}
    allowed = SOCKETS[name] | {path.stem for path in sockets if path.stem.startswith(f"{name}-")}
    public = {"status", "driver"}
    assert {path.stem for path in reached(uid, "/", everything_in(run_dir))} == allowed | public
    inside = {*sockets, *(Path("/rpc", path.name) for path in sockets), Path("/rpc")}
    assert {path.stem for path in reached(uid, f"/proc/{pids[name]}/root", inside)} == allowed


def test_a_service_holds_none_of_the_hosts_other_mounts_or_descriptors(stack, pids):
    for name, pid in pids.items():
        mounts = Path(f"/proc/{pid}/mountinfo").read_text()
        assert " nsfs " not in mounts
        writable = {line.split()[4] for line in mounts.splitlines() if " rw" in line.split("- ")[0]}
        own = {"/", "/tmp", *map(str, (stack.home, stack.home / name, stack.settings.run_dir))}
        assert {point for point in writable if not point.startswith("/proc")} <= own
        assert not any(map(os.path.isdir, Path(f"/proc/{pid}/fd").iterdir()))
