"""Settings of the gateway."""

import ipaddress
import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from sandmesh_common.e2b_hosts import E2bSite
from sandmesh_common.previews import PreviewSite
from sandmesh_common.settings.base import StackSettings

# It leaves room for a preview's own label, and its last label is not a number.
_DOMAIN = re.compile(
    r"(?=.{1,200}$)(?:[a-z0-9][a-z0-9-]{0,62}\.)*[a-z][a-z0-9-]{0,62}(?::([0-9]{1,5}))?"
)
_ORIGIN = re.compile(r"(https?)://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")


def split_listen(listen: str) -> tuple[str, int]:
    """The address, without brackets, and the port of a validated listener."""
    host, _, port = listen.rpartition(":")
    return host.strip("[]"), int(port)


def clean_listen(listen: str) -> str:
    try:
        host, port = split_listen(listen.strip().lower().removeprefix("http://").rstrip("/"))
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise ValueError("must be an IP address and a port, such as 127.0.0.1:7070") from None
    if not 1 <= port <= 65535:
        raise ValueError("the port must be from 1 to 65535")
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


def _clean_domain(domain: str, examples: str) -> str:
    domain = domain.strip().lower().removeprefix("https://").removeprefix("*.").rstrip("/")
    found = _DOMAIN.fullmatch(domain)
    if domain and not (found and 1 <= int(found[1] or 443) <= 65535):
        raise ValueError(f"must be a domain, such as {examples}")
    return domain


def _clean_origin(origin: str) -> str:
    """An origin as a browser sends it: in lower case, and without its scheme's usual port."""
    found = _ORIGIN.fullmatch(origin.lower().removesuffix("/"))
    if not found:
        raise ValueError("must be origins such as https://app.example.com, with no path or `*`")
    return found[0].removesuffix(":443" if found[1] == "https" else ":80")


