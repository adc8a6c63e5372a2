"""A client of QMP, QEMU's control protocol.

Each command has its own connection. So a cancelled call leaves no state behind, and the events
that a guest can cause pile up nowhere.
"""

import asyncio
import json
import secrets
from pathlib import Path
from typing import Any

from sandmesh_worker.drivers.jail import connect
from sandmesh_worker.drivers.vmm import VmmError


async def execute(monitor: Path, command: str, arguments: dict[str, object] | None = None) -> Any:
    reader, writer = await connect(monitor)
    try:
        # The greeting. QEMU may drop what is sent before it.
        while "QMP" not in await _receive(reader):
            pass
        await _ask(reader, writer, "qmp_capabilities", {})
        return await _ask(reader, writer, command, arguments or {})
    finally:
        writer.transport.abort()


async def _ask(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    command: str,
    arguments: dict[str, object],
) -> Any:
    # An earlier connection's command may be answered on this one.
    call_id = secrets.token_hex(8)
    writer.write(json.dumps({"execute": command, "arguments": arguments, "id": call_id}).encode())
    while (message := await _receive(reader)).get("id") != call_id:
        pass
    match message:
        case {"return": result}:
            return result
        case {"error": {"desc": description}}:
            raise VmmError(f"QEMU refused {command}: {description}")
    raise VmmError(f"QEMU's answer to {command} is malformed")


async def _receive(reader: asyncio.StreamReader) -> dict[str, Any]:
    try:
        if not (line := await reader.readline()).endswith(b"\n"):
            raise ConnectionResetError("QEMU closed its monitor")
        message = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise VmmError("QEMU sent a malformed or overlong message") from error
    return message if isinstance(message, dict) else {}
