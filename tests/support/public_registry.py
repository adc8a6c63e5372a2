"""A real registry at https://registry.test on the test internet, for Docker in a guest."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandmesh_checks.harness.internet.layout import REGISTRY
from sandmesh_checks.harness.internet.namespace import Internet
from sandmesh_checks.harness.waiting import wait_until
from tests.support.programs import program
from tests.templates.images import Image
from tests.templates.registry import is_listening, serve_registry


@contextlib.contextmanager
def public_registry(internet: Internet, images: Mapping[str, Image]) -> Iterator[None]:
    """Serves each image as `registry.test/NAME`, with no password."""
    with tempfile.TemporaryDirectory() as name:
        folder, pem = Path(name), str(internet.folder / "server.pem")
        with serve_registry(folder) as private:
            for repository, image in images.items():
                private.push(repository, "latest", image)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": f"{REGISTRY}:443", "tls": {"certificate": pem, "key": pem}},
        }
        (folder / "public.yml").write_text(json.dumps(config))
        command = [*internet.enter, program("docker-registry"), "serve", folder / "public.yml"]
        with (
            (folder / "log").open("ab") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as server,
        ):
            try:
                wait_until(lambda: is_listening(REGISTRY, 443), "the registry to listen")
                yield
            finally:
                server.kill()
