"""The systemd unit: its text, and a stack under a real systemd through real reboots."""

import json
import os
import subprocess
import sys

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import StartupError
from sandmesh_common.settings import load_settings
from sandmesh_local.stack import unit
from tests.local.fakes import FakeServices
from tests.local.systemd_machine import new_machine

# Each of these means something to systemd or to a shell.
ODD = """a b %h $HOME ${PATH} 'it' "so" ; #é \\n\\"""
REMEMBER = "sandmesh create --alias box; sandmesh exec box -- sh -c 'echo kept > /dev/shm/mark'"
RECALL = "sandmesh exec box -- cat /dev/shm/mark"
STATE = "systemctl show --value --property=ActiveState,NRestarts 'sandmesh*.service'"


def test_systemd_accepts_the_unit_and_reads_its_paths_as_text(tmp_path):
    home, installation = tmp_path / ODD, tmp_path / "venv" / ODD
    installation.mkdir(parents=True)
    (installation / "bin").mkdir()
    (installation / "bin/python").symlink_to(os.path.realpath(sys.executable))
    for name in ("lib", "pyvenv.cfg"):
        (installation / name).symlink_to(f"{sys.prefix}/{name}")
    command = [installation / "bin/python", "-m", "sandmesh", "service", "show"]
    env = {"PATH": os.environ["PATH"], "SANDMESH_HOME": str(home), "SYSTEMD_LOG_LEVEL": "debug"}
    path = tmp_path / "sandmesh.service"
    path.write_bytes(subprocess.run(command, env=env, capture_output=True, check=True).stdout)

    verify = ["systemd-analyze", "verify", "--man=no", path]
    done = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{path}:" not in done.stderr
    # At this level it prints the unit as it has understood it.
    for folder in (home, installation):
        assert f"RequiresMountsFor: {folder} (" in done.stdout


def test_the_units_variables_mean_the_same_anywhere_and_leave_out_the_rest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.toml").write_text("pool_size = 3")
    given = {"SANDMESH_HOME": "home", "SANDMESH_CONFIG": "my.toml", "SANDMESH_LOG_LEVEL": "DEBUG\r"}
    given |= {"https_proxy": "http://proxy.test", "SANDMESH_API_KEY": "mine", "TOKEN": "mine"}
    settings = load_settings(given)
    variables = unit.unit_variables(settings, given)
    monkeypatch.chdir("/")
    assert load_settings(variables) == settings
    assert variables["https_proxy"] == "http://proxy.test"
    assert "mine" not in variables.values()


def test_a_path_that_a_unit_cannot_hold_is_refused(tmp_path):
    with pytest.raises(StartupError, match="systemd cannot name the path"):
        unit.unit_text(load_settings({"SANDMESH_HOME": f"{tmp_path}/a\nExecStartPre=false"}))


def status(machine, **env):
    return json.loads(machine.run("sandmesh status --json", check=False, **env).stdout)


def pids(report):
    return [service["pid"] for service in report["services"]]


def vmm(machine) -> str:
    """The pid of the one sandbox's VMM."""
    (pid,) = set(
        machine.run("cat $(find /sys/fs/cgroup -path '*/sandmesh-*/*/cgroup.procs')").stdout.split()
    )
    return pid


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_sandboxes_keep_their_memory_through_reboots_with_and_without_the_unit():
    with new_machine() as machine:
        machine.boot()
        # As in a login session, all of whose processes get SIGTERM and SIGHUP at once.
        in_session = "systemd-run --scope -p After=basic.target -p SendSIGHUP=yes sandmesh up"
        machine.run(f"export SANDMESH_POOL_SIZE=0; {in_session}; {REMEMBER}")
        machine.reboot()
        assert status(machine)["state"] == "down"
        assert "1 sandbox woke" in machine.run(in_session, SANDMESH_POOL_SIZE="0").stdout

        before = vmm(machine)
        machine.run("sandmesh service install", SANDMESH_POOL_SIZE="0")
        for pid in pids(status(machine)):
            assert "/sandmesh.service" in machine.run(f"cat /proc/{pid}/cgroup").stdout
        machine.run("kill -9 $(systemctl show --value --property=MainPID sandmesh)")
        restarted = "1\nactive\n"
        wait_until(lambda: machine.run(STATE).stdout == restarted, "a restart", timeout=300)
        assert (vmm(machine), machine.run(RECALL).stdout) == (before, "kept\n")

        machine.run("systemctl restart sandmesh")
        assert vmm(machine) != before
        machine.reboot()
        assert vmm(machine)
        assert machine.run(RECALL).stdout == "kept\n"
        assert "Failed" not in (machine.shared / "console").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_up_down_and_status_work_beside_the_unit_of_any_home():
    env = {"SANDMESH_HOME": f"/var/lib/{ODD}", "PYTHONPATH": "/test/fakes"}
    with new_machine() as machine:
        fakes = FakeServices(machine.shared)
        machine.boot()
        machine.run("sandmesh service install", **env, SANDMESH_LISTEN="127.0.0.1:7080")
        first = status(machine, **env)
        assert (first["state"], first["url"]) == ("up", "http://127.0.0.1:7080")
        assert machine.run("stat -c %a /etc/sandmesh/*").stdout == "600\n"

        machine.run(f"kill -9 {first['supervisor_pid']}")
        wait_until(lambda: status(machine, **env)["state"] == "up", "another supervisor")
        assert pids(status(machine, **env)) == pids(first)

        state = f"systemctl is-active {first['unit']}"
        fakes.set_fault("park", "sbx_1: the disk is full")
        assert machine.run("sandmesh down", check=False, **env).returncode == 1
        machine.run(f"{state}; systemctl stop {first['unit']}")
        assert status(machine, **env)["state"] == "down"
        fakes.set_fault("park", "")

        fakes.set_fault("tokens.misconfigured", "the cause")
        assert "sandmesh: the cause" in machine.run("sandmesh up", check=False, **env).stderr
        fakes.set_fault("tokens.misconfigured", "")
        assert first["url"] in machine.run(f"sandmesh down; sandmesh up; {state}", **env).stdout
        assert machine.run(f"sandmesh down >&2; ! {state}", **env).stdout == "inactive\n"

        machine.run("sandmesh service uninstall", **env)
        assert (
            machine.run("find /etc/systemd -name 'sandmesh*'; [ ! -e /etc/sandmesh ]").stdout == ""
        )
        machine.run(f"echo '[Unit]' > /etc/systemd/system/{first['unit']}")
        refused = machine.run("sandmesh service install", check=False, **env)
        assert "not one that Sandmesh wrote" in refused.stderr