def _url_of(listen: str, scheme: str) -> str:
    host, port = split_listen(listen)
    # Nobody can connect to "every address".
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class ListenerSettings(StackSettings):
    """Where clients reach the gateway, which other services put in their answers."""

    listen: str = Field("127.0.0.1:7070", description="The management listener, `address:port`.")
    data_listen: str = Field("127.0.0.1:7071", description="The data plane's listener.")
    public_data_url: str = Field(
        "",
        description="The data plane's URL as clients reach it. By default, the host by which each "
        "reached `listen`, with the port of `data_listen`. Set it behind a proxy.",
    )
    preview_domain: str = Field(
        "",
        description="Previews are at `https://*.domain[:port]`, or `http` under `localhost`. "
        "By default, `localhost` and the data plane's port.",
    )
    public_tls_folder: Path | None = Field(
        None,
        description="A folder with `tls.crt` and `tls.key`. With it, both listeners speak only "
        "TLS, and so do previews under `localhost`.",
    )

    @field_validator("listen", "data_listen")
    @classmethod
    def _address_and_port(cls, listen: str) -> str:
        return clean_listen(listen)

    @field_validator("public_data_url")
    @classmethod
    def _http_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if url.strip() and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError("must be a URL such as https://data.example.com")
        return parts.geturl().rstrip("/")

    @field_validator("preview_domain")
    @classmethod
    def _domain(cls, domain: str) -> str:
        return _clean_domain(domain, "preview.example.com or localhost:8080")

    @field_validator("public_tls_folder")
    @classmethod
    def _tls_folder(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @property
    def preview_site(self) -> PreviewSite:
        authority = self.preview_domain or f"localhost:{split_listen(self.data_listen)[1]}"
        tls = self.public_tls_folder is not None
        # A browser leaves the usual port out of an origin.
        usual_port = ":443" if PreviewSite(authority, tls).scheme == "https" else ":80"
        return PreviewSite(authority.removesuffix(usual_port), tls)

    @property
    def _scheme(self) -> str:
        return "https" if self.public_tls_folder else "http"

    @property
    def management_url(self) -> str:
        return _url_of(self.listen, self._scheme)

    @property
    def data_listener_url(self) -> str:
        return _url_of(self.data_listen, self._scheme)

    @property
    def data_plane_url(self) -> str:
        return self.public_data_url or self.data_listener_url


class GatewaySettings(ListenerSettings):
    trusted_proxies: int = Field(
        0,
        ge=0,
        le=8,
        description="How many proxies, such as an Ingress, add to `X-Forwarded-For` in front of "
        "the gateway. Clients must then have no way round them.",
    )
    gateway_uid: int = Field(
        64070,
        ge=1,
        lt=2**31,
        description="The user and group id of the gateway's Envoy, when root runs `sandmesh serve "
        "gateway`. Otherwise Envoy has the gateway's own.",
    )
    requests_per_second: float = Field(
        1000,
        gt=0,
        allow_inf_nan=False,
        description="The rate allowed to one API key or login on each plane, or to one address "
        "without a token. A burst may hold two seconds' worth. `cost_per_second` applies too.",
    )
    cost_per_second: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="What one project's calls may cost on each plane, however many keys it has; a "
        "unit is about a millisecond of CPU. A burst may hold 20 seconds' worth. By default 250, "
        "or a quarter of `requests_per_second` if that is more, and no limit while there is only "
        "one project.",
    )
    bad_tokens_per_second: float = Field(
        50,
        gt=0,
        allow_inf_nan=False,
        description="The bad tokens, keys or passwords that one address may send before those get "
        "`RATE_LIMITED`. A burst may hold 20 seconds' worth.",
    )
    audit_commit_seconds: float = Field(
        0,
        ge=0,
        le=5,
        description="How long a mutation's answer may wait for the database to have its audit "
        "entry. Set it where the gateway's disk can vanish, as a pod's does.",
    )
    max_open_calls: int = Field(
        4096, ge=1, description="Streams and unanswered calls that one API key or login may have."
    )
    max_connection_seconds: int = Field(
        300,
        ge=1,
        le=86400,
        description="After this long a client is asked to use a new connection, which a load "
        "balancer may give to another gateway. Open calls go on.",
    )
    revocation_stale_seconds: float = Field(
        60,
        ge=2,
        le=600,
        description="How long the gateway goes on serving without word from the token service.",
    )
    database_failover_seconds: float | None = Field(
        None,
        ge=0,
        le=3000,
        description="How long it goes on serving while the token services say that their database "
        "is unreachable. By default five times `revocation_stale_seconds`.",
    )
    browser_origins: str = Field(
        "",
        description="The origins whose web pages may call the management listener, with commas, "
        "such as `https://app.example.com`. The console needs none.",
    )
    e2b_domain: str = Field(
        "",
        description="The `E2B_DOMAIN`, as `domain[:port]`. The data listener then serves the E2B "
        "API at `api.domain`, and sandboxes' ports at `*.domain`. By default `e2b.localhost` and "
        "that listener's port, if it is on `localhost` with no proxy in front. Otherwise none.",
    )
    e2b_public_ports: bool = Field(
        False,
        description="Lets the ports of sandboxes that are made through the E2B API be public, "
        "which they then are by default. Anyone who has such a sandbox's id can reach them.",
    )

    @field_validator("browser_origins")
    @classmethod
    def _origins(cls, origins: str) -> str:
        return ",".join(map(_clean_origin, origins.replace(",", " ").split()))

    @field_validator("e2b_domain")
    @classmethod
    def _e2b_domain(cls, domain: str) -> str:
        examples = "e2b.example.com or e2b.localhost:8443"
        # Clients accept no wildcard certificate for a name of one label.
        if (domain := _clean_domain(domain, examples)) and "." not in domain:
            raise ValueError(f"must have at least two labels, such as {examples}")
        return domain

    @property
    def e2b_site(self) -> E2bSite | None:
        """There is no default for a data listener that others may reach, since it adds an API."""
        address, port = split_listen(self.data_listen)
        is_proxied = self.public_data_url or self.preview_domain or self.trusted_proxies
        if self.e2b_domain:
            return E2bSite(self.e2b_domain.removesuffix(":443"))
        if address in ("127.0.0.1", "::1") and not is_proxied:
            return E2bSite(f"e2b.localhost:{port}")
        return None

    @property
    def project_budget(self) -> float:
        """`cost_per_second`, or its default. Raising `requests_per_second` alone raises both."""
        return self.cost_per_second or max(250, self.requests_per_second / 4)
