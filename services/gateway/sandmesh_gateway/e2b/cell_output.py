"""Translates a cell's events to the lines that E2B's interpreter streams."""

import base64
import json
import time

from sandmesh.v1.cells_pb2 import CellEnd, CellError, CellEvent, CellResult
from sandmesh_gateway.e2b.views import Json

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
# In `extra`: what was cut from a result, or left out.
_NOTE = "sandmesh/note"


def lines_of(event: CellEvent) -> bytes:
    match event.WhichOneof("event"):
        case "stdout" | "stderr" as stream:
            return _lines(_output(stream, getattr(event, stream)))
        case "gap":
            return _lines(_output("stderr", f"[{event.gap.size} bytes of output were dropped]\n"))
        case "display":
            return _lines(_result(event.display))
        case "end":
            return _end(event.end)
    return _lines({"type": "keepalive"})


def failure(name: str, message: str) -> bytes:
    """The last lines for a cell that the platform could not see to its end."""
    return _end(CellEnd(error=CellError(name=name, value=message)))


def _lines(*messages: Json) -> bytes:
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


def _output(stream: str, text: str) -> Json:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _end(end: CellEnd) -> bytes:
    messages: list[Json] = []
    if end.execution_count:
        messages.append({"type": "number_of_executions", "execution_count": end.execution_count})
    if end.HasField("error"):
        fields = {name: getattr(end.error, name) for name in ("name", "value", "traceback")}
        messages.append({"type": "error", **fields})
    return _lines(*messages, {"type": "end_of_execution"})


def _result(result: CellResult) -> Json:
    known: Json = {}
    extra: Json = {}
    notes = [result.note] if result.note else []
    for mime in sorted((*result.text, *result.binary)):
        try:
            data = _decoded(mime, result.text[mime] if mime in result.text else result.binary[mime])
        except (ValueError, RecursionError):
            notes.append(f"{mime} was left out: it is not JSON")
        else:
            (known if mime in _FIELDS else extra)[_FIELDS.get(mime, mime)] = data
    if notes:
        extra[_NOTE] = "; ".join(notes)
    return {"type": "result", **known, "is_main_result": result.is_value, "extra": extra}


def _decoded(mime: str, data: str | bytes) -> object:
    if mime.endswith("json") or mime.startswith("e2b/"):
        # JavaScript's parser takes no `NaN`.
        return json.loads(data, parse_constant=lambda _: None)
    if isinstance(data, bytes):
        return base64.b64encode(data).decode()
    # E2B shows a string without its quotes.
    is_quoted = mime == "text/plain" and len(data) > 1 and data[0] == data[-1] in "'\""
    return data[1:-1] if is_quoted else data
