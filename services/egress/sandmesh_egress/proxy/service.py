"""Starts Envoy, and serves the calls that it makes."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import grpc

from sandmesh.policy import CompiledPolicy
from sandmesh.policy.limits import MAX_PROXIED_PORTS
from sandmesh_common.envoy import keep_envoy_running
from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1.egress_pb2 import Credential
from sandmesh_common.internal.v1.proxy_wire_pb2 import ProxyCheck, ProxyLogBatch
from sandmesh_common.rpc import Context, serve_handlers
from sandmesh_common.settings.egress import EgressSettings
from sandmesh_common.tls_folder import read_extra_roots
from sandmesh_egress.proxy import limits, verdicts
from sandmesh_egress.proxy.bootstrap import build_bootstrap
from sandmesh_egress.proxy.ca import CertificateAuthority
from sandmesh_egress.proxy.certificates import CertificateServer
from sandmesh_egress.proxy.checks import Checks
from sandmesh_egress.proxy.delegation import Issuer
from sandmesh_egress.proxy.interface import Backend, Change, Proxy, ProxyFlow
from sandmesh_egress.proxy.listeners import PLAIN_CONNECTION, SUBJECT_METADATA, TLS_CONNECTION
from sandmesh_egress.proxy.sandboxes import ProxySlots

# Above the ids of people, containers and VMs. Each stack adds 24 bits of its own id.
_FIRST_UID = 0x7E00_0000
# Below the ports that the kernel hands out by itself.
_LISTENER_PORTS = range(21_000, 22_000)
_MAX_ENVOY_THREADS = 8
_SYSTEM_ROOTS = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class _RunningProxy:
    issuer: Issuer
    address: str
    listener_ports: range
    slots: ProxySlots

    def enforce(
        self,
        source: str,
        sandbox_id: str,
        policy: CompiledPolicy,
        credentials: Sequence[Credential] = (),
    ) -> Change:
        return self.slots.enforce(source, sandbox_id, policy, credentials)

    def release(self, source: str) -> Sequence[ProxyFlow]:
        return self.slots.release(source)

    def has_undecided(self, source: str, since: int) -> bool:
        return self.slots.has_undecided(source, since)


@contextlib.asynccontextmanager
async def open_proxy(
    settings: EgressSettings,
    backend: Backend,
    *,
    requests_per_second: int = limits.REQUESTS_PER_SECOND,
    max_leaves: int = limits.MAX_LEAVES,
) -> AsyncIterator[Proxy]:
    """Runs Envoy and the server that it calls. Yields once Envoy listens."""
    home = settings.make_state_dir("egress")
    own = CertificateAuthority.load_or_create(
        home / "ca.pem", f"Sandmesh egress CA {settings.stack_id}"
    )
    issuer = Issuer(own, home / "intermediate.pem")
    certificates = CertificateServer(issuer, max_leaves)
    issuer.on_change = certificates.evict_all
    number = int(settings.stack_id[:6], 16)
    uid = envoy_uid(settings)
    # Within 127.1.0.0 to 127.254.255.255, away from the addresses that other software uses.
    address = str(IPv4Address("127.1.0.0") + number % (254 << 16))
    ports = _free_ports(address)

    folder = settings.make_run_dir("proxy", mode=0o710)
    os.chown(folder, 0, uid)
    service_socket, bootstrap = folder / "egress.sock", folder / "envoy.pb"
    config = build_bootstrap(
        address=address,
        ports=ports,
        service_socket=service_socket,
        roots_pem=read_upstream_roots(settings.egress_extra_ca),
        requests_per_second=requests_per_second,
    )
    write_atomically(bootstrap, bytes(config), mode=0o644, durable=False)

    slots = ProxySlots(ports, requests_per_second)
    handlers = _handlers(Checks(slots, backend), certificates)
    async with serve_handlers(service_socket, handlers), asyncio.TaskGroup() as tasks:
        os.chown(service_socket, uid, uid)
        envoy = tasks.create_task(
            keep_envoy_running(
                bootstrap, uid=uid, concurrency=envoy_threads(), on_exit=slots.close_all
            )
        )
        try:
            await wait_until_listening(address, ports[-1])
            yield _RunningProxy(issuer, address, ports, slots)
        finally:
            envoy.cancel()


def envoy_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_ENVOY_THREADS)


def envoy_uid(settings: EgressSettings) -> int:
    return _FIRST_UID + int(settings.stack_id[:6], 16)


def read_upstream_roots(extra: Path | None) -> bytes:
    """The host's trusted roots, and the operator's."""
    candidates = (*_SYSTEM_ROOTS, ssl.get_default_verify_paths().openssl_cafile)
    roots = next((Path(path).read_bytes() for path in candidates if os.path.isfile(path)), b"")
    roots += b"\n" + read_extra_roots(extra)
    if not roots.strip():
        raise StartupError("this host trusts no certificate authority: install ca-certificates")
    return roots


def _free_ports(address: str) -> range:
    for first in _LISTENER_PORTS[::MAX_PROXIED_PORTS]:
        ports = range(first, first + MAX_PROXIED_PORTS)
        with contextlib.suppress(OSError):
            for port in ports:
                with socket.socket() as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind((address, port))
            return ports
    raise StartupError(
        f"the egress proxy needs {MAX_PROXIED_PORTS} free ports in a row from"
        f" {_LISTENER_PORTS.start} on {address}: bring up the loopback interface, or free them"
    )


async def wait_until_listening(address: str, port: int) -> None:
    try:
        async with asyncio.timeout(limits.START_SECONDS):
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex((address, port)) == 0:
                        return
                await asyncio.sleep(0.02)
    except TimeoutError:
        raise StartupError("the egress proxy's Envoy did not start; its log says why") from None


def _handlers(
    checks: Checks, certificates: CertificateServer
) -> "dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]]":
    async def check(request: bytes, context: Context) -> bytes:
        parsed = ProxyCheck.FromString(request)
        subject = str(dict(context.invocation_metadata() or ()).get(SUBJECT_METADATA, ""))
        if subject in (TLS_CONNECTION, PLAIN_CONNECTION):
            verdict = await checks.check_connection(parsed, tls=subject == TLS_CONNECTION)
        else:
            verdict = await checks.check_request(parsed, subject)
        return verdict.SerializeToString()

    async def receive_access_logs(batches: AsyncIterator[bytes], context: Context) -> bytes:
        async for batch in batches:
            for entry in ProxyLogBatch.FromString(batch).tcp_logs.log_entry:
                tags = entry.common_properties.custom_tags
                checks.fail_handshake(tags.get(verdicts.HANDSHAKE_KEY, ""))
                checks.end_stream(tags.get(verdicts.STREAM_KEY, ""))
                checks.end_connection(tags.get(verdicts.CONNECTION_KEY, ""))
        return b""

    def serve_certificates(
        requests: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[bytes]:
        return certificates.serve(requests)

    services: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {
        "auth.v3.Authorization": {"Check": grpc.unary_unary_rpc_method_handler(check)},
        "accesslog.v3.AccessLogService": {
            "StreamAccessLogs": grpc.stream_unary_rpc_method_handler(receive_access_logs)
        },
        "secret.v3.SecretDiscoveryService": {
            "DeltaSecrets": grpc.stream_stream_rpc_method_handler(serve_certificates)
        },
    }
    return {f"envoy.service.{name}": methods for name, methods in services.items()}
