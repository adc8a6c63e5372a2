"""Gathers a cell's events into an `Execution`."""

import json
from collections.abc import Callable
from typing import Any

from sandmesh import _limits
from sandmesh._convert import to_record
from sandmesh.records import CellError, CellResult, Execution, Outcome
from sandmesh.v1 import cells_pb2

OnText = Callable[[str], object] | None
OnResult = Callable[[CellResult], object] | None


class Gatherer:
    """Passes events to callbacks, and keeps the last `limit` bytes of stdout and of stderr."""

    def __init__(
        self, limit: int, on_stdout: OnText, on_stderr: OnText, on_result: OnResult
    ) -> None:
        self._limit = limit
        self._streams = {"stdout": (bytearray(), on_stdout), "stderr": (bytearray(), on_stderr)}
        self._on_result = on_result
        self._results: list[CellResult] = []
        self._truncated = False
        self._json_left = _limits.MAX_CELL_JSON_CHARACTERS

    def add(self, event: cells_pb2.CellEvent) -> object:
        """Takes an event, and returns what its callback did."""
        kind = event.WhichOneof("event") or ""
        if kind in self._streams:
            (kept, callback), text = self._streams[kind], getattr(event, kind)
            kept += text.encode()
            excess = max(0, len(kept) - self._limit)
            del kept[:excess]
            self._truncated |= bool(excess)
            return callback and callback(text)
        if kind == "display":
            self._results.append(result := self._result(event.display))
            self._truncated |= bool(result.note)
            return self._on_result and self._on_result(result)
        self._truncated |= kind == "gap"
        return None

    def execution(self, process_id: str, end: cells_pb2.CellEnd) -> Execution:
        outcome = to_record(Outcome, end.outcome)
        stdout, stderr = (kept.decode(errors="ignore") for kept, _ in self._streams.values())
        return Execution(
            stdout=stdout,
            stderr=stderr,
            results=self._results,
            error=to_record(CellError, end.error) if end.HasField("error") else None,
            outcome=outcome.kind,
            truncated=self._truncated,
            state_lost=outcome.state_lost,
            execution_count=end.execution_count,
            process_id=process_id,
            denials=outcome.denials,
        )

    def _result(self, message: cells_pb2.CellResult) -> CellResult:
        data: dict[str, Any] = dict(sorted([*message.text.items(), *message.binary.items()]))
        notes = [message.note] if message.note else []
        for mime in [each for each in message.text if each.endswith("json")]:
            text = data.pop(mime)
            if len(text) > self._json_left:
                notes.append(f"{mime} was left out: the cell has too much JSON")
                continue
            self._json_left -= len(text)
            try:
                data[mime] = json.loads(text)
            except (ValueError, RecursionError):
                notes.append(f"{mime} was left out: it is not JSON")
        return CellResult(data, message.is_value, "; ".join(notes))
