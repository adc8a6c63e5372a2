"""Talks to systemd: `systemctl`, and a service's notifications."""

import contextlib
import os
import socket
import subprocess

from sandmesh_common.errors import StartupError


def is_running() -> bool:
    """Whether systemd is this machine's init, by the test of sd_booted(3)."""
    return os.path.isdir("/run/systemd/system")


def systemctl(*arguments: str) -> None:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise StartupError(f"`systemctl {' '.join(arguments)}` failed: {cause}")


def status_text(unit: str) -> str:
    """What the unit last sent as its `STATUS`."""
    command = ["systemctl", "show", "--property=StatusText", "--value", unit]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


class Notifier:
    """Sends sd_notify(3) messages. It takes the socket out of the environment of our children."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def send(self, **fields: object) -> None:
        message = "".join(f"{name}={value}\n" for name, value in fields.items())
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(message.encode(), self._address)
