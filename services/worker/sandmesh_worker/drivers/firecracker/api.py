"""A client of Firecracker's HTTP API, with one connection for each request."""

import asyncio
import json
from pathlib import Path

import h11

from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.jail import connect
from sandmesh_worker.drivers.vmm import VmmError

Body = dict[str, object]


async def request(api: Path, method: str, route: str, body: Body | None = None) -> Body:
    content = b"" if body is None else json.dumps(body).encode()
    headers = [("Host", "firecracker")]
    if content:
        headers += [("Content-Type", "application/json"), ("Content-Length", str(len(content)))]
    http = h11.Connection(h11.CLIENT)
    events = (h11.Request(method=method, target=route, headers=headers), h11.Data(content))
    reader, writer = await connect(api)
    try:
        writer.write(b"".join(http.send(event) or b"" for event in events))
        status, raw = await _response(http, reader)
        answer = json.loads(raw or b"{}")
    except (h11.ProtocolError, ValueError, RecursionError) as error:
        raise VmmError(f"Firecracker's answer to {method} {route} is malformed") from error
    finally:
        writer.transport.abort()
    fields = answer if isinstance(answer, dict) else {}
    if status not in (200, 204):
        raise VmmError(f"Firecracker refused {route}: {fields.get('fault_message', status)}")
    return fields


async def _response(http: h11.Connection, reader: asyncio.StreamReader) -> tuple[int, bytes]:
    status, body, received = 0, b"", 0
    while True:
        match event := http.next_event():
            case h11.Response():
                status = event.status_code
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                return status, body
            case h11.NEED_DATA:
                if not (data := await reader.read(limits.MAX_REPLY_BYTES)):
                    raise ConnectionResetError("Firecracker closed its API socket")
                if (received := received + len(data)) > limits.MAX_REPLY_BYTES:
                    raise ValueError("too long")
                http.receive_data(data)
