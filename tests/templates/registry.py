"""A real registry (Debian's docker-registry) on loopback, behind a password.

The shared `stack` lists `ADDRESS`, so with the fixture `registry` a test can call:

    client.templates.build("app", image=registry.busybox, login=registry.login)
"""

import base64
import contextlib
import json
import re
import socket
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import wait_until
from tests.support.programs import program
from tests.templates.images import MANIFEST_TYPE, Image, busybox_image, digest_of

HOST, PORT = "127.0.0.1", 15000
ADDRESS = f"{HOST}:{PORT}"
LOGIN = ("builder", "correct-horse-battery")
_BCRYPT_OF_PASSWORD = "$2b$04$e7qEEGVfoC0GYEWiqW3Q5e66dA/fkbx2TryhS.uf1GoexoQSe8RGO"


@dataclass(frozen=True)
class Registry:
    folder: Path
    login = LOGIN
    # See `busybox_image`.
    busybox = f"{ADDRESS}/team/busybox:1"

    def push(self, name: str, tag: str, image: Image) -> str:
        """Returns the image's reference."""
        for blob in image.blobs:
            location = _send("POST", f"http://{ADDRESS}/v2/{name}/blobs/uploads/")["Location"]
            _send("PUT", f"{location}&digest={digest_of(blob)}", blob)
        _send("PUT", f"http://{ADDRESS}/v2/{name}/manifests/{tag}", image.manifest, MANIFEST_TYPE)
        return f"{ADDRESS}/{name}:{tag}"

    def requests(self) -> list[str]:
        """The method and path of every request so far."""
        return re.findall(r'"([A-Z]+ /v2/\S*) HTTP/', (self.folder / "log").read_text())

    def stored(self, blob: bytes) -> Path:
        name = digest_of(blob).removeprefix("sha256:")
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"


def _send(method: str, url: str, data: bytes = b"", kind: str = "application/octet-stream"):
    credentials = base64.b64encode(":".join(LOGIN).encode()).decode()
    headers = {"Authorization": f"Basic {credentials}", "Content-Type": kind}
    with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)) as reply:
        return reply.headers


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextlib.contextmanager
def serve_registry(
    folder: Path, port: int = PORT, *, is_open: bool = False, **http: object
) -> Iterator[Registry]:
    """Two with one folder serve the same images. `http` is more of that part of its settings."""
    (folder / "htpasswd").write_text(f"{LOGIN[0]}:{_BCRYPT_OF_PASSWORD}\n")
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": f"{HOST}:{port}", **http},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
    }
    if is_open:
        del config["auth"]
    (folder / f"{port}.yml").write_text(json.dumps(config))
    command = [program("docker-registry"), "serve", folder / f"{port}.yml"]
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(lambda: is_listening(HOST, port), "the registry to listen")
            yield Registry(folder)
        finally:
            server.kill()


@pytest.fixture(scope="module")
def registry(tmp_path_factory) -> Iterator[Registry]:
    """For a module, since each that imports this has its own, and they share one port."""
    with serve_registry(tmp_path_factory.mktemp("registry")) as running:
        running.push("team/busybox", "1", busybox_image())
        yield running
