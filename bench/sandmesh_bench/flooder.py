"""Sends one HTTP request at a fixed rate to a benchmark's stack, as a process of its own.

It reads a `Flood` as one line of JSON. It prints a line at the first `RATE_LIMITED`, and its counts
when its input ends or its time is up. It shares the machine with what is measured, so it writes
prepared bytes and reads little more of an answer than its status.
"""

import asyncio
import json
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass

import uvloop

# Each request in flight takes a connection, and the gateway holds a refusal back.
_MAX_CONNECTIONS = 512
_TICK_SECONDS = 0.005
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")
# Replaced by each request's number, which makes every bad token a new one.
NUMBER = "########"


@dataclass(frozen=True)
class Flood:
    """What to send, to which port of this machine, how fast and for at most how long."""

    port: int
    request: str
    per_second: float
    seconds: float


class _Connection(asyncio.Protocol):
    """A kept-alive connection, which counts each answer and then puts itself back in the pool."""

    def __init__(self, idle: list[asyncio.Transport], counts: Counter[str]) -> None:
        self._idle, self._counts = idle, counts
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if complete and (len(body) >= int(length[1]) if length else body.endswith(b"0\r\n\r\n")):
            outcome = "refused" if b"RATE_LIMITED" in body else head[9:12].decode()
            self._counts[outcome] += 1
            if outcome == "refused" and self._counts[outcome] == 1:
                print("refused", flush=True)
            self._received = b""
            self._idle.append(self._transport)


async def _send(flood: Flood, stopped: asyncio.Event) -> Counter[str]:
    loop, request, mark = asyncio.get_running_loop(), flood.request.encode(), NUMBER.encode()
    before, found, after = request.partition(mark)
    idle: list[asyncio.Transport] = []
    counts: Counter[str] = Counter()
    began = time.monotonic()
    for number in range(int(flood.per_second * flood.seconds)):
        if (early := began + number / flood.per_second - time.monotonic()) > 0:
            await asyncio.sleep(max(early, _TICK_SECONDS))
        if stopped.is_set():
            break
        if idle:
            transport = idle.pop()
        elif counts["connections"] < _MAX_CONNECTIONS:
            counts["connections"] += 1
            transport, _ = await loop.create_connection(
                lambda: _Connection(idle, counts), "127.0.0.1", flood.port
            )
        else:
            continue
        if not transport.is_closing():
            transport.write(b"%s%08d%s" % (before, number, after) if found else request)
            counts["offered"] += 1
    return counts


async def _main() -> None:
    flood, stopped = Flood(**json.loads(sys.stdin.readline())), asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, stopped.set)
    print(json.dumps(await _send(flood, stopped)), flush=True)


if __name__ == "__main__":
    uvloop.run(_main())
