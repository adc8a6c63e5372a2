"""HTTP clients that say exactly what a test tells them to, from inside a slot."""

import contextlib
import socket
import ssl
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path

import h2.config
import h2.connection
import h2.events

from sandmesh_checks.harness.internet.layout import CDN

PLAIN_PORTS = (80, 8080)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: str

    @property
    def refusal(self) -> tuple[int, str | None]:
        return self.status, self.headers.get("x-sandmesh-denied")


class Http1:
    def __init__(self, stream: socket.socket, host: str) -> None:
        self.stream, self.host = stream, host

    def begin(self, target="/", *headers: str, host=None, method="GET", body=b"") -> HTTPResponse:
        lines = [f"{method} {target} HTTP/1.1", f"Host: {host or self.host}", *headers]
        lines += [f"Content-Length: {len(body)}"] if body else []
        self.stream.sendall("\r\n".join([*lines, "", ""]).encode("latin-1") + body)
        response = HTTPResponse(self.stream, method=method)
        response.begin()
        return response

    def ask(self, *arguments, **options) -> Reply:
        with self.begin(*arguments, **options) as response:
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Reply(response.status, headers, response.read().decode())


class Http2:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        config = h2.config.H2Configuration(header_encoding="ascii", validate_outbound_headers=False)
        self._state = h2.connection.H2Connection(config)
        self._state.initiate_connection()

    def send(self, authority: str, path: str = "/", *headers: tuple[str, str]) -> int:
        number = self._state.get_next_available_stream_id()
        start = {":method": "GET", ":scheme": "https", ":authority": authority, ":path": path}
        self._state.send_headers(number, [*start.items(), *headers], end_stream=True)
        self.stream.sendall(self._state.data_to_send())
        return number

    def statuses(self, *numbers: int) -> list[int]:
        found = {}
        while not found.keys() >= set(numbers):
            data = self.stream.recv(65536)
            if not data:
                raise ConnectionError("the proxy closed the connection")
            for event in self._state.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    found[event.stream_id] = int(dict(event.headers)[":status"])
                elif isinstance(event, h2.events.DataReceived):
                    size = event.flow_controlled_length
                    self._state.acknowledge_received_data(size, event.stream_id)
            self.stream.sendall(self._state.data_to_send())
        return [found[number] for number in numbers]

    def ask(self, *arguments) -> int:
        return self.statuses(self.send(*arguments))[0]


def strict_context(root: Path, *protocols: str) -> ssl.SSLContext:
    """As Python 3.13 checks by default."""
    context = ssl.create_default_context(cafile=root)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(protocols or ["http/1.1"])
    return context


class Visitor:
    """It looks nothing up: like a guest with an edited hosts file, it dials where it likes."""

    def __init__(self, node, guest, root: Path) -> None:
        self.node, self.guest, self.root = node, guest, root
        self._streams = contextlib.ExitStack()

    def tls(self, name, port=443, *, address=CDN, root=None, protocols=()) -> ssl.SSLSocket:
        context = strict_context(root or self.root, *protocols)
        context.check_hostname = name is not None
        stream = context.wrap_socket(self.guest.connect(address, port), server_hostname=name)
        return self._streams.enter_context(stream)

    def http1(self, name: str, port: int = 443, *, address: str = CDN, **options) -> Http1:
        host = name if port in (80, 443) else f"{name}:{port}"
        if port in PLAIN_PORTS:
            return Http1(self.guest.connect(address, port), host)
        return Http1(self.tls(name, port, address=address, **options), host)

    def http2(self, name: str) -> Http2:
        return Http2(self.tls(name, protocols=["h2"]))

    def set_policy(self, *allow: str, **options) -> None:
        self.node.enforce(self.guest, *allow, **options)

    def denials(self) -> list[tuple[str, int, str]]:
        return self.node.denials(self.guest)

    def close(self) -> None:
        self._streams.close()
        self.node.remove(self.guest)
