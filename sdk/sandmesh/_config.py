"""Resolves a client's address, API key and trusted certificates."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from sandmesh import _limits
from sandmesh._text import decode_saved
from sandmesh.errors import ConfigurationError
from sandmesh.profile import Profile, load_profile, profile_path

DEFAULT_URL = "http://127.0.0.1:7070"
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Endpoint:
    """A server's scheme, host and port."""

    scheme: str
    host: str
    port: int
    tls_name: str = field(default="", compare=False)
    """The name that its certificate must be for, if that is not `host`."""

    @classmethod
    def parse(cls, url: str, source: str) -> "Endpoint":
        """Parses the origin of a URL or a bare `host:port`. `source` names it in an error."""
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            if parts.scheme in _DEFAULT_PORTS and parts.hostname and "@" not in parts.netloc:
                return cls(parts.scheme, parts.hostname, port)
        except (KeyError, ValueError):
            pass
        # The text is not quoted: a misplaced key or password must not reach a log.
        raise ConfigurationError(f"{source} is not a URL such as {DEFAULT_URL}")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified


@dataclass(frozen=True)
class Config:
    """A client's resolved settings."""

    endpoint: Endpoint
    data_endpoint: Endpoint | None
    """Used instead of the address in a session."""
    api_key: str = field(repr=False)
    roots: bytes | None = field(default=None, repr=False)
    """Trusted for `https`, in place of the public roots."""


def resolve_config(
    url: str | None,
    api_key: str | None,
    environment: Mapping[str, str] = os.environ,
    ca_file: str | os.PathLike[str] | None = None,
) -> Config:
    """Takes each setting from the arguments, else the environment, else the profile."""

    def variable(name: str) -> str:
        return environment.get(name, "").strip()

    endpoint = data_endpoint = None
    if url is not None:
        endpoint = Endpoint.parse(url, "url")
    elif variable("SANDMESH_URL"):
        endpoint = Endpoint.parse(variable("SANDMESH_URL"), "SANDMESH_URL")
        if variable("SANDMESH_DATA_URL"):
            data_endpoint = Endpoint.parse(variable("SANDMESH_DATA_URL"), "SANDMESH_DATA_URL")
    # An empty key from the caller must not fall back to another, perhaps stronger, one.
    key = variable("SANDMESH_API_KEY") if api_key is None else api_key.strip()
    wants_key = api_key is None and not key
    roots = None
    if profile := _load_profile(environment, needed=endpoint is None or wants_key):
        source = f"url in {profile_path(environment=environment)}"
        local = Endpoint.parse(profile.url, source)
        # A shell or a login from before TLS was turned on still says `http`.
        if endpoint is None or local in (endpoint, replace(endpoint, scheme="https")):
            endpoint = replace(local, tls_name=profile.tls_name)
            # The profile's key and roots are for the profile's stack, and no other.
            key = profile.api_key if wants_key else key
            if profile.roots:
                roots = profile.roots.encode()
                data_endpoint = _data_endpoint(profile, data_endpoint, source)
    if ca_file is not None:
        roots = _read_roots(ca_file, "ca_file")
    elif variable("SANDMESH_CA_FILE"):
        roots = _read_roots(variable("SANDMESH_CA_FILE"), "SANDMESH_CA_FILE")
    return Config(endpoint or Endpoint.parse(DEFAULT_URL, "url"), data_endpoint, key, roots)


def _load_profile(environment: Mapping[str, str], *, needed: bool) -> Profile | None:
    """Reads the profile. One that is broken is an error only for a client that depends on it."""
    try:
        path = profile_path(environment=environment)
        if profile := load_profile(path):
            Endpoint.parse(profile.url, f"url in {path}")
        return profile
    except ConfigurationError:
        if needed:
            raise
        return None


def _data_endpoint(profile: Profile, given: Endpoint | None, source: str) -> Endpoint | None:
    """The data plane of a profile with TLS, unless another one was `given`."""
    if not profile.data_url:
        return given
    own = replace(Endpoint.parse(profile.data_url, f"data_{source}"), tls_name=profile.tls_name)
    return own if given is None or given.authority == own.authority else given


def _read_roots(path: str | os.PathLike[str], source: str) -> bytes:
    import ssl

    try:
        with open(os.path.expanduser(path), "rb") as file:
            lines = decode_saved(file.read(_limits.MAX_CA_FILE_BYTES)).splitlines()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigurationError(f"{source}: cannot read {path}: {cause}") from None
    pem = "".join(f"{line.strip()}\n" for line in lines if line.isascii())
    try:
        # gRPC would take any bytes, and then fail each connection without saying why.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise ConfigurationError(f"{source}: {path} must hold certificates in PEM form") from None
    return pem.encode()
