"""Images of real programs from Debian's packages, for the slow tests.

Tests have no network, so `python -m tests.support.debian_images` builds them beforehand.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sandmesh_common.settings import load_settings
from sandmesh_guest.assets.cache import PartSpec, ensure_part
from sandmesh_guest.assets.tools import bootstrap, run_tool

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
        inputs = (_OPTIONS, self, _CLEAN_UP)
        spec = PartSpec(self.name, f"the test image {self.name}", inputs, self._build, 6000)
        cache = load_settings(file=False).cache / "test-images"
        return ensure_part(cache, spec, print).asset("layer.tar").path

    def _build(self, folder: Path) -> None:
        options = [*_OPTIONS, f"--include={self.packages.replace(' ', ',')}"]
        if self.uninstalled:
            download = (
                f'apt-get -qy -o Dir::Cache::archives="$1/debs" -d install {self.uninstalled}'
            )
            options.append(
                '--customize-hook=mkdir -p "$1/debs/partial"'
                f' && APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" {download}'
            )
        bootstrap(tree := folder / "tree", options)
        run_tool("chroot", tree, "/bin/sh", "-ec", f"{self.setup}\n{_CLEAN_UP}")
        run_tool("tar", "-c", "--numeric-owner", "-f", folder / "layer.tar", "-C", tree, ".")
        shutil.rmtree(tree)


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

if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(DebianImage.layer, (CLIENTS, SLIM, POSTGRES)))
