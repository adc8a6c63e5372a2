"""Real services as a fleet's processes, each on a loopback address and with a home of its own."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common import pki
from sandmesh_common.settings import load_settings
from tests.support.postgres import NOBODY, UNPRIVILEGED

PASSWORD = "a password for the tests"
API_KEY = "smk_" + "5a" * 32
_CONFINE = 'mount --bind "$0" "$0" && mount -o remount,bind,ro / && exec "$@"'
_hosts = (f"127.77.{number >> 8}.{number & 255}" for number in itertools.count(1))


def new_host() -> str:
    return next(_hosts)


def environment(**settings) -> dict[str, str]:
    return {f"SANDMESH_{name.upper()}": str(value) for name, value in settings.items()}


class Replica:
    def __init__(self, service: str, host: str, home: Path, settings: dict, prefix=()) -> None:
        self.service, self.host, self.home = service, host, home
        self.probes = f"{host}:{9091 if service == 'egress' else 9090}"
        self.env = {"PATH": os.environ["PATH"]} | environment(
            home=home, metrics_listen=self.probes, **settings
        )
        self.command = [*prefix, sys.executable, "-P", "-m", f"sandmesh_{service}"]
        self._log = home.with_name(f"{home.name}-{service}.log")

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stderr=log)

    def wait_ready(self) -> None:
        wait_until(self.is_ready, f"{self.service} to be ready", timeout=150)

    def is_ready(self) -> bool:
        assert self.process.poll() is None, self.log()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.probes}/readyz", timeout=5):
                return True
        except urllib.error.HTTPError as error:
            error.close()
        except OSError:
            pass
        return False

    def stop(self, number: int = signal.SIGKILL) -> int:
        self.process.send_signal(number)
        return self.process.wait(60)

    def log(self) -> str:
        return self._log.read_text()


class Fleet:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pki = folder / "pki"
        self.replicas: list[Replica] = []
        pki.create(self.pki)

    def add(self, service: str, host: str, *, confined: bool = False, **settings) -> Replica:
        """A `confined` one is as in a pod: not root, and only its home can be written."""
        home, prefix = self.folder / host, []
        home.mkdir(exist_ok=True)
        if confined:
            os.chown(home, NOBODY, NOBODY)
            settings["run_folder"] = home / "run"
            prefix = ["unshare", "--mount", "sh", "-c", _CONFINE, home, *UNPRIVILEGED]
        own = {"rpc_listen": f"{host}:7072", "tls_folder": self.pki / service}
        own |= {
            "gateway": {"listen": f"{host}:7070", "data_listen": f"{host}:7071"},
            "controller": {
                "node_ca_folder": self.pki / "node-ca",
                "egress_ca_folder": self.pki / "egress-ca",
            },
            "worker": {"tls_folder": self.pki / "node"},
            "egress": {"tls_folder": ""},
        }.get(service, {})
        self.replicas.append(Replica(service, host, home, own | settings, prefix))
        return self.replicas[-1]

    def bootstrap(self, tokens: Replica) -> None:
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "key").write_text(API_KEY)
        files = ("--password-file", self.folder / "password", "--api-key-file", self.folder / "key")
        command = [sys.executable, "-P", "-m", "sandmesh", "bootstrap", *files]
        env = tokens.env | environment(metrics_listen="")
        subprocess.run(command, env=env, check=True, timeout=120)


@contextlib.contextmanager
def open_fleet():
    with tempfile.TemporaryDirectory(prefix="sandmesh-fleet-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        fleet = Fleet(Path(folder))
        try:
            yield fleet
            for replica in fleet.replicas:
                assert "Traceback" not in replica.log(), replica.log()
        finally:
            for replica in fleet.replicas:
                if hasattr(replica, "process"):
                    replica.stop()
                shutil.rmtree(load_settings(replica.env).run_dir, ignore_errors=True)
