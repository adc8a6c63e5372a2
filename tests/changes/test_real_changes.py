"""`changes`, against a real stack."""

import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent import futures

import pytest

import sandmesh
from sandmesh_checks.harness.s3 import start_s3
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.holdings import holdings, wait_for_holdings
from tests.support.programs import ROOT

HOME = "/home/user"
DISK = "/proc/1/fd/1001"
# Changes a file's first bytes on the disk itself, so that its inode stays exactly as it is.
REWRITE_BLOCK = """
import fcntl, os, struct, sys
os.sync()
request = bytearray(struct.pack("=QQIII4x", 0, 4096, 0, 0, 1) + bytes(56))
fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0xC020660B, request)
(address,) = struct.unpack_from("=Q", request, 40)
os.pwrite(disk := os.open("/proc/1/fd/1002", os.O_WRONLY), sys.argv[2].encode(), address)
os.fsync(disk)
"""
# As a debugger would, for longer than a flush may take.
HOLD_THE_AGENT = """
import ctypes, time
time.sleep(1)
for request in (0x4206, 0x4207):  # PTRACE_SEIZE, PTRACE_INTERRUPT
    ctypes.CDLL(None).ptrace(request, 1, None, None)
time.sleep(50)
"""


def run(box, command, **options):
    result = box.run(command, **options)
    assert result.exit_code == 0, result.stderr
    return result.text


def kinds(changes):
    assert not changes.truncated
    return {change.path.removeprefix(f"{HOME}/"): change.kind for change in changes}


@pytest.fixture
def box(client):
    with client.create() as created:
        yield created
        for snapshot in client.snapshots.list(sandbox_id=created.id):
            client.snapshots.delete(snapshot.id)


def test_root_cannot_hide_a_rewrite_by_size_times_or_the_guests_own_tools(box):
    run(box, "for name in kept same timed raw; do echo honest > $name; done")
    assert kinds(box.changes()) == dict.fromkeys(["kept", "raw", "same", "timed"], "added")
    point = box.snapshot()
    facts = ["/proc/1/fd/1000/busybox", "stat", "-c", "%s %y", "timed", "raw"]
    before = run(box, facts, user="root", cwd=HOME)

    tools = [f"/usr/bin/{name}" for name in ("cmp", "diff", "find", "sha256sum", "stat")]
    run(box, f"for tool in {' '.join(tools)}; do cp /bin/true $tool; done", user="root")
    rewrite = "cp -p timed /run/t; echo forged > timed; touch -r /run/t timed; echo honest > same"
    run(box, f"{rewrite}; touch kept", user="root", cwd=HOME)
    run(box, ["python3", "-Sc", REWRITE_BLOCK, "raw", "forged"], user="root", cwd=HOME)
    assert run(box, facts, user="root", cwd=HOME) == before

    changes = box.changes(point, diff=True)

    assert kinds(changes) == dict.fromkeys(["raw", "timed", *tools], "modified")
    assert [change.diff[-16:] for change in changes[:2]] == ["-honest\n+forged\n"] * 2
    assert changes[-1].note == "no diff, since it is binary"


@pytest.mark.slow
def test_an_untouched_sandbox_has_no_changes_in_any_state(box):
    assert box.changes() == []
    point = box.snapshot()
    (child,) = box.fork()
    try:
        assert child.changes() == child.changes(point) == []
    finally:
        child.delete()
    box.pause()
    assert (box.changes(), box.refresh().state) == ([], "paused")
    box.suspend()
    assert (box.changes(), box.refresh().state) == ([], "suspended")
    # The next boot gives this home a trust store.
    run(box, "mkdir /home/new", user="root")
    point = box.snapshot()
    box.restart(disk_mib=5000)
    assert run(box, "ls -A /home/new") == ".pki\n"
    assert box.changes(exclude="/home/new") == box.changes(point) == []

    run(box, "echo last words > note; sync")
    box.run("echo c > /proc/sysrq-trigger", user="root")
    wait_until(lambda: box.refresh().state == "failed", "the sandbox to fail")
    assert kinds(box.changes(point)) == {"note": "added"}


