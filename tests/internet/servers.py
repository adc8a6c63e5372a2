"""The test internet with more servers: packages, git, gRPC and WebSocket."""

import base64
import contextlib
import os
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from websockets.sync.server import serve as serve_websockets

from sandmesh_checks.harness.internet import layout
from sandmesh_checks.harness.internet.journal import Journal, Seen
from sandmesh_checks.harness.internet.servers import in_background, serve, server_tls
from sandmesh_checks.harness.internet.web import Site
from tests.internet.packages import GIT_TOKEN, GIT_USER, build_all


class PackageSite(Site):
    def answer(self, site: str, path: str, query: str, headers: dict[str, str]) -> None:
        if site == "git.test":
            self.serve_git(path, query)
        elif site in ("pypi.test", "npm.test", "apt.test"):
            sum(map(len, self.read_body()))
            self.serve_file(self.server.folder / "sites" / site, path)
        else:
            super().answer(site, path, query, headers)

    def serve_file(self, site: Path, path: str) -> None:
        file = (site / path.lstrip("/")).resolve()
        kind = "text/html" if file.is_dir() else "application/octet-stream"
        file = file / "index.html" if file.is_dir() else file
        if file.is_relative_to(site) and file.is_file():
            self.reply(200, file.read_bytes(), {"Content-Type": kind})
        else:
            self.reply(404, b"")

    def serve_git(self, path: str, query: str) -> None:
        """Smart HTTP. One token opens every repository, for reading and for writing."""
        wanted = "Basic " + base64.b64encode(f"{GIT_USER}:{GIT_TOKEN}".encode()).decode()
        with tempfile.TemporaryFile() as body:
            body.writelines(self.read_body())
            self.server.journal.add(Seen("body", *self.server.server_address, size=body.tell()))
            if self.headers.get("Authorization") != wanted:
                self.reply(401, b"", {"WWW-Authenticate": 'Basic realm="git"'})
                return
            body.seek(0)
            environment = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(self.server.folder / "sites/git.test"),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": GIT_USER,
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
                "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
                "HTTP_GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            }
            output = subprocess.run(
                ["git", "-c", "core.compression=0", "http-backend"],
                stdin=body,
                stdout=subprocess.PIPE,
                env=environment,
            ).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        headers.pop("Content-Length", None)
        self.reply(int(headers.pop("Status", "200")[:3]), content, headers)


def serve_grpc(pem: bytes, journal: Journal) -> grpc.Server:
    def chat(messages, context):
        headers = dict(context.invocation_metadata())
        journal.add(Seen("grpc", layout.GRPC, 443, "grpc.test", headers=headers))
        context.set_trailing_metadata([(f"x-saw-{name}", text) for name, text in headers.items()])
        yield from messages

    methods = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    handler = grpc.method_handlers_generic_handler("test.Echo", methods)
    server = grpc.server(ThreadPoolExecutor(8), [handler])
    server.add_secure_port(f"{layout.GRPC}:443", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    return server


def serve_websocket(port: int, tls: ssl.SSLContext | None, journal: Journal) -> None:
    def echo(connection) -> None:
        headers = {name.lower(): value for name, value in connection.request.headers.raw_items()}
        journal.add(Seen("websocket", layout.WEBSOCKET, port, "ws.test", headers=headers))
        with contextlib.suppress(Exception):
            for message in connection:
                connection.send(message)

    in_background(serve_websockets(echo, layout.WEBSOCKET, port, ssl=tls).serve_forever)


def main(folder: Path) -> None:
    journal = Journal(folder)
    build_all(folder / "sites")
    serve_websocket(80, None, journal)
    serve_websocket(443, server_tls(folder), journal)
    # It stops when nothing refers to it.
    _grpc_server = serve_grpc((folder / "server.pem").read_bytes(), journal)
    serve(folder, PackageSite)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
