"""Guests made as a worker makes them: by restoring a warmed template."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandmesh_common.ids import new_id
from sandmesh_worker.guest import AgentClient, Identity, Processes
from tests.drivers.machines import Host, Machine, Saved
from tests.guest import commands


def make_certificate() -> tuple[bytes, bytes]:
    """A self-signed certificate for `localhost`, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=1)
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private


@dataclass
class Box:
    machine: Machine
    guest: AgentClient
    processes: Processes
    identity: Identity

    async def start(self, argv, **fields) -> str:
        return await commands.start(self.guest, argv, **fields)

    async def collect(self, process_id: str, offset: int = 0) -> commands.Result:
        return await commands.collect(self.processes, process_id, offset)

    async def run(self, argv, **fields) -> commands.Result:
        return await self.collect(await self.start(argv, **fields))

    async def text(self, argv, **fields) -> str:
        return (await self.run(argv, **fields)).text

    async def expect(self, process_id: str, wanted: bytes) -> bytes:
        return await commands.expect(self.processes, process_id, wanted)


@asynccontextmanager
async def open_box(
    host: Host, machine: Machine, identity: Identity, processes: Processes | None = None
) -> AsyncIterator[Box]:
    try:
        async with commands.attach(machine.vm, processes or host.new_path("processes")) as pair:
            await pair[0].prepare(identity)
            yield Box(machine, *pair, identity)
    finally:
        await machine.vm.destroy()


@dataclass
class Template:
    host: Host
    saved: Saved
    identity: Identity
    ca_key: bytes

    @classmethod
    async def build(cls, host: Host) -> "Template":
        assets = host.assets
        certificate, key = make_certificate()
        network = ("192.0.0.2", 30, "192.0.0.1")
        identity = Identity("template", assets.user, assets.cwd, assets.env, *network, certificate)
        async with open_box(host, await host.boot(memory_mib=256), identity) as box:
            await box.guest.warm()
            box.guest.paused()
            return cls(host, await host.save(box.machine), identity, key)

    @asynccontextmanager
    async def create(
        self, saved: Saved | None = None, processes: Processes | None = None
    ) -> AsyncIterator[Box]:
        machine = await self.host.restore(saved or self.saved)
        identity = replace(self.identity, hostname=new_id("sbx"))
        async with open_box(self.host, machine, identity, processes) as box:
            yield box
