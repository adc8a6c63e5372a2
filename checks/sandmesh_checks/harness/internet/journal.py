"""Records what the test internet's servers saw, in a file that tests read."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Seen:
    """One query, connection or request that reached a server."""

    # dns, tcp (a connection), udp, http, body (a git request's), grpc or websocket.
    kind: str
    # The server's own.
    address: str
    port: int
    # The name that was looked up, or the site that was served.
    name: str = ""
    peer: str = ""
    peer_port: int = 0
    sni: str = ""
    method: str = ""
    path: str = ""
    # By lower-case name; repeats are joined with commas.
    headers: dict[str, str] = field(default_factory=dict)
    size: int = 0


class Journal:
    """An append-only file of `Seen`, shared between processes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"

    def add(self, seen: Seen) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(descriptor, json.dumps(asdict(seen)).encode() + b"\n")
        finally:
            os.close(descriptor)

    def read(self) -> list[Seen]:
        return [Seen(**json.loads(line)) for line in self._path.read_bytes().split(b"\n")[:-1]]

    def clear(self) -> None:
        self._path.write_bytes(b"")
