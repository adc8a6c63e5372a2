"""Turns attached secrets into the request headers that the proxy adds."""

import base64
from dataclasses import dataclass, field
from urllib.parse import quote

from sandmesh.policy import DEFAULT_SECRET_HEADER, check_secret, parse_secret_hosts
from sandmesh.policy.paths import RequestPath, parse_path_prefix
from sandmesh.policy.rules import parse_methods
from sandmesh.policy.secrets import SecretHost
from sandmesh.v1.network_pb2 import SecretFormat
from sandmesh.v1.secrets_pb2 import Secret
from sandmesh_common.internal.v1.egress_pb2 import Credential

# Both answer with the request that they received.
_ECHOING_METHODS = frozenset({"TRACE", "TRACK"})
# E2B's rules add ordinary headers too, as raw inline secrets. A response's own headers have values
# such as `1` and `application/json`, and would be removed for containing them.
_MIN_TRACE_CHARACTERS = 6
_NEGOTIATION_HEADERS = frozenset(
    {"accept", "accept-encoding", "accept-language", "cache-control", "content-type"}
)


@dataclass(frozen=True, slots=True)
class SecretHeader:
    """A secret's header, and the hosts, methods and paths that get it."""

    secret: str
    hosts: tuple[SecretHost, ...]
    methods: frozenset[str]
    path_prefix: str
    header: str
    value: str = field(repr=False)
    # The forms in which a response header could give the secret away.
    traces: tuple[str, ...] = field(repr=False)

    @classmethod
    def from_credential(cls, credential: Credential) -> "SecretHeader":
        check_secret(
            Secret(
                value=credential.value,
                hosts=credential.hosts,
                header=credential.header,
                format=credential.format,
                username=credential.username,
            )
        )
        secret = credential.value.strip()
        header = (credential.header or DEFAULT_SECRET_HEADER).lower()
        ordinary = len(secret) < _MIN_TRACE_CHARACTERS or header in _NEGOTIATION_HEADERS
        from_rule = credential.inline and credential.format == SecretFormat.SECRET_FORMAT_RAW
        traces = [] if from_rule and ordinary else [secret, quote(secret, safe="")]
        match credential.format:
            case SecretFormat.SECRET_FORMAT_RAW:
                value = secret
            case SecretFormat.SECRET_FORMAT_BASIC:
                encoded = base64.b64encode(f"{credential.username}:{secret}".encode()).decode()
                value = f"Basic {encoded}"
                traces += [encoded.rstrip("="), quote(encoded.rstrip("="), safe="")]
            case _:
                value = f"Bearer {secret}"
        return cls(
            secret=credential.attachment.secret,
            hosts=parse_secret_hosts(credential.hosts),
            methods=parse_methods(credential.attachment.methods),
            path_prefix=parse_path_prefix(credential.attachment.path_prefix.strip()),
            header=header,
            value=value,
            traces=tuple(dict.fromkeys(traces)),
        )

    @property
    def scope(self) -> tuple[object, ...]:
        """Identifies the attachment without its value, so a rotation does not change it."""
        return self.secret, self.hosts, self.methods, self.path_prefix

    def is_for_host(self, name: str, port: int) -> bool:
        return any(host.matches(name, port) for host in self.hosts)

    def is_for_request(self, method: str, path: RequestPath) -> bool:
        return (
            method.upper() not in _ECHOING_METHODS
            and (not self.methods or method in self.methods)
            and path.surely_under(self.path_prefix)
        )
