"""The one parser of host names, for rules, DNS questions, SNI and Host headers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address

import idna

from sandmesh.policy.errors import quote

MAX_NAME_CHARACTERS = 253
MAX_PORT = 65535

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
# `inet_aton` and URL parsers read a name that ends like this as an address.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[0-9]{1,5}")


class InvalidNameError(ValueError):
    """The text is not a valid host name. The message says why."""


def parse_name(text: str | bytes) -> str:
    """Validates a host name, and returns it in lower-case ASCII without a final dot.

    Bytes come from the wire, where an international name is already in its `xn--` form.
    """
    if len(text) > 4 * MAX_NAME_CHARACTERS:
        raise InvalidNameError(f"a name has at most {MAX_NAME_CHARACTERS} characters")
    if isinstance(text, bytes):
        if not text.isascii():
            raise InvalidNameError("a name on the wire must be ASCII")
        text = text.decode()
    elif not text.isascii():
        text = _to_ascii(text)
    name = text.lower().removesuffix(".")
    if not name:
        raise InvalidNameError("the name is empty")
    if len(name) > MAX_NAME_CHARACTERS:
        raise InvalidNameError(f"a name has at most {MAX_NAME_CHARACTERS} characters")
    labels = name.split(".")
    for label in labels:
        if not _LABEL.fullmatch(label):
            raise InvalidNameError(
                f"{quote(label)} cannot be part of a name: between dots go 1 to 63 letters,"
                " digits, underscores and inner hyphens"
            )
    if _NUMBER.fullmatch(labels[-1]):
        raise InvalidNameError("a name cannot end in a number")
    return name


def parse_labels(labels: Iterable[bytes]) -> str:
    """Parses the name in a DNS question from its labels, which must not hide a dot."""
    parts = list(labels)
    if any(b"." in label for label in parts):
        raise InvalidNameError("a label cannot hold a dot")
    return parse_name(b".".join(parts))


def parse_port(text: str) -> int:
    if not _PORT.fullmatch(text) or not 0 < int(text) <= MAX_PORT:
        raise InvalidNameError(f"{quote(text)} is not a port from 1 to {MAX_PORT}")
    return int(text)


def parse_host(text: str | bytes) -> str | IPv4Address:
    """Parses a host name, or an IPv4 address in plain dotted form."""
    try:
        return parse_name(text)
    except InvalidNameError as error:
        try:
            return IPv4Address(text.decode() if isinstance(text, bytes) else text)
        except ValueError:
            raise error from None


def parse_authority(authority: bytes) -> tuple[str | IPv4Address, int | None]:
    """Parses a Host header into its host, and its port if it has one."""
    host, colon, port = authority.partition(b":")
    return parse_host(host), parse_port(port.decode("latin-1")) if colon else None


def _to_ascii(text: str) -> str:
    try:
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        return ".".join(
            label if label.isascii() else idna.alabel(label).decode() for label in labels
        )
    except UnicodeError:
        raise InvalidNameError("it is not a valid international name") from None


@dataclass(frozen=True, slots=True)
class NamePattern:
    """Matches one name, or with `wildcard`, every name below it at any depth."""

    name: str
    wildcard: bool = False

    @classmethod
    def parse(cls, text: str) -> "NamePattern":
        if text in ("*", "*.*", "**"):
            raise InvalidNameError(
                "to allow every public destination, give --allow-public (to `create`, `run` or"
                " `egress set`), or set allow_public"
            )
        rest = text.removeprefix("*.")
        if "*" in rest:
            raise InvalidNameError("a wildcard is a whole first label, as in *.example.com")
        if text.startswith("."):
            raise InvalidNameError("for the names below a domain, write *.example.com")
        return cls(parse_name(rest), wildcard=rest != text)

    def matches(self, name: str) -> bool:
        return name.endswith("." + self.name) if self.wildcard else name == self.name

    def overlaps(self, other: "NamePattern") -> bool:
        """Whether some name matches both patterns."""
        return (
            self == other
            or (self.wildcard and self.matches(other.name))
            or (other.wildcard and other.matches(self.name))
        )

    def __str__(self) -> str:
        return f"*.{self.name}" if self.wildcard else self.name