@pytest.mark.slow
def test_every_place_and_kind_of_change_is_listed(box):
    script = f"""set -e
        echo '192.0.2.1 bank' >> /etc/hosts; echo other > /etc/hostname
        echo x > /mnt/disk/a; echo x > {DISK}/stash; echo x > {DISK}/work/work/stash
        umount /var/lib/docker; echo x > /var/lib/docker/beneath
        mv /etc/apt/apt.conf.d /etc/apt/moved; chmod u+s /usr/bin/env; chown user /usr/bin/id
        mkfifo /opt/fifo; mknod /opt/zero c 1 5; truncate -s 1T /opt/sparse
        python3 -Sc 'import os; os.setxattr("/usr/bin/nl", "security.capability",
            bytes([1, 0, 0, 2, 128]) + bytes(15)); open(b"/opt/\\xff\\n", "w")'
    """
    listing = run(box, "ls -A /etc/apt/apt.conf.d").split()
    run(box, script, user="root")

    changes = box.changes(diff=True)

    assert kinds(changes) == {
        **dict.fromkeys(["/etc/hosts", "/etc/hostname"], "modified"),
        **{f"/usr/bin/{name}": "modified" for name in ("env", "id", "nl")},
        **{f"/opt/{name}": "added" for name in ("fifo", "zero", "sparse", "\ufffd\n")},
        **dict.fromkeys(["/mnt/disk/a", "/var/lib/docker/beneath"], "added"),
        **dict.fromkeys([f"{DISK}/stash", f"{DISK}/work/work/stash"], "added"),
        **{f"/etc/apt/moved/{name}".rstrip("/"): "added" for name in ["", *listing]},
        **{f"/etc/apt/apt.conf.d/{name}".rstrip("/"): "deleted" for name in ["", *listing]},
    }
    by_path = {change.path: change for change in changes}
    edited = [line for line in by_path["/etc/hosts"].diff.splitlines()[3:] if line[0] in "+-"]
    assert edited == ["+192.0.2.1 bank"]
    aspects = [by_path[f"/usr/bin/{name}"].aspects for name in ("env", "id", "nl")]
    assert aspects == [("mode",), ("owner",), ("xattrs",)]
    assert kinds(box.changes(paths=["/bin", "/mnt"], exclude=["i?", "/usr/*/nl"])) == {
        "/mnt/disk/a": "added",
        "/usr/bin/env": "modified",
    }
    run(box, "cd /mnt/disk; mkdir v2; ln -s v2 current; echo x > v2/file")
    assert "/mnt/disk/v2/file" in kinds(box.changes(paths="/mnt/disk/current"))


@pytest.mark.slow
def test_a_list_says_so_if_the_guest_did_not_flush(box):
    box.changes()
    held = box.start(["python3", "-c", HOLD_THE_AGENT], user="root")
    with futures.ThreadPoolExecutor() as pool:
        wait_until(lambda: futures.wait([pool.submit(box.run, ["true"])], timeout=8).not_done)
        changes = box.changes()
    assert (changes.unflushed, changes.truncated) == (True, True)
    held.wait()
    assert not box.changes().truncated


