"""A real stack, started as a user starts it, with a home and ports of its own."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.failure import Failure, expect
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.settings import load_settings

SERVICES = ("gateway", "tokens", "controller", "worker", "egress")
# The first `up` of a home cold-boots a guest, on a machine that may be doing much else.
UP_SECONDS = 620
COMMAND_SECONDS = 120
LOG_TAIL_LINES = 25
# Not /tmp, which may be in memory or forbid the device nodes that a jail needs.
HOMES = Path("/var/tmp")
# Settings of the caller that describe the machine rather than a stack.
MACHINE_SETTINGS = (
    "SANDMESH_CACHE",
    "SANDMESH_DRIVER",
    "SANDMESH_FIRECRACKER",
    "SANDMESH_JAILER",
    "SANDMESH_ALLOW_VULNERABLE_KERNEL",
)

# The stacks that exist now. A failed test's report shows their logs.
live_stacks: list["Stack"] = []


class Stack:
    """Drives one temporary stack through the command line, and inspects or kills its services."""

    def __init__(self, home: Path, env: Mapping[str, str]) -> None:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SANDMESH_", "SUDO_")) or name.startswith(MACHINE_SETTINGS)
        }
        listen, data_listen = free_ports(2)
        self.home = home
        # With this environment, the command line and the SDK find this stack through its profile.
        self.env = {
            **inherited,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SANDMESH_HOME": str(home),
            "SANDMESH_LISTEN": f"127.0.0.1:{listen}",
            "SANDMESH_DATA_LISTEN": f"127.0.0.1:{data_listen}",
            **env,
        }
        self.settings = load_settings(self.env)
        self.url = self.settings.management_url
        self.data_url = self.settings.data_plane_url

    @property
    def api_key(self) -> str:
        """The first key, which has every scope."""
        return str(tomllib.loads((self.home / "profile.toml").read_text())["api_key"])

    @property
    def admin_name(self) -> str:
        return str(self._credentials()["username"])

    @property
    def admin_password(self) -> str:
        return str(self._credentials()["password"])

    def cli(
        self,
        *args: str,
        stdin: bytes | str = b"",
        env: Mapping[str, str] | None = None,
        timeout: float = COMMAND_SECONDS,
    ) -> subprocess.CompletedProcess[str]:
        """Runs `sandmesh`, and does not raise if it fails. Output is text, with nothing lost."""
        env = self.env | dict(env or {})
        # A `PATH` that starts with another installation runs that one.
        python = shutil.which(Path(sys.executable).name, path=env["PATH"].partition(":")[0])
        result = subprocess.run(
            [python or sys.executable, "-P", "-m", "sandmesh", *args],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            env=env,
            capture_output=True,
            timeout=timeout,
        )
        stdout, stderr = (
            b.decode(errors="surrogateescape") for b in (result.stdout, result.stderr)
        )
        return subprocess.CompletedProcess(result.args, result.returncode, stdout, stderr)

    def up(self) -> subprocess.CompletedProcess[str]:
        return self._succeed("up", timeout=UP_SECONDS)

    def down(self, *args: str) -> subprocess.CompletedProcess[str]:
        return self._succeed("down", *args, timeout=UP_SECONDS)

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self.cli("status", "--json").stdout))

    def pid(self, service: str) -> int:
        """The process of a service, or of the `supervisor`. Waits while it is being restarted."""
        what = f"{service} to have a process"
        return int(wait_until(lambda: self._record(service).get("pid"), what))

    def kill(self, service: str, number: int = signal.SIGKILL) -> int:
        """Signals a service and returns the pid that it had. After a SIGKILL, it has ended."""
        pid = self.pid(service)
        os.kill(pid, number)
        if number == signal.SIGKILL:
            wait_until(lambda: not is_alive(pid), f"{service} to end")
        return pid

    def wait_healthy(self, timeout: float = 120) -> None:
        wait_until(
            lambda: all(self._record(service).get("healthy") for service in SERVICES),
            "every service to be healthy",
            timeout=timeout,
        )

    def log(self, service: str) -> str:
        path = self.home / "logs" / f"{service}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def log_tails(self) -> str:
        tails = {
            name: self.log(name).splitlines()[-LOG_TAIL_LINES:]
            for name in ("supervisor", *SERVICES)
        }
        return "\n".join(f"== {name}\n" + "\n".join(tail) for name, tail in tails.items() if tail)

    def _record(self, name: str) -> dict[str, Any]:
        """What the supervisor says of a process that is really there. Cheaper than `status`."""
        try:
            state = json.loads((self.settings.run_dir / "status.json").read_text())
        except FileNotFoundError:
            return {}
        records = {record["name"]: record for record in [state["supervisor"], *state["services"]]}
        record = records[name]
        return record if record["pid"] and is_alive(record["pid"]) else {}

    def _credentials(self) -> dict[str, Any]:
        return dict(json.loads((self.home / "local" / "credentials.json").read_text()))

    def _succeed(self, *args: str, timeout: float) -> subprocess.CompletedProcess[str]:
        result = self.cli(*args, timeout=timeout)
        expect(
            result.returncode == 0,
            f"sandmesh {' '.join(args)} failed:\n{result.stdout}{result.stderr}{self.log_tails()}",
        )
        return result


@contextlib.contextmanager
def start_stack(
    env: Mapping[str, str] | None = None,
    *,
    up: bool = True,
    parent: Path = HOMES,
    prefix: str = "sandmesh-test-",
) -> Iterator[Stack]:
    """Yields a running stack (or, without `up`, one that was never started), then removes it.

    Fails if `sandmesh down` leaves anything on the host.
    """
    home = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, home, ignore_errors=True)
        stack = Stack(home, env or {})
        live_stacks.append(stack)
        undo.callback(live_stacks.remove, stack)
        undo.callback(_remove_what_is_left, stack)
        undo.callback(stack.down, "--force")
        if up:
            stack.up()
        try:
            yield stack
        except Exception as error:
            error.add_note(stack.log_tails())
            raise


def free_ports(count: int) -> list[int]:
    """Finds free ports below the ephemeral range, where no outgoing connection can take one."""
    taken = {url.rpartition(":")[2] for s in live_stacks for url in (s.url, s.data_url)}
    ports = []
    for port in range(17070, 18000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if str(port) not in taken:
                ports.append(port)
        if len(ports) == count:
            return ports
    raise Failure("no free port")


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _remove_what_is_left(stack: Stack) -> None:
    """Removes whatever the stack leaked on the host, and then fails if there was any."""
    settings = stack.settings
    left = leaks.everything(settings)
    if not left:
        return
    for pid in leaks.processes(settings):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not leaks.processes(settings), "leaked processes to end")
    for point in reversed(leaks.mounts(settings)):
        subprocess.run(["umount", "--lazy", point], check=False)
    # A volume's loop device goes with its last mount, and with the files that were open in it.
    with contextlib.suppress(Failure):
        wait_until(lambda: not leaks.loop_devices(settings), "leaked loop devices to detach")
    for cgroup in leaks.cgroups(settings):
        with contextlib.suppress(OSError):
            cgroup.rmdir()
    shutil.rmtree(settings.run_dir, ignore_errors=True)
    raise Failure("the stack left behind:\n" + "\n".join([*left, stack.log_tails()]))
