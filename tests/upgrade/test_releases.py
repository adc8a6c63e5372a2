"""What an earlier release stored opens whole under today's code, and under another VMM version."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandmesh import Client
from sandmesh.errors import SandmeshError
from sandmesh_checks.harness.s3 import start_s3
from sandmesh_checks.harness.stack import SERVICES, is_alive, start_stack
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common import stays
from tests.drivers.programs import another_vmm
from tests.internet.fixtures import sealed_internet  # noqa: F401
from tests.upgrade import program
from tests.upgrade.releases import RELEASES, environment_of


def run_program(stack, environment: Path, *arguments: str) -> None:
    command = [environment / "bin/python", "-P", program.__file__, *arguments]
    done = subprocess.run(command, env=stack.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def stop_and_leave_the_vms(stack) -> None:
    """As when a fleet's pods are replaced."""
    pids = [stack.pid(service) for service in SERVICES]
    stack.kill("supervisor")
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not any(map(is_alive, pids)), "the services to end")


def check_reports(client: Client) -> None:
    for name in program.SANDBOXES:
        report = client.reports.get(name)
        assert stays.EARLIER_RELEASE in report.gaps, name
        assert report.usage.cpu_seconds > 0, name
        # The release's commands have lost their arguments, and the later ones have not.
        assert {each.argv_truncated for each in report.commands} == {True, False}, name


def check_that_a_shell_needs_a_restart(box) -> None:
    with pytest.raises(SandmeshError, match="restart the sandbox"):
        box.shell("main").run("true")
    box.restart()
    box.shell("main").run("kept=yes")
    assert box.shell("main").run("echo $kept").text == "yes\n"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize(
    "stop",
    [
        pytest.param(lambda s: s.down(), id="down"),
        pytest.param(stop_and_leave_the_vms, id="live", marks=pytest.mark.slow),
    ],
)
def test_all_that_a_release_stored_opens_whole(sealed_internet, tmp_path, version, stop):  # noqa: F811
    release = environment_of(version)
    sealed_internet.reset()
    with start_stack(sealed_internet.environment, up=False) as stack:
        today = dict(stack.env)
        older = another_vmm(stack.settings, tmp_path / "vmm")
        stack.env |= {f"SANDMESH_{name.upper()}": str(path) for name, path in older.items()}
        stack.env["PATH"] = f"{release}/bin:{today['PATH']}"
        stack.up()
        assert Path(f"/proc/{stack.pid('worker')}/cmdline").read_text().startswith(f"{release}/")
        run_program(stack, release, "store")
        with Client(url=stack.url, api_key=stack.api_key) as client:
            older_version = client.workers.list()[0].driver_version
        stop(stack)

        stack.env = today
        for path in older.values():
            if path.is_relative_to(tmp_path):
                path.unlink()
        stack.up()
        put_off = stop is stop_and_leave_the_vms
        assert os.path.ismount(stack.home / "worker") != put_off
        assert ("VMs were still running" in stack.cli("doctor").stdout) == put_off
        with Client(url=stack.url, api_key=stack.api_key) as client:
            assert client.workers.list()[0].driver_version != older_version
            assert [client.get(name).state for name in program.SANDBOXES] == list(program.SANDBOXES)
            if put_off:
                # Of its layered template and snapshots, in a home that has no reflinks yet.
                for name in ("suspended", "running"):
                    paths = [change.path for change in client.get(name).changes()]
                    assert paths == ["/home/user/note", "/tmp/answer", "/tmp/ask"]
                (change,) = client.get("paused").changes("named", diff=True)
                assert "\n+paused\n" in change.diff
            run_program(stack, release, "check", "0")

            # Each now has a snapshot of today's, of a VM that is still the release's.
            for name in program.SANDBOXES:
                client.get(name).suspend()
        if put_off:
            stack.down()
            stack.up()
            assert os.path.ismount(stack.home / "worker")
        with Client(url=stack.url, api_key=stack.api_key) as client:
            run_program(stack, Path(sys.prefix), "check", "1")
            with client.create(snapshot="named", cold=True) as cold:
                assert cold.files.read("note") == b"running"
                assert not cold.processes()
            check_reports(client)
            # To the release's own snapshot, in which the counter had answered once.
            (box := client.get("paused")).rollback("named")
            assert (program.count(box), box.files.read("note")) == (2, b"running")
            if put_off:
                check_that_a_shell_needs_a_restart(box)
        sent = [seen.headers.get("authorization") for seen in sealed_internet.seen(kind="http")]
        assert sent == [f"Bearer {program.TOKEN}"] * 4

        # The release's own worker must not take the bare mount point for a new home.
        stack.down("--force")
        command = [release / "bin/python", "-P", "-m", "sandmesh_worker"]
        refused = subprocess.run(command, env=today, capture_output=True, text=True, timeout=120)
        assert (refused.returncode, "worker.json: it has format" in refused.stderr) == (78, True)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", RELEASES)
def test_what_a_release_put_in_a_bucket_wakes_on_a_worker_that_has_none_of_it(
    sealed_internet,  # noqa: F811
    version,
):
    release = environment_of(version)
    with start_s3() as s3, start_stack(sealed_internet.environment | s3.env(), up=False) as stack:
        today = dict(stack.env)
        stack.env["PATH"] = f"{release}/bin:{today['PATH']}"
        stack.up()
        run_program(stack, release, "store")
        stack.down()
        for name in ("cache", "bases", "images", "assets"):
            shutil.rmtree(stack.home / "worker" / name)
        stack.env = today
        stack.up()
        run_program(stack, release, "check", "0")
        with Client(url=stack.url, api_key=stack.api_key) as client:
            for name in program.SANDBOXES:
                client.get(name).suspend()
        run_program(stack, Path(sys.prefix), "check", "1")
