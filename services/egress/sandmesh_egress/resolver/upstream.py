"""Queries the upstream resolvers. They get only the parsed name, never a guest's packet."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import dns.asyncbackend
import dns.asyncresolver
import dns.exception
import dns.message
import dns.name
import dns.resolver
from dns.nameserver import Do53Nameserver
from dns.rdata import Rdata
from dns.rdatatype import RdataType
from dns.rdtypes.IN.A import A

from sandmesh_common.settings.egress import DNS_PORT, parse_resolver
from sandmesh_egress import limits

RESOLV_CONF = Path("/etc/resolv.conf")
# Fits any path's MTU, so no answer comes in fragments, which are easier to forge.
_EDNS_PAYLOAD_BYTES = 1232


class UpstreamError(Exception):
    """No upstream resolver gave an answer."""


@dataclass(frozen=True)
class UpstreamAnswer:
    """A name's records of one type."""

    records: tuple[Rdata, ...] = ()
    ttl: int = 0
    exists: bool = True

    @property
    def addresses(self) -> list[IPv4Address]:
        return [IPv4Address(record.address) for record in self.records if isinstance(record, A)]


class _Server(Do53Nameserver):
    """A resolver that counts the queries in a row that it has left unanswered."""

    missed = 0
    asked_time = 0.0

    async def async_query(self, *arguments: Any, **options: Any) -> dns.message.Message:
        self.asked_time = time.monotonic()
        try:
            response = await super().async_query(*arguments, **options)
        except dns.exception.Timeout:
            self.missed += 1
            raise
        self.missed = 0
        return response


def _system_resolvers() -> list[tuple[str, int]]:
    # Read each time: the file changes when a laptop moves, and it is a few lines.
    try:
        system = dns.resolver.Resolver(str(RESOLV_CONF))
    except (dns.exception.DNSException, ValueError):
        return []
    return [(server, DNS_PORT) for server in system.nameservers if isinstance(server, str)]


class Upstream:
    """A client of the configured resolvers, or else of the host's.

    They are asked in their order, except that a silent one goes last until a probe finds it back.
    """

    def __init__(self, configured: Sequence[str]) -> None:
        self._configured = [parse_resolver(text) for text in configured]
        self._backend = dns.asyncbackend.get_backend("asyncio")
        self._servers: dict[tuple[str, int], _Server] = {}
        self._probes: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def look_up(self, name: str, rdtype: RdataType = RdataType.A) -> UpstreamAnswer:
        try:
            async with asyncio.timeout(limits.LOOKUP_SECONDS):
                return await self._follow(dns.name.from_text(name), rdtype)
        except dns.resolver.NXDOMAIN:
            return UpstreamAnswer(exists=False)
        except (dns.exception.DNSException, OSError) as error:
            raise UpstreamError(type(error).__name__) from error

    async def _follow(self, name: dns.name.Name, rdtype: RdataType) -> UpstreamAnswer:
        """Follows CNAMEs to the records. No target gains access by it."""
        for _ in range(limits.MAX_CNAME_LINKS):
            answer = await self._ask(self._in_order(), name, rdtype)
            if answer.rrset is not None:
                return UpstreamAnswer(tuple(answer.rrset), answer.chaining_result.minimum_ttl)
            if answer.canonical_name == name:
                break
            name = answer.canonical_name
        return UpstreamAnswer()

    async def _ask(
        self, servers: Sequence[_Server], name: dns.name.Name, rdtype: RdataType
    ) -> dns.resolver.Answer:
        resolver = dns.asyncresolver.Resolver(configure=False)
        resolver.nameservers = list(servers)
        resolver.timeout = limits.LOOKUP_ATTEMPT_SECONDS
        resolver.use_edns(0, payload=_EDNS_PAYLOAD_BYTES)
        return await resolver.resolve(
            name, rdtype, raise_on_no_answer=False, search=False, backend=self._backend
        )

    def _in_order(self) -> list[_Server]:
        """The resolvers to ask. It also probes the silent ones that are due."""
        listed = self._configured or _system_resolvers()
        self._servers = {each: self._servers.get(each) or _Server(*each) for each in listed}
        servers = sorted(self._servers.values(), key=lambda server: server.missed)
        now = time.monotonic()
        for server in servers[1:]:
            if server.missed and now - server.asked_time >= limits.RESOLVER_PROBE_SECONDS:
                server.asked_time = now
                self._probes.add(probe := asyncio.create_task(self._probe(server)))
                probe.add_done_callback(self._probes.discard)
        return servers

    async def _probe(self, server: _Server) -> None:
        """Asks for the root's SOA, which reveals no name. Any reply will do, even a refusal."""
        with contextlib.suppress(dns.exception.DNSException, OSError):
            await self._ask([server], dns.name.root, RdataType.SOA)
