"""Tracks a reader's offset in a process's output, and keeps a bounded tail of it."""

from sandmesh.records import Chunk, Outcome, Result
from sandmesh.v1 import processes_pb2


class Cursor:
    """Tracks an offset in the output, so each byte is delivered once across reconnects."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self._gap = 0

    def advance(self, event: processes_pb2.OutputEvent) -> Chunk | None:
        """Moves past an event, and returns the bytes in it that are new, if any."""
        if event.HasField("gap"):
            self._skip_to(event.gap.offset + event.gap.size)
        elif event.HasField("chunk"):
            self._skip_to(event.chunk.offset)
            if data := event.chunk.data[self.offset - event.chunk.offset :]:
                if event.chunk.stream == processes_pb2.STREAM_RECORDS:
                    self.offset += len(data)
                    return None
                is_stderr = event.chunk.stream == processes_pb2.STREAM_STDERR
                chunk = Chunk(data, "stderr" if is_stderr else "stdout", self.offset, self._gap)
                self.offset += len(data)
                self._gap = 0
                return chunk
        return None

    def unreported_gap(self) -> Chunk | None:
        """Returns an empty chunk for a gap that no bytes followed, if there is one."""
        return Chunk(b"", "stdout", self.offset, self._gap) if self._gap else None

    def _skip_to(self, offset: int) -> None:
        self._gap += max(0, offset - self.offset)
        self.offset = max(self.offset, offset)


class Tail:
    """Keeps the last `limit` bytes of stdout, and of stderr."""

    def __init__(self, limit: int, *, truncated: bool = False) -> None:
        self._limit = limit
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._truncated = truncated

    def add(self, chunk: Chunk) -> None:
        kept = self._streams[chunk.stream]
        kept += chunk.data
        excess = max(0, len(kept) - self._limit)
        del kept[:excess]
        self._truncated |= bool(excess or chunk.gap)

    def result(self, outcome: Outcome) -> Result:
        return Result(
            outcome=outcome.kind,
            exit_code=outcome.exit_code,
            stdout=bytes(self._streams["stdout"]),
            stderr=bytes(self._streams["stderr"]),
            truncated=self._truncated,
            signal=outcome.signal,
            message=outcome.message,
            state_lost=outcome.state_lost,
            denials=outcome.denials,
            denials_incomplete=outcome.denials_incomplete,
        )
