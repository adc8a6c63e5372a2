"""Servers that stand where a guest's would."""

import contextlib
import hashlib
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Response
from websockets.sync.server import serve

LARGE = bytes(range(251)) * 20_000


class _Site(BaseHTTPRequestHandler):
    """Describes each request. `/headers` answers with its query as headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen = {
            "port": self.server.server_port,
            "method": self.command,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        self.server.seen.append(seen)
        answer = self.server.pages.get(url.path, json.dumps(seen)).encode()
        self.send_response(200)
        for name, value in parse_qsl(url.query) if url.path == "/headers" else ():
            self.send_header(name, value * 70_000 if name == "huge" else value)
        if url.path in ("/until-close", "/endless"):
            self.close_connection = True
            self.end_headers()
            self._pour(endless=url.path == "/endless")
            return
        self.send_header("content-type", "text/html")
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PATCH = do_FROBNICATE = do_GET

    def _pour(self, endless):
        self.wfile.write(LARGE)
        while endless:
            self.server.poured += self.wfile.write(LARGE[: 1 << 16])

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()
        self.server.ended += 1

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    server.daemon_threads, server.port = True, server.server_address[1]
    with server:
        server.socket.listen(256)
        thread.start()
        yield server
        server.shutdown()


def web_site():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Site)
    server.seen, server.pages, server.poured, server.ended = [], {}, 0, 0
    return _running(server)


def tcp_server(handle):
    """Calls `handle` with each connection."""
    return _running(socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda s, *_: handle(s)))


@contextlib.contextmanager
def websocket_echo(page=""):
    """Yields its port, and the headers of each handshake. Other requests get `page`."""
    handshakes = []

    def echo(connection):
        handshakes.append(connection.request.headers)
        with contextlib.suppress(ConnectionClosed):
            for message in connection:
                connection.send(message)

    def answer(connection, request):
        if "upgrade" in request.headers:
            return None
        return Response(200, "OK", Headers({"content-type": "text/html"}), page.encode())

    with serve(echo, "127.0.0.1", 0, process_request=answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1], handshakes
