"""The tools that run commands, alone or in a shell, and read their output."""

import asyncio
import contextlib
from collections.abc import Hashable, Sequence

from pydantic import Field

from sandmesh import AsyncProcess
from sandmesh.errors import InvalidArgumentError, SandmeshError
from sandmesh.mcp import limits, text
from sandmesh.mcp.calls import Answer, Call, with_notes
from sandmesh.mcp.tools.base import ESCAPED, Context, Encoding, Offset, SandboxId, Tool, Work, page
from sandmesh.records import Chunk, EgressLogEntry


class Timed(Work):
    """A tool that runs the model's code, for a time that the model chooses."""

    destructive = True
    stoppable = True

    sandbox_id: SandboxId
    timeout_seconds: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description=f"It is stopped after this long. By default, {limits.DEFAULT_COMMAND_SECONDS}.",
    )

    def seconds(self) -> float:
        return limits.CALL_SECONDS + (self.timeout_seconds or limits.DEFAULT_COMMAND_SECONDS)

    def timeout(self, context: Context) -> float:
        longest = context.max_command_seconds
        timeout = self.timeout_seconds or min(limits.DEFAULT_COMMAND_SECONDS, longest)
        if timeout > longest:
            raise InvalidArgumentError(f"timeout_seconds may be at most {longest:g}")
        return timeout


class RunCommand(Timed):
    """Run a shell command in a sandbox, and wait for it. Each call is a new shell with no input.
    Gives the exit code, and stdout and stderr together. Of long output you get the start and the
    end, and read_output gives the rest. A timeout kills it with its children. To leave a server
    running, end the command with `> log 2>&1 &`."""

    name = "run_command"

    command: str = Field(min_length=1, description="For bash, or sh where there is no bash.")
    cwd: str | None = Field(None, description="By default, the sandbox's working directory.")

    async def call(self, context: Context, call: Call) -> Answer:
        timeout, box = self.timeout(context), context.sandboxes.get(self.sandbox_id)
        process = await box.start(self.command, cwd=self.cwd, stdin=False, timeout=timeout)
        return await follow(process, call, text.Excerpt(context.output_bytes), timeout)


class RunInShell(Timed):
    """Run a command in a shell that lasts: its directory, variables, functions and activated
    environment are there for the next call. Otherwise as run_command. Calls in one shell run in
    turn, and a timeout ends only the command."""

    name = "run_in_shell"

    command: str = Field(min_length=1, description="For bash, or sh where there is no bash.")
    shell: str = Field("main", min_length=1, description="Its name. It is made on first use.")

    def queue(self) -> Hashable:
        return self.sandbox_id, "shell", self.shell

    async def call(self, context: Context, call: Call) -> Answer:
        timeout, box = self.timeout(context), context.sandboxes.get(self.sandbox_id)
        process = await box.shell(self.shell).start(self.command, timeout=timeout)
        return await follow(process, call, text.Excerpt(context.output_bytes), timeout)


async def follow(
    process: AsyncProcess, call: Call, excerpt: text.Excerpt, timeout: float
) -> Answer:
    """Reads a command's output to its end, and says how it ended. Cancelling this kills it."""

    def so_far() -> Answer:
        return {"process_id": process.id, **output(excerpt)}

    async def kill() -> None:
        await asyncio.wait_for(process.kill(), limits.TIMEOUT_GRACE_SECONDS)

    call.so_far = so_far
    try:
        async with (
            asyncio.timeout(timeout + limits.TIMEOUT_GRACE_SECONDS),
            contextlib.aclosing(process.output()) as chunks,
        ):
            async for chunk in chunks:
                excerpt.add(chunk.offset, chunk.data)
                call.log(chunk.data)
    except asyncio.CancelledError:
        # If this fails, the call ends in that error, and is not said to have stopped.
        await kill()
        raise
    except (SandmeshError, TimeoutError) as error:
        with contextlib.suppress(SandmeshError, TimeoutError):
            await kill()
        if not isinstance(error, TimeoutError):
            raise
        return {"outcome": "timed_out", "exit_code": None} | so_far()
    result = await process.wait(max_output_bytes=0)
    answer: Answer = {"outcome": result.outcome, "exit_code": result.exit_code}
    causes = {"signal": result.signal, "message": text.quoted(result.message)}
    answer |= {name: value for name, value in causes.items() if value} | so_far()
    if result.state_lost:
        answer = with_notes(answer, "The shell has ended. The next call gets a new one.")
    return answer if result.exit_code == 0 else with_denials(answer, result.denials)


def output(excerpt: text.Excerpt) -> Answer:
    """Returns the fields of an answer that show a command's or a cell's output."""
    start, end = excerpt.parts()
    answer: Answer = {"output": text.render(start)}
    if left_out := excerpt.size - len(start) - len(end):
        answer = with_notes(
            answer | {"output_end": text.render(end)},
            f"{left_out} of {excerpt.size} bytes are left out between output and output_end."
            f" To read them, call read_output with the process_id and offset={len(start)}.",
        )
    if not (text.is_plain(start) and text.is_plain(end)):
        return with_notes(answer, ESCAPED.format("read_output with encoding=base64"))
    return answer


def with_denials(answer: Answer, denials: Sequence[EgressLogEntry]) -> Answer:
    hosts = [*dict.fromkeys(text.quoted(entry.host) for entry in denials if entry.host)]
    if not hosts:
        return answer
    denied = answer | {"network_denied": hosts[: limits.MAX_DENIED_HOSTS]}
    return with_notes(denied, "Only the operator can change what the network policy denies.")


class ReadOutput(Work):
    """Read a part of the output of an earlier command or cell, from a byte offset. Use it when an
    answer left some out. To search long output, it is cheaper to write it to a file and use
    grep."""

    name = "read_output"
    read_only = True

    sandbox_id: SandboxId
    process_id: str = Field(min_length=1, description="From the answer that left some out.")
    offset: Offset = 0
    encoding: Encoding = "text"

    async def call(self, context: Context, call: Call) -> Answer:
        process = await context.sandboxes.get(self.sandbox_id).process(self.process_id)
        size = process.info.output_size
        start, length = min(self.offset, size), 0
        kept: list[Chunk] = []
        async with contextlib.aclosing(process.output(start, follow=False)) as chunks:
            async for chunk in chunks:
                if chunk.gap:
                    start, length, kept = chunk.offset, 0, []
                kept.append(chunk)
                if (length := length + len(chunk.data)) > context.output_bytes:
                    break
        data = text.first(b"".join(chunk.data for chunk in kept), context.output_bytes)
        answer = page(self.name, data, start, _offset_after(kept, len(data)), self.encoding)
        gone = f"The bytes before offset {start} are no longer kept." * (start > self.offset)
        return with_notes(answer | {"size": size}, gone)


def _offset_after(chunks: Sequence[Chunk], count: int) -> int | None:
    """The offset of the byte that follows the first `count`. A cell's results lie between some."""
    for chunk in chunks:
        if count < len(chunk.data):
            return chunk.offset + count
        count -= len(chunk.data)
    return None


TOOLS: tuple[type[Tool], ...] = (RunCommand, RunInShell, ReadOutput)
