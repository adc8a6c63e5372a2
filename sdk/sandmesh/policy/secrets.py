"""Validates secrets and their attachments. No error here quotes a secret's value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandmesh.policy import limits
from sandmesh.policy.errors import RuleError
from sandmesh.policy.names import InvalidNameError, NamePattern, parse_port
from sandmesh.policy.paths import parse_path_prefix
from sandmesh.policy.rules import HTTP_PORT, HTTPS_PORT, parse_methods
from sandmesh.v1.network_pb2 import SecretAttachment, SecretFormat

if TYPE_CHECKING:
    from sandmesh.v1.secrets_pb2 import Secret

DEFAULT_SECRET_HEADER = "Authorization"

# Some servers take the host, path or method from these instead of from the request itself.
ROUTING_HEADERS = frozenset(
    {
        "forwarded",
        "x-forwarded-host",
        "x-forwarded-server",
        "x-forwarded-port",
        "x-forwarded-prefix",
        "x-forwarded-path",
        "x-forwarded-uri",
        "x-forwarded-url",
        "x-host",
        "x-http-destinationurl",
        "x-http-host-override",
        "x-http-method",
        "x-http-method-override",
        "x-method-override",
        "x-original-host",
        "x-original-method",
        "x-original-uri",
        "x-original-url",
        "x-override-url",
        "x-rewrite-url",
    }
)
_TRANSPORT_HEADERS = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_HEADER = re.compile(rf"[A-Za-z0-9_-]{{1,{limits.MAX_HEADER_NAME_CHARACTERS}}}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,255}")


@dataclass(frozen=True, slots=True)
class SecretHost:
    """A name pattern and port to which a secret may be sent."""

    pattern: NamePattern
    port: int

    def matches(self, name: str, port: int) -> bool:
        return port == self.port and self.pattern.matches(name)

    def __str__(self) -> str:
        return str(self.pattern) + ("" if self.port == HTTPS_PORT else f":{self.port}")


def parse_secret_hosts(hosts: Sequence[str]) -> tuple[SecretHost, ...]:
    if not 0 < len(hosts) <= limits.MAX_SECRET_HOSTS:
        raise RuleError(f"a secret needs 1 to {limits.MAX_SECRET_HOSTS} hosts", field="hosts")
    parsed = []
    for index, text in enumerate(hosts):
        try:
            parsed.append(_parse_host(text))
        except InvalidNameError as error:
            raise RuleError(str(error), field=f"hosts[{index}]", rule=text) from None
    return tuple(dict.fromkeys(parsed))


def _parse_host(text: str) -> SecretHost:
    text = re.sub(r"(?i)^https://", "", text.strip()).removesuffix("/")
    if "/" in text:
        raise InvalidNameError(
            "write name, *.name or name:port; a secret travels only over TLS, and its"
            " attachment's path_prefix narrows it to a path"
        )
    name, colon, port = text.partition(":")
    host = SecretHost(NamePattern.parse(name), parse_port(port) if colon else HTTPS_PORT)
    if host.port == HTTP_PORT:
        raise InvalidNameError("a secret travels only over TLS, and port 80 is plain HTTP")
    if host.pattern.wildcard and "." not in host.pattern.name:
        raise InvalidNameError("anyone can register a name under a top-level domain")
    return host


def check_secret_value(value: str) -> None:
    """Validates a value. Space around it, such as a file's last newline, is not part of it."""
    value = value.strip()
    if not 0 < len(value) <= limits.MAX_SECRET_BYTES:
        raise RuleError(f"a value has 1 to {limits.MAX_SECRET_BYTES} characters", field="value")
    if not (value.isascii() and value.isprintable()):
        raise RuleError("a value is one line of printable ASCII", field="value")


def check_secret(secret: "Secret") -> None:
    """Validates all of a secret but its name."""
    check_secret_value(secret.value)
    parse_secret_hosts(secret.hosts)
    header = secret.header or DEFAULT_SECRET_HEADER
    if not _HEADER.fullmatch(header):
        raise RuleError("it is not a header's name", field="header", rule=header)
    lower = header.lower().replace("_", "-")
    if lower in ROUTING_HEADERS | _TRANSPORT_HEADERS or lower.startswith("x-envoy-"):
        raise RuleError("that header routes or frames a request", field="header", rule=header)
    if secret.format not in SecretFormat.values():
        raise RuleError("the format is unknown", field="format")
    username = secret.username
    if username and secret.format != SecretFormat.SECRET_FORMAT_BASIC:
        raise RuleError("only the basic format has a username", field="username")
    if ":" in username or not username.isprintable():
        raise RuleError("a username is printable and has no colon", field="username")
    if len(username) > limits.MAX_USERNAME_CHARACTERS:
        cause = f"a username has at most {limits.MAX_USERNAME_CHARACTERS} characters"
        raise RuleError(cause, field="username")


def check_attachment(attachment: SecretAttachment) -> None:
    if not attachment.secret:
        raise RuleError("name the secret to attach", field="secret")
    variable = attachment.placeholder_env
    if variable and not _VARIABLE.fullmatch(variable):
        raise RuleError("it is not a variable's name", field="placeholder_env", rule=variable)
    try:
        methods = parse_methods(attachment.methods)
    except RuleError as error:
        raise RuleError(error.cause, field="methods") from None
    if "TRACE" in methods:
        raise RuleError("TRACE echoes its request, so it never gets a secret", field="methods")
    try:
        parse_path_prefix(attachment.path_prefix.strip())
    except RuleError as error:
        raise RuleError(error.cause, field="path_prefix", rule=attachment.path_prefix) from None
