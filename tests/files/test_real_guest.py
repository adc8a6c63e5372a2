"""Files, terminals and runaway commands in a real VM, through the public API."""

import filecmp
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import wait_until
from tests.files.test_content import MIB, once
from tests.files.test_directories import until
from tests.files.trees import describe, make_tree, noise, refusal
from tests.gateway.test_documented import block, run

GIB = 1 << 30
MEASURED_CLI = (
    "import sandmesh.cli as c; assert not c.main(); print(open('/proc/self/status').read())"
)


@pytest.fixture(scope="module")
def box(client):
    with client.create(memory_mib=512, disk_mib=4096) as created:
        yield created


def test_files_are_the_guest_users_and_commands_see_them(box, tmp_path):
    files = box.files
    with files.watch("~", recursive=True) as watch:
        info = files.write("notes/a", "hello", parents=True)
        until(watch, "created", "/home/user/notes/a")
    assert (info.path, info.owner, info.mode) == ("/home/user/notes/a", "user", 0o644)
    assert box.run("cat notes/a; echo again > notes/b").text == "hello"
    assert files.read("~/notes/b") == b"again\n"
    assert refusal(files.read, "/etc/shadow") == "FILE_ACCESS_DENIED"
    assert refusal(files.read, "/dev/zero") == "WRONG_FILE_TYPE"
    # One of the template's, which the writable disk does not have yet.
    assert files.write("/etc/shadow", "", user="root").group == "shadow"
    files.move("notes", "/dev/shm/notes")
    files.remove("/dev/shm/notes", recursive=True)

    files.upload(tree := make_tree(tmp_path / "tree"), "tree")
    files.download("tree", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(tree)


def test_a_full_disk_leaves_the_old_file(box):
    box.files.write("full/kept", "old", parents=True)
    box.run("fallocate -l $(($(df --output=avail -B1 . | tail -1) - 1000000)) filler")
    try:
        assert refusal(box.files.write, "full/kept", noise(4 * MIB)) == "DISK_FULL"
        assert box.run("ls -A full; cat full/kept").text == "kept\nold"
    finally:
        box.files.remove("filler")


def peak_in(status: str) -> int:
    return int(status.split("VmHWM:")[1].split()[0]) >> 10


def peak_mib(pid: int) -> int:
    return peak_in(Path(f"/proc/{pid}/status").read_text())


@pytest.mark.slow
def test_a_gibibyte_goes_both_ways_in_constant_memory(box, stack, tmp_path):
    # Mostly a hole, which every layer but the emulated guest carries as ordinary bytes.
    with (tmp_path / "large").open("wb") as file:
        for offset in (0, GIB // 3, GIB - MIB):
            file.seek(offset)
            file.write(noise(MIB))
    services = [stack.pid("gateway"), stack.pid("worker")]
    for pid in services:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = list(map(peak_mib, services))

    for places in (("large", f"{box.id}:large"), (f"{box.id}:large", "back")):
        status = subprocess.check_output(
            [sys.executable, "-c", MEASURED_CLI, "cp", *places],
            text=True,
            cwd=tmp_path,
            env={"SANDMESH_URL": stack.url, "SANDMESH_API_KEY": stack.api_key},
        )
        assert peak_in(status) < 200

    assert all(peak_mib(pid) - was < 100 for pid, was in zip(services, before, strict=True))
    assert filecmp.cmp(tmp_path / "large", tmp_path / "back", shallow=False)
    tail = box.run(f"tail -c {MIB} large | sha256sum; rm large").text.split()[0]
    assert tail == hashlib.sha256(noise(MIB)).hexdigest()


@pytest.mark.slow
def test_transfers_outlast_a_suspend_a_fork_and_a_new_worker(box, stack, tmp_path):
    # Long enough not to fit in the buffers on the way.
    data = noise(32 * MIB)
    (tmp_path / "file").write_bytes(data)
    children = []

    fork = once(lambda: children.extend(box.fork(count=1)))
    box.files.upload(tmp_path / "file", "cut/file", parents=True, progress=fork)
    (child,) = children
    # It was copied in the middle of the upload.
    assert child.files.list("cut") == []
    child.delete()

    def restart_worker():
        stack.kill("worker")
        stack.wait_healthy()

    for name, cut in (("suspended", box.suspend), ("restarted", restart_worker)):
        box.files.download("cut/file", tmp_path / name, progress=once(cut))
        assert (tmp_path / name).read_bytes() == data


def test_the_manuals_examples_run(box, stack, tmp_path):
    environment = {"SANDMESH_URL": stack.url, "SANDMESH_API_KEY": stack.api_key}
    (tmp_path / "project").mkdir()
    (tmp_path / "project/main.py").write_text("print('hi')")
    script = block("files.md", "Python")
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert (tmp_path / "results/log.txt").read_text() == "hi\n"

    script = f"cd {tmp_path}\n" + block("files.md", "HTTP")
    printed = run(script, ["curl", "jq", "tar"], tmp_path, sandbox=box.id, **environment)
    assert printed.split() == ["11", "print('hi')", "main.py", "./", "./main.py"]


def test_runaway_commands_end_and_leave_the_sandbox_usable(box):
    assert box.run(["tail", "/dev/zero"]).outcome == "out_of_memory"
    endless = box.start(["yes"])
    next(iter(endless.output()))
    box.files.write("during", "the flood")
    assert box.run(["cat", "during"]).text == "the flood"
    endless.kill()
    assert endless.wait(max_output_bytes=10).truncated


class Tmux:
    """A terminal with a local shell in it, on a server of its own."""

    def __init__(self, folder, environment):
        assert shutil.which("tmux"), "tmux is missing; run scripts/setup --tests"
        self._command = ["tmux", "-f", os.devnull, "-S", folder / "tmux"]
        self._environment = {"PATH": os.environ["PATH"], "PS1": "host> ", **environment}

    def __call__(self, *arguments) -> str:
        command = [*self._command, *arguments]
        return subprocess.check_output(command, env=self._environment, text=True)

    def enter(self, line):
        self("send-keys", "-l", line)
        self("send-keys", "Enter")

    def screen(self) -> str:
        return self("capture-pane", "-pJ")

    def shows(self, text):
        wait_until(lambda: text in self.screen(), f"{text!r} on the screen", interval=0.1)


def test_shell_in_tmux_feels_like_a_local_one(box, stack, tmp_path):
    tmux = Tmux(tmp_path, {"SANDMESH_URL": stack.url, "SANDMESH_API_KEY": stack.api_key})
    tmux("new-session", "-d", "-x", "100", "-y", "30", "sh")
    try:
        shell = f"{sys.executable} -m sandmesh shell {box.id}"
        tmux.enter(f"stty -g > {tmp_path}/before; {shell}; echo status=$?")
        tmux.shows("user@")
        tmux.enter("stty size; sh -c 'echo sleep$((1+1)); exec sleep 300'")
        tmux.shows("30 100\nsleep2")
        tmux("send-keys", "C-c")
        tmux.enter("echo interrupted=$?")
        tmux.shows("interrupted=130")

        tmux.enter("top -d 600")
        tmux.shows("COMMAND")
        assert "interrupted" not in tmux.screen()
        tmux("resize-window", "-x", "120", "-y", "40")
        # Only a program that was told of the new size draws down to the new last row.
        wait_until(lambda: tmux.screen().split("\n")[39].strip(), "top to redraw", interval=0.1)
        tmux("send-keys", "q")
        wait_until(lambda: tmux.screen().rstrip().endswith("$"), "the prompt", interval=0.1)
        tmux.enter("stty size; exit 7")
        tmux.shows("status=7")
        assert "40 120" in tmux.screen()

        tmux.enter(f"stty -g > {tmp_path}/after; echo done$((1+1))")
        tmux.shows("done2")
        assert (tmp_path / "after").read_text() == (tmp_path / "before").read_text()
        assert tmux("display", "-p", "#{cursor_flag} #{alternate_on}") == "1 0\n"
    finally:
        tmux("kill-server")
