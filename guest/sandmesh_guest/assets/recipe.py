"""How a built-in template is made from Debian's packages."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandmesh_guest.assets.cache import PartSpec
from sandmesh_guest.assets.disks import make_read_only_disk
from sandmesh_guest.assets.tools import bootstrap, run_tool

_OPTIONS = (
    "--variant=apt",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/*",
    "--dpkgopt=path-exclude=/usr/share/man/*/*",
)
# What came from the build host, or would make two sandboxes alike.
_CLEAN_UP = """
rm -f /etc/resolv.conf /etc/hostname /etc/hosts /etc/machine-id /var/lib/dbus/machine-id
rm -f /etc/apt/apt.conf.d/*mmdebstrap /etc/dpkg/dpkg.cfg.d/*mmdebstrap
find /var/log -type f -delete
find /dev /run /tmp -mindepth 1 -delete
install -d -m 1777 /run/lock
"""


@dataclass(frozen=True)
class Recipe:
    """A built-in template: its packages, the script that sets them up, and its defaults."""

    name: str
    packages: tuple[str, ...]
    setup: str
    user: str
    cwd: str
    env: Mapping[str, str]
    # Free space that building it needs.
    needs_mib: int
    # The default size of its sandboxes. Zero leaves that to the platform.
    vcpus: int = 0
    memory_mib: int = 0
    disk_mib: int = 0
    # Run as root at each boot. It starts the template's daemons, and exits once they answer.
    service: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    # The template whose disk it shares, if the two differ only in their defaults.
    disk_of: str = ""

    @property
    def disk_name(self) -> str:
        return f"{self.disk_of or self.name}.ext4"

    @property
    def part(self) -> PartSpec:
        inputs = (_OPTIONS, self.packages, self.setup, _CLEAN_UP)
        name = self.disk_of or self.name
        return PartSpec(name, f"the {name} template", inputs, self._build, self.needs_mib)

    def _build(self, folder: Path) -> None:
        tree = folder / "tree"
        bootstrap(tree, (*_OPTIONS, f"--include={','.join(self.packages)}"))
        script = self.setup + _CLEAN_UP
        run_tool("chroot", tree, "/bin/sh", "-ec", script, label=f"setting up {self.name}")
        make_read_only_disk(folder / self.disk_name, tree, label="sandmesh-root")
        shutil.rmtree(tree)
