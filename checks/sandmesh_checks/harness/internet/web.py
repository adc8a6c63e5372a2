"""The test internet's web sites. Each has these paths:

/bytes/N      N zero bytes at full speed
/drip/N       N server-sent events, ten a second
/reflect      the request's headers, in response headers named `X-Saw-<name>`
/redirect?URL a 302
anything else `site <name>`, and the size of the request's body if it had one
"""

import contextlib
import socket
import ssl
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from sandmesh_checks.harness.internet.journal import Journal, Seen

CHUNK = bytes(1 << 20)


class WebServer(ThreadingTCPServer):
    """An HTTP or HTTPS server that records each connection in the journal."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(
        self, address: tuple[str, int], folder: Path, tls: ssl.SSLContext | None, site: type["Site"]
    ) -> None:
        self.address, self.folder, self.journal, self.tls = address, folder, Journal(folder), tls
        super().__init__(address, site)

    def finish_request(self, request: Any, peer: Any) -> None:
        self.journal.add(Seen("tcp", *self.address, peer=peer[0], peer_port=peer[1]))
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as stream,
        ):
            super().finish_request(stream, peer)


class Site(BaseHTTPRequestHandler):
    """Records each request in the journal, and answers as the site that it names."""

    protocol_version = "HTTP/1.1"
    server: WebServer

    def log_message(self, format: str, *args: object) -> None:
        pass

    def serve(self) -> None:
        headers = {name.lower(): ",".join(self.headers.get_all(name, [])) for name in self.headers}
        host = headers.get("x-forwarded-host") or headers.get("host", "")
        site = host.partition(":")[0].lower().removesuffix(".")
        # `self.path` has lost any leading slashes but one.
        target = self.requestline.split()[1]
        sni = getattr(self.connection, "sni", None) or ""
        self.server.journal.add(
            Seen(
                "http",
                *self.server.address,
                site,
                self.client_address[0],
                self.client_address[1],
                sni,
                self.command,
                target,
                headers,
            )
        )
        path, _, query = self.path.partition("?")
        self.answer(site, path, query, headers)

    def answer(self, site: str, path: str, query: str, headers: dict[str, str]) -> None:
        received = sum(map(len, self.read_body()))
        match path.split("/")[1:]:
            case ["bytes", size]:
                self.begin(200, int(size))
                for start in range(0, int(size), len(CHUNK)):
                    self.wfile.write(memoryview(CHUNK)[: int(size) - start])
            case ["drip", count]:
                self.drip(int(count))
            case ["reflect"]:
                self.begin(200, 0, {f"X-Saw-{name}": value for name, value in headers.items()})
            case ["redirect"]:
                self.begin(302, 0, {"Location": query})
            case _:
                self.reply(200, f"site {site}{f' got {received}' if received else ''}\n".encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = do_CONNECT = serve

    def begin(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.begin(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
            return
        left = int(self.headers.get("Content-Length", 0))
        while left and (chunk := self.rfile.read(min(left, len(CHUNK)))):
            left -= len(chunk)
            yield chunk

    def drip(self, count: int) -> None:
        event = b"data: drip\n\n"
        self.begin(200, count * len(event), {"Content-Type": "text/event-stream"})
        for _ in range(count):
            self.wfile.write(event)
            time.sleep(0.1)
