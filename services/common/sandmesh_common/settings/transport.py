"""Settings of the calls between services."""

import contextlib
import ipaddress
import re
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from sandmesh_common.settings.base import StackSettings
from sandmesh_common.settings.gateway import clean_listen

DEFAULT_PORT = 7072
_ENDPOINT = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9][a-z0-9._-]{0,252})(?::([0-9]{1,5}))?")
_NEED_TLS = (
    "rpc_advertise",
    "controller_address",
    "tokens_address",
    "node_ca_folder",
    "egress_ca_folder",
)


def parse_endpoint(text: str) -> str:
    """Gives `host:port`. Kubernetes hands out an IPv6 address without brackets."""
    text = text.strip().lower()
    with contextlib.suppress(ValueError):
        text = f"[{ipaddress.IPv6Address(text)}]"
    found = _ENDPOINT.fullmatch(text)
    if not found or not 1 <= (port := int(found[2] or DEFAULT_PORT)) <= 65535:
        raise ValueError(f"must be a host and perhaps a port, such as controller:{DEFAULT_PORT}")
    return f"{found[1]}:{port}"


class TransportSettings(StackSettings):
    tls_folder: Path | None = Field(
        None,
        description="This service's `tls.crt`, `tls.key` and `ca.crt`; on a worker, the "
        "credential with which nodes enrol. With it, services call each other over mutual TLS "
        "and not over Unix sockets.",
    )
    rpc_listen: str = Field(
        f"0.0.0.0:{DEFAULT_PORT}",
        description="Where the token service, the controller or a worker takes those calls.",
    )
    rpc_advertise: str = Field(
        "", description="The `host[:port]` at which the fleet reaches a worker, if not that."
    )
    controller_address: tuple[str, ...] = Field(
        (),
        description="The controllers: `host[:port]`, or several with commas. Calls are spread "
        "over every address of every name.",
    )
    tokens_address: tuple[str, ...] = Field((), description="The token services, likewise.")
    node_ca_folder: Path | None = Field(
        None, description="The CA with which the controller signs nodes' certificates."
    )
    egress_ca_folder: Path | None = Field(
        None,
        description="The CA with which the controller signs nodes' egress intermediates. Guests "
        "trust its `ca.crt`.",
    )
    node_certificate_seconds: float = Field(
        86400,
        ge=3,
        le=30 * 86400,
        description="How long both of those last, and so how long a node can do without any "
        "controller.",
    )
    drain_seconds: float = Field(
        5, ge=0, le=3600, description="How long a fleet's service lets calls finish after SIGTERM."
    )

    @field_validator("tls_folder", "node_ca_folder", "egress_ca_folder")
    @classmethod
    def _folder(cls, path: Path | None) -> Path | None:
        # Not resolved, since a rotation may swap a link.
        return path and path.expanduser().absolute()

    @field_validator("rpc_listen")
    @classmethod
    def _listener(cls, listen: str) -> str:
        return clean_listen(listen)

    @field_validator("rpc_advertise")
    @classmethod
    def _endpoint(cls, endpoint: str) -> str:
        return endpoint and parse_endpoint(endpoint)

    @field_validator("controller_address", "tokens_address", mode="before")
    @classmethod
    def _endpoints(cls, given: object) -> object:
        entries = given.split(",") if isinstance(given, str) else given
        if not isinstance(entries, list | tuple):
            return entries
        return [*dict.fromkeys(parse_endpoint(str(e)) for e in entries if str(e).strip())]

    @model_validator(mode="after")
    def _never_without_tls(self) -> Self:
        for name in _NEED_TLS:
            if getattr(self, name) and self.tls_folder is None:
                raise ValueError(f"SANDMESH_{name.upper()} needs SANDMESH_TLS_FOLDER")
        return self
