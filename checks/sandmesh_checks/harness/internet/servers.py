"""Runs the servers of the test internet, inside its namespace, until standard input closes."""

import contextlib
import json
import os
import shutil
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import NoReturn

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from sandmesh_checks.harness.internet import layout
from sandmesh_checks.harness.internet.journal import Journal, Seen
from sandmesh_checks.harness.internet.web import Site, WebServer

Address = tuple[str, int]


def in_background(target: Callable[[], object]) -> None:
    threading.Thread(target=target, daemon=True).start()


def serve_tcp(address: Address, talk: Callable[[StreamRequestHandler, Address], None]) -> None:
    class Handler(StreamRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError):
                talk(self, self.client_address)

    class Server(ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 1024

    in_background(Server(address, Handler).serve_forever)


def serve_udp(address: Address, answer: Callable[[bytes, Address], bytes]) -> None:
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(address)

    def loop() -> None:
        while True:
            data, peer = server.recvfrom(65535)
            with contextlib.suppress(OSError, dns.exception.DNSException):
                server.sendto(answer(data, peer), peer)

    in_background(loop)


def serve_dns(folder: Path, journal: Journal) -> None:
    def answer(wire: bytes, peer: Address, most: int = 1232) -> bytes:
        query = dns.message.from_wire(wire)
        question = query.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        kind = dns.rdatatype.to_text(question.rdtype)
        journal.add(Seen("dns", layout.DNS, 53, name, *peer, method=kind))
        zone = json.loads((folder / "zone.json").read_text())
        response = dns.message.make_response(query, recursion_available=True)
        for _ in range(8):
            labels = name.split(".")
            keys = [name, *(".".join(["*", *labels[n:]]) for n in range(1, len(labels)))]
            value, ttl = next((zone[key] for key in keys if key in zone), (None, 0))
            if other := next((zone[f"{k} {kind}"] for k in keys if f"{k} {kind}" in zone), None):
                response.answer.append(dns.rrset.from_text(f"{name}.", ttl, "IN", kind, *other[0]))
                break
            if isinstance(value, str):
                record = dns.rrset.from_text(f"{name}.", ttl, "IN", "CNAME", f"{value}.")
                response.answer.append(record)
                if kind == "CNAME":
                    break
                name = value
                continue
            if value is None and not any(key.startswith(f"{name} ") for key in zone):
                response.set_rcode(dns.rcode.NXDOMAIN)
            elif kind == "A" and value:
                response.answer.append(dns.rrset.from_text(f"{name}.", ttl, "IN", "A", *value))
            break
        return response.to_wire(max_size=most, prefer_truncation=True)

    def talk(stream: StreamRequestHandler, peer: Address) -> None:
        while size := int.from_bytes(stream.rfile.read(2)):
            reply = answer(stream.rfile.read(size), peer, 0xFFFF)
            stream.wfile.write(len(reply).to_bytes(2) + reply)

    serve_udp((layout.DNS, 53), answer)
    serve_tcp((layout.DNS, 53), talk)


def serve_speaker(address: str, journal: Journal) -> None:
    """Serves TCP that sends a banner first, as SSH does, and then echoes; and a UDP echo."""

    def talk(stream: StreamRequestHandler, peer: Address) -> None:
        journal.add(Seen("tcp", address, stream.connection.getsockname()[1], "", *peer))
        stream.wfile.write(layout.BANNER)
        while data := stream.rfile.read1(65536):
            stream.wfile.write(data)

    for port in (22, 5432):
        serve_tcp((address, port), talk)
    for port in (123, 443):

        def echo(data: bytes, peer: Address, port: int = port) -> bytes:
            journal.add(Seen("udp", address, port, "", *peer))
            return data

        serve_udp((address, port), echo)


def server_tls(folder: Path) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    tls.sni_callback = lambda connection, name, _: setattr(connection, "sni", name)
    return tls


def serve(folder: Path, site: type[Site] = Site) -> NoReturn:
    journal, tls = Journal(folder), server_tls(folder)
    serve_dns(folder, journal)
    for address in (layout.CDN, layout.SECOND_CDN, layout.BLOCKED_ORIGIN, layout.INTERNAL):
        for port, context in ((80, None), (8080, None), (443, tls), (8443, tls)):
            in_background(WebServer((address, port), folder, context, site).serve_forever)
    for address in (layout.SPEAKER, layout.BLOCKED_ORIGIN, layout.INTERNAL):
        serve_speaker(address, journal)
    print("ready", flush=True)
    sys.stdin.read()
    # The caller, who would have removed it, was killed.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
