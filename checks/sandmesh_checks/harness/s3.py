"""A real S3 service: one SeaweedFS process, with one bucket and one pair of keys.

It needs `weed` and `curl` on `PATH`.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandmesh_checks.harness.waiting import wait_until

BUCKET = "sandmesh"
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


class S3:
    """`enter` is a command that runs another in a namespace, such as `nsenter --net=PATH`.

    Only the S3 port listens on `address`. The rest stays on that namespace's loopback.
    """

    def __init__(self, folder: Path, address: str, enter: Sequence[str]) -> None:
        self.access_key, self.secret_key = secrets.token_hex(10), secrets.token_hex(20)
        self._folder, self._address, self._enter = folder, address, list(enter)
        self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self._process: subprocess.Popen[bytes] | None = None
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://{address}:{self.port}"
        identity = {
            "name": "worker",
            "credentials": [{"accessKey": self.access_key, "secretKey": self.secret_key}],
            "actions": [f"{action}:{BUCKET}" for action in ("Read", "Write", "List")],
        }
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        # Any volume after the first would wait 15 seconds for volume servers to join.
        (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")

    def env(self, prefix: str = "test") -> dict[str, str]:
        """A worker's settings."""
        return {
            "SANDMESH_STORE_URL": f"s3://{BUCKET}/{prefix}",
            "SANDMESH_STORE_ENDPOINT": self.endpoint,
            "SANDMESH_STORE_ACCESS_KEY": self.access_key,
            "SANDMESH_STORE_SECRET_KEY": self.secret_key,
        }

    def start(self) -> None:
        """Returns when an object can be stored. After `stop` it has what it had, 15 s later."""
        options = {
            **self._ports,
            "dir": self._folder,
            "ip": "127.0.0.1",
            "s3.ip.bind": self._address,
            "s3.config": self._folder / "identities.json",
            "s3.localSocket": self._folder / "s3.sock",
            "s3.port.iceberg": 0,
            "s3.iam": "false",
            "filer.localSocket": self._folder / "filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.resumeState": "false",
            "volume.max": 8,
            "volume.minFreeSpace": "64MiB",
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._enter, "weed", "-logtostderr", "server", "-s3", *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
            )
        wait_until(self._takes_objects, "SeaweedFS to take an object", interval=0.2, timeout=120)

    def wait_until_warm(self) -> None:
        """For its first 15 seconds, SeaweedFS holds back every write after the first."""
        wait_until(self._takes_objects, "SeaweedFS to warm up")

    def stop(self) -> None:
        """As a crash: connections are refused."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            for port in self._ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """As a hang: connections are accepted, and never answered."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _takes_objects(self) -> bool:
        assert self._process
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        filer = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/"
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3"]
        signed += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        signed += ["--user", f"{self.access_key}:{self.secret_key}"]
        probe = f"{self.endpoint}/{BUCKET}/ready"
        # The bucket is made behind the S3 service, since the keys may not make one.
        self._curl("-X", "POST", filer)
        return self._curl(*signed, "-X", "PUT", "--data-binary", "ready", probe)

    def _curl(self, *arguments: str) -> bool:
        command = [*self._enter, "curl", "-qfs", "--noproxy", "*", "-m", "10", *arguments]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0


@contextlib.contextmanager
def start_s3(address: str = "127.0.0.1", enter: Sequence[str] = ()) -> Iterator[S3]:
    folder = Path(tempfile.mkdtemp(prefix="sandmesh-s3-", dir="/var/tmp"))
    service = S3(folder, address, enter)
    try:
        service.start()
        yield service
    finally:
        service.stop()
        shutil.rmtree(folder)


def _free_ports(count: int) -> list[int]:
    """Below the range of outgoing connections, so that they are still free after a `stop`.

    SeaweedFS names sockets in /tmp after its ports, so they differ from one run to the next.
    """
    ports: set[int] = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(10000)))
            ports.add(probe.getsockname()[1])
    return list(ports)
