"""Configures the clients and logins that begin without a command's environment."""

import binascii
import os
from contextlib import suppress

from sandmesh_guest.system_files import read_file
from sandmesh_guest.trust import locations
from sandmesh_guest.trust.locations import BUNDLE
from sandmesh_guest.trust.stores import Stores

_BROWSERS = ("chromium", "opt/chrome", "opt/chrome_for_testing", "opt/edge")
# An older uv refuses this setting, and shows the line.
# So commands, which do not need it, find an empty file first. uv reads only one of the system's.
UV_FOLDER = "/etc/uv"
_FOR_COMMANDS = "/usr/local/share/sandmesh/xdg"
_UV_FILES = {
    "/etc/xdg/uv/uv.toml": b"system-certs = true  # For Sandmesh. Before uv 0.11: native-tls\n",
    f"{_FOR_COMMANDS}/uv/uv.toml": b"# Commands have SSL_CERT_FILE instead.\n",
}
ENVIRONMENT = {**locations.ENVIRONMENT, "XDG_CONFIG_DIRS": f"{_FOR_COMMANDS}:/etc/xdg"}


def configure(stores: Stores) -> None:
    """Writes the files also for programs that are not installed yet."""
    write = stores.edits.write
    names, lines = " ".join(ENVIRONMENT), [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    write("/etc/sudoers.d/sandmesh-ca", f'Defaults env_keep += "{names}"\n'.encode(), 0o440)
    defaults = "".join(
        f"export {name}=${{{name}:-{value}}}\n" for name, value in ENVIRONMENT.items()
    )
    write("/etc/profile.d/sandmesh-ca.sh", defaults.encode())
    # PAM reads it, for SSH, cron and su.
    own = read_file("/etc/environment").splitlines()
    taken = {line.removeprefix(b"export ").partition(b"=")[0].strip() for line in own}
    added = [line for line in map(str.encode, lines) if line.partition(b"=")[0] not in taken]
    write("/etc/environment", b"\n".join([*own, *added, b""]))

    write("/etc/conda/condarc.d/sandmesh-ca.yaml", f"ssl_verify: {BUNDLE}\n".encode())
    if not os.path.exists(pip := "/etc/xdg/pip/pip.conf"):
        write(pip, f"[global]\ncert = {BUNDLE}\n".encode())
    encoded = (binascii.b2a_base64(each.der, newline=False) for each in stores.certificates)
    policy = b'{"CACertificates": ["%s"]}\n' % b'", "'.join(encoded)
    for browser in _BROWSERS:
        write(f"/etc/{browser}/policies/managed/sandmesh-ca.json", policy)
    stores.add_to_browsers([*locations.homes(), "/etc/skel/"])

    if os.path.exists(UV_FOLDER) or any(
        read_file(path) not in (b"", content) for path, content in _UV_FILES.items()
    ):
        give_way_for_uv()
    else:
        for path, content in _UV_FILES.items():
            write(path, content)


def give_way_for_uv() -> None:
    """Removes our files for uv, which would hide the user's own."""
    for path, content in _UV_FILES.items():
        if read_file(path) == content:
            with suppress(OSError):
                os.unlink(path)