@pytest.mark.slow
def test_the_command_prints_a_list_or_a_patch_and_says_when_it_is_cut(stack, box, tmp_path):
    run(box, r"mkdir app; printf 'one\n' > app/a; echo gone > app/b")
    point = box.snapshot()
    for name, text in (("a", "one\n"), ("b", "gone\n")):
        (tmp_path / name).write_text(text)
    run(box, r"printf 'one\n\033[2Jtwo\n' > app/a; rm app/b; printf '\0' > app/$'\033c'; touch x")
    diff = ("diff", box.id, "app", "--since", point.id)

    printed = stack.cli(*diff, "--patch")
    subprocess.run(["patch", "-p4"], input=printed.stdout, text=True, cwd=tmp_path, check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a": "one\n\033[2Jtwo\n"
    }
    assert printed.stderr == f"sandmesh: added {HOME}/app/\\x1bc: no diff, since it is binary\n"

    cut = stack.cli(*diff, "--limit=2")
    assert cut.stdout == f"added    {HOME}/app/\\x1bc\nmodified {HOME}/app/a\n"
    assert (cut.returncode, "cut short" in cut.stderr) == (1, True)
    assert json.loads(stack.cli(*diff, "-x", "?", "--json").stdout)["changes"][0]["size"] == 1

    box.rollback(point.id)
    assert stack.cli("diff", box.id, "--since", point.id).stdout == ""
    assert kinds(box.changes()) == dict.fromkeys(["app", "app/a", "app/b"], "added")


@pytest.mark.slow
def test_a_tree_too_deep_is_cut_and_a_damaged_one_is_an_error(box):
    nest = "import os\nfor _ in range(2100): os.mkdir('d'); os.chdir('d')"
    run(box, ["python3", "-Sc", nest])
    run(box, "mkdir bad; touch bad/hidden")
    deep = box.changes(paths="d")
    assert (len(deep) > 2000, deep.truncated) == (True, True)

    run(box, ["python3", "-Sc", REWRITE_BLOCK, f"{DISK}/upper{HOME}/bad", "garbage"], user="root")
    with pytest.raises(sandmesh.SandmeshError, match="too damaged") as caught:
        box.changes(exclude="d")
    assert caught.value.reason == "FILE_ERROR"


def test_a_request_is_checked_before_any_disk_is(stack, client, operator, box):
    for field, value in [
        ("paths", ["~/app"]),
        ("paths", [""]),
        ("paths", ["a" * 256]),
        ("exclude", ["**/x"]),
        ("exclude", ["/"]),
        ("exclude", ["x"] * 65),
        ("limit", -1),
    ]:
        with pytest.raises(sandmesh.InvalidArgumentError) as caught:
            box.changes(**{field: value})
        assert caught.value.field == field

    point = box.snapshot()
    box.update(labels={"team": "changes"})
    key = operator.keys.create(scopes=["exec"], sandbox_labels={"team": "changes"})
    with (
        sandmesh.Client(url=stack.url, api_key=key.secret) as narrow,
        pytest.raises(sandmesh.NotFoundError) as unseen,
    ):
        narrow.sandbox(box.id).changes(point)
    assert unseen.value.field == "since"
    operator.keys.revoke(key.id)


@pytest.mark.slow
def test_the_manuals_example_runs(stack):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/changes.md").read_text(), re.S)[1]
    subprocess.run([sys.executable, "-c", example], env=stack.env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["the caller leaves", "a delete", "a crash"])
def test_a_comparison_that_is_interrupted_leaves_nothing(stack, box, ending):
    run(box, "mkdir many; cd many; seq 3000 | xargs touch")
    box.changes(paths="/opt")
    folder, before = stack.home / "worker/comparisons", holdings(stack)
    argv = [sys.executable, "-m", "sandmesh", "diff", box.id]
    with subprocess.Popen(
        argv, env=stack.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as caller:
        wait_until(lambda: holdings(stack) - before, "its VM", interval=0.01)
        if ending == "a delete":
            box.delete()
            assert "was deleted" in caller.communicate()[1]
        else:
            if ending == "a crash":
                stack.kill("worker")
            caller.send_signal(signal.SIGKILL)
    stack.wait_healthy()

    wait_for_holdings(stack, before)
    wait_until(lambda: not any(folder.iterdir()), "its clones to go")
    logged = [line for line in stack.log("worker").splitlines() if box.id in line]
    assert sum("compared disks" in line for line in logged) == 1
    if ending != "a delete":
        assert run(box, "echo alive") == "alive\n"


@pytest.mark.slow
def test_a_built_template_is_compared_from_a_bucket_on_a_small_worker():
    with (
        start_s3() as s3,
        start_stack(s3.env() | {"SANDMESH_WORKER_MEMORY_MIB": "1024"}) as stack,
        sandmesh.Client(url=stack.url, api_key=stack.api_key) as client,
    ):
        with client.create() as origin:
            run(origin, "echo built > built; echo built > /mnt/disk/built")
            other = origin.snapshot()
            start = "date +%N > started; sleep infinity"
            client.templates.build(
                "app", sandbox=origin.id, start=start, ready_command="cat started"
            )
        box = client.create("app", offline=True)
        assert box.changes() == []
        with pytest.raises(sandmesh.InvalidArgumentError, match="another template"):
            box.changes(other)
        with client.create(), pytest.raises(sandmesh.CapacityError, match="is full"):
            box.changes()

        point = box.snapshot()
        run(box, "rm built /mnt/disk/built")
        box.suspend()
        deleted = dict.fromkeys(["built", "/mnt/disk/built"], "deleted")
        assert kinds(box.changes()) == deleted
        for cached in (stack.home / "worker/cache").glob("snp_*"):
            shutil.rmtree(cached)
        assert kinds(box.changes(point)) == deleted
        assert box.refresh().state == "suspended"
