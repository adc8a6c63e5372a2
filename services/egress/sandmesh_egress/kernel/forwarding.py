"""Turns on forwarding for the replies of direct flows, and for nothing else.

The node's `ip_forward` is never set. Once a sandbox has a direct rule, forwarding is turned on for
each interface that lacked it, and a rule drops whatever those would forward except to a slot.
"""

import contextlib
import re
from pathlib import Path

from sandmesh_common.files import write_atomically
from sandmesh_common.settings.egress import SLOT_INTERFACE_PREFIX

_INTERFACES = Path("/proc/sys/net/ipv4/conf")
_NOT_UPLINKS = ("all", "default", "lo")
# The name enters a rule. The kernel allows stranger ones, which get no forwarding.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.@:+=-]{1,15}")


def set_flag(sysctls: Path, interface: str, flag: str, on: bool) -> None:
    """Sets an interface's sysctl flag. `sysctls` is a writable view of the interfaces' folder."""
    with contextlib.suppress(FileNotFoundError):
        (sysctls / interface / flag).write_text("1" if on else "0")


def _forwards(interface: str) -> bool:
    try:
        return (_INTERFACES / interface / "forwarding").read_text().strip() != "0"
    except FileNotFoundError:
        return True


def node_is_router() -> bool:
    """Whether someone, such as Docker, has turned forwarding on for the whole node."""
    return _forwards("all")


def closed_uplinks() -> set[str]:
    """The interfaces, other than slots' and loopback, that have forwarding off."""
    return {
        name
        for name in (path.name for path in _INTERFACES.iterdir())
        if name not in _NOT_UPLINKS
        and not name.startswith(SLOT_INTERFACE_PREFIX)
        and _PLAIN_NAME.fullmatch(name)
        and not _forwards(name)
    }


class OpenedInterfaces:
    """The interfaces that this stack turned forwarding on for, remembered across its restarts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        names = path.read_text().split() if path.exists() else []
        self.names = frozenset(filter(_PLAIN_NAME.fullmatch, names))

    def remember(self, names: frozenset[str]) -> None:
        if names:
            write_atomically(self._path, "\n".join(sorted(names)).encode(), durable=False)
        else:
            self._path.unlink(missing_ok=True)
        self.names = names
