"""The host names that E2B's SDKs make from `E2B_DOMAIN`: `api.DOMAIN` and `PORT-ID.DOMAIN`."""

import re
from dataclasses import dataclass

from sandmesh_common.ids import DNS_LABEL_PATTERN, from_dns_label

# On E2B, servers in the guest listen here. The gateway answers in their place.
AGENT_PORT = 49983
INTERPRETER_PORT = 49999
# The headers of a client's two tokens. The first opens a port.
TRAFFIC_TOKEN_HEADER = "e2b-traffic-access-token"
SANDBOX_TOKEN_HEADER = "x-access-token"
# As 1 to 65535 are written, and a few that the controller refuses.
_ANY_PORT = "[1-9][0-9]{0,4}"


@dataclass(frozen=True)
class E2bSite:
    """The domain under which the E2B API and sandboxes' ports are served."""

    # `domain[:port]`.
    authority: str

    @property
    def domain(self) -> str:
        return self.authority.partition(":")[0]

    @property
    def is_local(self) -> bool:
        """Whether it is under `localhost`, for which no CA issues a certificate."""
        return self.domain.endswith(".localhost")

    @property
    def api_pattern(self) -> str:
        return self._pattern("api")

    @property
    def adapter_pattern(self) -> str:
        return self._pattern(f"(?:{AGENT_PORT}|{INTERPRETER_PORT})-{DNS_LABEL_PATTERN}")

    @property
    def port_pattern(self) -> str:
        return self._pattern(f"({_ANY_PORT})-({DNS_LABEL_PATTERN})")

    def target_of(self, host: str) -> tuple[str, int] | None:
        """The id of the sandbox and the port that a `Host` names."""
        found = re.fullmatch(self.port_pattern, host.lower())
        return (from_dns_label(found[2]), int(found[1])) if found else None

    def _pattern(self, label: str) -> str:
        """A regular expression for Python and Envoy. A tunnel or a proxy may change the port."""
        domain = self.domain.replace(".", r"\.")
        return rf"(?i){label}\.{domain}(?::[0-9]{{1,5}})?"
