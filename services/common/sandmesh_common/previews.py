"""The form of a preview's URL, which the controller writes and the gateway reads."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlencode

# Where a ticket is redeemed. The only path of a preview that the guest does not serve.
OPEN_PATH = "/.sandmesh/open"
_LABEL_PATTERN = "[0-9]{1,5}-[0-9a-f]{32}"


def new_label(port: int) -> str:
    """Makes a random DNS label for a preview of a port.

    Never used twice, so no service worker of the guest's is there to see a ticket arrive.
    """
    return f"{port}-{secrets.token_hex(16)}"


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


@dataclass(frozen=True)
class PreviewSite:
    """The domain under which previews are served, each at its own label."""

    # `domain[:port]`.
    authority: str
    # Whether the gateway itself speaks TLS.
    tls: bool = False

    @property
    def domain(self) -> str:
        return self.authority.partition(":")[0]

    @property
    def scheme(self) -> str:
        """`https`, or `http` for localhost without TLS.

        Only to these does a browser say which site a request came from.
        """
        return "http" if self.domain.rpartition(".")[2] == "localhost" and not self.tls else "https"

    @property
    def host_pattern(self) -> str:
        """A regular expression for a preview's host, for Python and for Envoy.

        It takes any port, since a tunnel or a proxy may change that.
        """
        domain = self.domain.replace(".", r"\.")
        return rf"(?i)({_LABEL_PATTERN})\.{domain}(?::[0-9]{{1,5}})?"

    def label_of(self, host: str) -> str | None:
        found = re.fullmatch(self.host_pattern, host)
        return found[1].lower() if found else None

    def origin(self, label: str) -> str:
        return f"{self.scheme}://{label}.{self.authority}"

    def ticket_url(self, label: str, ticket: str, path: str) -> str:
        query = {"ticket": ticket} | ({"path": path} if path != "/" else {})
        return f"{self.origin(label)}{OPEN_PATH}?{urlencode(query)}"
