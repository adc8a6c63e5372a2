"""Starts Envoy on the public ports, and says in one line why it cannot."""

import asyncio
import contextlib
import errno
import json
import os
import socket
import ssl
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import structlog

from sandmesh_common import local_certificate
from sandmesh_common.envoy import keep_envoy_running
from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.settings.gateway import split_listen
from sandmesh_common.settings.services import GatewayServiceSettings
from sandmesh_gateway import limits, web
from sandmesh_gateway.e2b import endpoints
from sandmesh_gateway.envoy import config as envoy_config
from sandmesh_gateway.envoy import draining
from sandmesh_gateway.envoy.parts import Config
from sandmesh_gateway.envoy.ports import tunnel_socket
from sandmesh_gateway.envoy.public_tls import PublicTls
from sandmesh_gateway.methods import Descriptor, Method, Plane, descriptor_set
from sandmesh_gateway.ports.sites import Sites

log = structlog.get_logger()

_VARIABLES = {Plane.MANAGEMENT: "SANDMESH_LISTEN", Plane.DATA: "SANDMESH_DATA_LISTEN"}
_FIRST_UNPRIVILEGED_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
_POLL_SECONDS = 0.02


class EnvoyProcess:
    """The gateway's Envoy: writes its configuration, keeps it running, and drains it."""

    def __init__(self, settings: GatewayServiceSettings) -> None:
        # Without root, as in a pod, Envoy is the gateway's own user.
        self._uid = None if os.geteuid() else settings.gateway_uid
        self._listens = {Plane.MANAGEMENT: settings.listen, Plane.DATA: settings.data_listen}
        self._sites = Sites.of(settings)
        self._origins = [origin for origin in settings.browser_origins.split(",") if origin]
        self._exited = False
        self.folder = settings.make_run_dir("gateway", mode=0o710)
        self._share_with_envoy(self.folder, 0o710)
        self._trusted_proxies = settings.trusted_proxies
        self._max_connection_seconds = settings.max_connection_seconds
        # A single machine has no other gateway for its clients to go to.
        self._drain_seconds = settings.drain_seconds if settings.tls_folder else 0
        source = settings.public_tls_folder
        self._tls = PublicTls(source, "SANDMESH_PUBLIC_TLS_FOLDER", self.folder) if source else None
        self._local_tls = _local_tls(settings, self.folder)

    async def check_ports(self) -> None:
        """Raises unless the public ports can be bound, after a short wait for busy ones."""
        deadline = time.monotonic() + limits.BUSY_PORT_SECONDS
        while problem := _port_problem(self._listens):
            if time.monotonic() >= deadline:
                raise StartupError(problem)
            await asyncio.sleep(_POLL_SECONDS)

    async def run(self, files: Sequence[Descriptor], methods: Sequence[Method]) -> None:
        """Configures Envoy and keeps it running. The gateway's own sockets must exist first."""
        bootstrap = self.folder / "envoy.json"
        config = envoy_config.bootstrap(
            self.folder, self._listens, methods, self._sites, self._origins
        )
        self._configure_public_listeners(config)
        for path, content in (
            (envoy_config.descriptors_path(self.folder), descriptor_set(files).SerializeToString()),
            (bootstrap, json.dumps(config).encode()),
        ):
            write_atomically(path, content, mode=0o644, durable=False)
        locators = (envoy_config.grpc_socket, envoy_config.web_socket, endpoints.socket)
        sockets = [locate(self.folder, plane) for plane in Plane for locate in locators]
        for path in (*sockets, envoy_config.files_socket(self.folder), tunnel_socket(self.folder)):
            self._share_with_envoy(path, 0o660)
        async with asyncio.TaskGroup() as tasks:
            if self._tls:
                tasks.create_task(self._tls.watch())
            # The Python behind it has one thread, so more of Envoy's would only wait.
            await keep_envoy_running(bootstrap, uid=self._uid, concurrency=1, on_exit=self._on_exit)

    async def drain(self) -> None:
        if self._drain_seconds:
            await draining.drain(self.folder, self._drain_seconds)

    async def wait_until_serving(self, instance: str) -> None:
        """Waits until this gateway, identified by `instance`, answers on both public ports."""
        deadline = time.monotonic() + limits.ENVOY_START_SECONDS
        for listen in self._listens.values():
            while not await _is_serving(listen, instance, tls=self._tls is not None):
                if self._exited or time.monotonic() >= deadline:
                    raise StartupError(
                        _port_problem(self._listens)
                        or "Envoy did not start; its reason is in the gateway's log"
                    )
                await asyncio.sleep(_POLL_SECONDS)

    def _configure_public_listeners(self, config: Config) -> None:
        public = [each for each in config["static_resources"]["listeners"] if "address" in each]
        for chain in (chain for listener in public for chain in listener["filter_chains"]):
            manager = chain["filters"][0]["typed_config"]
            manager["xff_num_trusted_hops"] = self._trusted_proxies
            age = f"{self._max_connection_seconds}s"
            manager["common_http_protocol_options"]["max_connection_duration"] = age
            # HTTP/1 has no GOAWAY, so a connection ends with an answer, never under a request.
            manager["http1_safe_max_connection_duration"] = True
            if self._tls:
                chain |= self._tls.filter_chain()
        if self._local_tls:
            domain, tls = self._local_tls
            tls.serve_by_name(next(each for each in public if each["name"] == Plane.DATA), domain)
        # Envoy watches a secret only if its node has a name.
        config["node"] = {"id": "gateway", "cluster": "gateway"}
        if self._drain_seconds:
            own_folder = draining.admin_socket(self.folder).parent
            own_folder.mkdir(exist_ok=True)
            self._share_with_envoy(own_folder, 0o770)
            config["admin"] = draining.admin(self.folder)

    def _share_with_envoy(self, path: Path, mode: int) -> None:
        if self._uid is not None:
            os.chown(path, 0, self._uid)
            os.chmod(path, mode)

    def _on_exit(self) -> None:
        self._exited = True


