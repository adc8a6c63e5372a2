"""What all tools share: their context, common arguments, and how one becomes a call."""

import asyncio
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from sandmesh.mcp import limits, text
from sandmesh.mcp.calls import Answer, Call, Calls, Reply, ReportProgress, with_notes
from sandmesh.mcp.checkpoints import Checkpoints
from sandmesh.mcp.sandboxes import Sandboxes

SandboxId = Annotated[str, Field(description="From create_sandbox or fork_sandbox.")]
GuestPath = Annotated[
    str, Field(min_length=1, description="Absolute, or relative to the working directory.")
]
Offset = Annotated[int, Field(ge=0, lt=1 << 62, description="In bytes.")]
Encoding = Annotated[text.Encoding, Field(description="Use base64 for exact binary data.")]

ESCAPED = "Bytes that are not plain text are shown as escapes; {} gives them exactly."
# The arguments by which a model knows a call of its own in a list.
_TELLING_ARGUMENTS = ("sandbox_id", "command", "code", "path")


@dataclass(frozen=True)
class Context:
    """What every tool call gets: what the server has made, and the operator's limits."""

    sandboxes: Sandboxes
    checkpoints: Checkpoints
    calls: Calls
    output_bytes: int
    max_command_seconds: float
    queues: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = field(
        default_factory=weakref.WeakValueDictionary
    )


class Tool(BaseModel):
    """Base class of the tools. An instance holds one call's validated arguments."""

    # An argument that does not exist, such as a network rule, must not seem to have worked.
    model_config = ConfigDict(extra="forbid")

    name: ClassVar[str]
    read_only: ClassVar[bool] = False
    destructive: ClassVar[bool] = False

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        raise NotImplementedError


class Work(Tool):
    """A tool that may take long, and so runs as a `Call`."""

    # Whether cancelling `call` ends the work. One that only reads can always be stopped.
    stoppable: ClassVar[bool] = False

    async def call(self, context: Context, call: Call) -> Answer:
        raise NotImplementedError

    def seconds(self) -> float | None:
        """How long it may take, once it is its turn."""
        return limits.CALL_SECONDS

    def queue(self) -> Hashable:
        """Calls with the same value here run in turn."""
        return object()

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        async def work(call: Call) -> Answer:
            turn = context.queues.setdefault(self.queue(), asyncio.Lock())
            async with turn, asyncio.timeout(self.seconds()):
                return await self.call(context, call)

        description = {"tool": self.name} | {
            name: text.quoted(value, limits.MAX_SUMMARY_CHARACTERS)
            for name, value in self
            if name in _TELLING_ARGUMENTS
        }
        call = context.calls.start(description, work, stoppable=self.stoppable or self.read_only)
        return await context.calls.wait(call, report)


def page(tool: str, data: bytes, offset: int, following: int | None, encoding: Encoding) -> Answer:
    """Returns a part of a file or an output, with the offset of the `following` part, if any."""
    answer: Answer = {"content": text.render(data, encoding), "offset": offset}
    if following is not None:
        more = f"There is more. To read it, call {tool} again with offset={following}."
        answer = with_notes(answer | {"next_offset": following}, more)
    if encoding == "text" and not text.is_plain(data):
        return with_notes(answer, ESCAPED.format("encoding=base64"))
    return answer
