"""Queries the upstream resolvers. They get only the parsed name, never a guest's packet."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import dns.asyncbackend
import dns.asyncresolver
import dns.exception
import dns.name
import dns.resolver
from dns.nameserver import Do53Nameserver

from sandmesh_common.settings.egress import DNS_PORT, parse_resolver
from sandmesh_egress import limits

RESOLV_CONF = Path("/etc/resolv.conf")
# Fits any path's MTU, so no answer comes in fragments, which are easier to forge.
_EDNS_PAYLOAD_BYTES = 1232


class UpstreamError(Exception):
    """No upstream resolver gave an answer."""


@dataclass(frozen=True)
class UpstreamAnswer:
    """A name's A records."""

    # Empty if the name has none, or does not exist.
    addresses: tuple[IPv4Address, ...] = ()
    ttl: int = 0


def _system_resolvers() -> list[tuple[str, int]]:
    # Read each time: the file changes when a laptop moves, and it is a few lines.
    try:
        system = dns.resolver.Resolver(str(RESOLV_CONF))
    except (dns.exception.DNSException, ValueError):
        return []
    return [(server, DNS_PORT) for server in system.nameservers if isinstance(server, str)]


class Upstream:
    """A client of the configured resolvers, or else of the host's."""

    def __init__(self, configured: Sequence[str]) -> None:
        self._configured = [parse_resolver(text) for text in configured]
        self._backend = dns.asyncbackend.get_backend("asyncio")

    async def look_up(self, name: str) -> UpstreamAnswer:
        resolver = dns.asyncresolver.Resolver(configure=False)
        servers = self._configured or _system_resolvers()
        resolver.nameservers = [Do53Nameserver(address, port) for address, port in servers]
        resolver.timeout = limits.LOOKUP_ATTEMPT_SECONDS
        resolver.use_edns(0, payload=_EDNS_PAYLOAD_BYTES)
        try:
            async with asyncio.timeout(limits.LOOKUP_SECONDS):
                return await self._follow(resolver, dns.name.from_text(name))
        except dns.resolver.NXDOMAIN:
            return UpstreamAnswer()
        except (dns.exception.DNSException, OSError) as error:
            raise UpstreamError(type(error).__name__) from error

    async def _follow(
        self, resolver: dns.asyncresolver.Resolver, name: dns.name.Name
    ) -> UpstreamAnswer:
        """Follows CNAMEs to addresses. The guest never learns a target, and none gains access."""
        for _ in range(limits.MAX_CNAME_LINKS):
            answer = await resolver.resolve(
                name, "A", raise_on_no_answer=False, search=False, backend=self._backend
            )
            if answer.rrset is not None:
                addresses = tuple(IPv4Address(record.address) for record in answer.rrset)
                return UpstreamAnswer(addresses, answer.chaining_result.minimum_ttl)
            if answer.canonical_name == name:
                break
            name = answer.canonical_name
        return UpstreamAnswer()
