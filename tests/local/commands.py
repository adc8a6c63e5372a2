"""Runs the commands on a host that is worse than this one."""

import subprocess
import sys
from pathlib import Path

NOBODY = 65534
# Imported while still root, since Python itself may be installed where only root can read.
_AS_NOBODY = f"""
import os, sys
from sandmesh_local import cli
from sandmesh_local.commands import doctor, fleet, up
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
sys.exit(cli.main(sys.argv[1:]))
"""


def run_as_nobody(args, env):
    command = [sys.executable, "-c", _AS_NOBODY, *args]
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True)


def status_of(task: Path) -> dict[str, list[str]]:
    lines = (task / "status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def user_of(pid: int) -> int:
    return int(status_of(Path(f"/proc/{pid}"))["Uid"][0])


def run_after(preparation: str, args, env):
    """`preparation` is a shell command. Its mounts and firewall rules end with the run."""
    command = ["unshare", "--mount", "--net", "sh", "-ec"]
    command += [f'ip link set lo up; {preparation}; exec sandmesh "$@"', "sh", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)
