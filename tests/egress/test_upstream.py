"""The order in which upstream resolvers are asked, with real servers on loopback."""

import asyncio
from contextlib import aclosing

import dns.message
import dns.rrset

from sandmesh_egress import limits
from sandmesh_egress.resolver.upstream import Upstream


class Resolver(asyncio.DatagramProtocol):
    def __init__(self, address):
        self.address, self.silent, self.asked = address, False, []

    def connection_made(self, transport):
        self.transport = transport
        self.listens = "{}:{}".format(*transport.get_extra_info("sockname"))

    def datagram_received(self, data, peer):
        query = dns.message.from_wire(data)
        self.asked.append(str(name := query.question[0].name))
        response = dns.message.make_response(query)
        response.answer.append(dns.rrset.from_text(name, 0, "IN", "A", self.address))
        if not self.silent:
            self.transport.sendto(response.to_wire(), peer)


async def test_a_silent_resolver_is_waited_for_once_and_is_first_again_when_it_returns(monkeypatch):
    monkeypatch.setattr(limits, "RESOLVER_PROBE_SECONDS", 3600)
    first, second = Resolver("192.0.2.1"), Resolver("192.0.2.2")
    for each in (first, second):
        listen = asyncio.get_running_loop().create_datagram_endpoint
        await listen(lambda each=each: each, local_addr=("127.0.0.1", 0))

    async def answerer(name):
        return str((await upstream.look_up(name)).addresses[0])

    try:
        async with aclosing(Upstream([first.listens, second.listens])) as upstream:
            first.silent = True
            assert {await answerer(f"n{number}.test") for number in range(5)} == {second.address}
            assert first.asked == ["n0.test."]

            first.silent = False
            monkeypatch.setattr(limits, "RESOLVER_PROBE_SECONDS", 0)
            async with asyncio.timeout(30):
                while await answerer("db.test") != first.address:
                    pass
            assert first.asked[1] == "."
    finally:
        first.transport.close()
        second.transport.close()