def _local_tls(settings: GatewayServiceSettings, folder: Path) -> tuple[str, PublicTls] | None:
    """The E2B domain and its certificate, if it is under `localhost`."""
    if not (site := settings.e2b_site) or not site.is_local:
        return None
    try:
        local_certificate.ensure(own := local_certificate.folder_in(settings.home), site.domain)
    except OSError as error:
        # The gateway must start on a full disk, or nobody could free it.
        log.error("cannot store a certificate, so E2B's hosts have no TLS", error=str(error))
        return None
    return site.domain, PublicTls(own, "SANDMESH_E2B_DOMAIN", folder)


def _port_problem(listens: Mapping[Plane, str]) -> str | None:
    if len(set(listens.values())) < len(listens):
        return f"{' and '.join(_VARIABLES.values())} are the same; give each plane its own port"
    with contextlib.ExitStack() as held:
        for plane, listen in listens.items():
            host, port = split_listen(listen)
            variable = _VARIABLES[plane]
            if port < 1024 and port < int(_FIRST_UNPRIVILEGED_PORT.read_text()):
                return f"Envoy runs unprivileged; set {variable} to a port above 1023"
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                held.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return f"{listen} is in use; stop what has it, or set {variable} to a free port"
                cause = os.strerror(error.errno or 0)
                return f"cannot listen on {listen} ({cause}); set {variable} to a local address"
    return None


async def _is_serving(listen: str, instance: str, *, tls: bool) -> bool:
    host, port = split_listen(listen)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Nothing secret is sent, and `instance` tells who answered.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        async with asyncio.timeout(1):
            reader, writer = await asyncio.open_connection(host, port, ssl=context if tls else None)
            with contextlib.closing(writer):
                writer.write(f"GET {web.HEALTH_PATH} HTTP/1.0\r\n\r\n".encode())
                return instance.encode() in await reader.readuntil(b"\r\n\r\n")
    except (OSError, EOFError, asyncio.LimitOverrunError):
        return False
