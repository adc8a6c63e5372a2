"""Images of real programs, mostly from Debian's packages, for the slow tests.

Tests have no network, so `python -m tests.support.debian_images` builds them beforehand.
"""

import operator
import re
import shutil
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import check_call

from sandmesh_common.settings import load_settings
from sandmesh_guest.assets.cache import PartSpec, ensure_part
from sandmesh_guest.assets.tools import bootstrap, run_tool
from tests.support.programs import program
from tests.templates.images import tar_of

_OPTIONS = (
    "--variant=apt",
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude=/usr/share/{name}/*/*" for name in ("doc", "locale", "man")),
)
_CLEAN_UP = "rm -f /etc/resolv.conf /etc/hostname; find /dev -mindepth 1 -delete"


@dataclass(frozen=True)
class DebianImage:
    """A root filesystem as a plain tar."""

    name: str
    packages: str
    setup: str = ":"
    # Downloaded to /debs with all that they need, for a test to install.
    uninstalled: str = ""

    def layer(self) -> Path:
        return _layer(self.name, (_OPTIONS, self, _CLEAN_UP), self._fill)

    def _fill(self, tree: Path) -> None:
        options = [*_OPTIONS, f"--include={self.packages.replace(' ', ',')}"]
        if self.uninstalled:
            download = (
                f'apt-get -qy -o Dir::Cache::archives="$1/debs" -d install {self.uninstalled}'
            )
            options.append(
                '--customize-hook=mkdir -p "$1/debs/partial"'
                f' && APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" {download}'
            )
        bootstrap(tree, options)
        run_tool("chroot", tree, "/bin/sh", "-ec", f"{self.setup}\n{_CLEAN_UP}")


def _layer(name: str, inputs: object, fill: Callable[[Path], None]) -> Path:
    def build(folder: Path) -> None:
        fill(tree := folder / "tree")
        run_tool("tar", "-c", "--numeric-owner", "-f", folder / "layer.tar", "-C", tree, ".")
        shutil.rmtree(tree)

    spec = PartSpec(name, f"the test image {name}", inputs, build, 6000)
    cache = load_settings(file=False).cache / "test-images"
    return ensure_part(cache, spec, print).asset("layer.tar").path


def other_makers_layer() -> Path:
    """Clients that bring their own roots: wheels in /wheels, conda, and a JDK in /unpacked/jdk."""
    wheels, conda = ("httpx", "requests", "uv"), ("conda", "nodejs", "openjdk>=21")

    def fill(tree: Path) -> None:
        download = ("download", "-q", "--only-binary=:all:", "--python-version=3.13")
        check_call([sys.executable, "-m", "pip", *download, "-d", tree / "wheels", *wheels])
        create = ("create", "-qy", "-c", "conda-forge", "--relocate-prefix", "/opt/conda")
        check_call([program("micromamba"), *create, "-p", tree / "opt/conda", *conda])
        shutil.move(tree / "opt/conda/lib/jvm", jdk := tree / "unpacked/jdk")
        shutil.rmtree(jdk / "jmods", ignore_errors=True)

    return _layer("other-makers", (wheels, conda), fill)


SLIM = DebianImage("slim", "ca-certificates curl wget")
POSTGRES = DebianImage(
    "postgres",
    "postgresql",
    """
    rm -r /usr/lib/*/libLLVM* /usr/lib/*/libz3* /usr/lib/postgresql/*/lib/bitcode /usr/share/i18n
    echo 'host all all all trust' > "$(echo /etc/postgresql/*/main/pg_hba.conf)"
    echo "listen_addresses = '*'" > "$(echo /etc/postgresql/*/main/conf.d)/test.conf"
    """,
)
CLIENTS = DebianImage(
    "clients",
    "apache2 ca-certificates cargo chromium chromium-headless-shell curl golang-go nodejs"
    " openssh-server python3-venv ruby sudo wget",
    "useradd --create-home --shell /bin/bash user; echo 'user ALL=NOPASSWD: ALL' >> /etc/sudoers",
    uninstalled="default-jre-headless docker.io docker-cli",
)


def postgres_over_slim() -> bytes:
    """The files that the server needs beyond `SLIM`'s, since an emulated guest unpacks slowly."""
    with tarfile.open(SLIM.layer()) as slim, tarfile.open(POSTGRES.layer()) as postgres:
        known = {(each.name, each.size) for each in slim}
        unused = re.compile(r"\./(usr/share/(?!postgresql|zoneinfo)|var/lib/dpkg/|.*/perl)")
        return tar_of(
            (each, postgres.extractfile(each).read() if each.isfile() else b"")
            for each in postgres
            if (each.name, each.size) not in known and not unused.match(each.name)
        )


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        layers = (CLIENTS.layer, SLIM.layer, POSTGRES.layer, other_makers_layer)
        list(pool.map(operator.call, layers))
