"""The tools. Each class is one: its docstring and fields are what the model reads."""

import asyncio
import base64
import contextlib
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from sandmesh import AsyncProcess, AsyncSandbox
from sandmesh._async import runtime
from sandmesh.errors import InvalidArgumentError, SandmeshError
from sandmesh.mcp import limits, text
from sandmesh.mcp.sandboxes import Sandboxes

Answer = dict[str, Any]
SandboxId = Annotated[str, Field(description="From create_sandbox or fork_sandbox.")]
GuestPath = Annotated[
    str, Field(min_length=1, description="Absolute, or relative to the working directory.")
]
Offset = Annotated[int, Field(ge=0, lt=1 << 62, description="In bytes.")]
Encoding = Annotated[text.Encoding, Field(description="Use base64 for exact binary data.")]

_ESCAPED = "Bytes that are not plain text are shown as escapes; {} gives them exactly."


@dataclass(frozen=True)
class Context:
    """What every tool call gets: the server's sandboxes and the operator's limits."""

    sandboxes: Sandboxes
    output_bytes: int
    max_command_seconds: float


class Tool(BaseModel):
    """Base class of the tools. An instance holds one call's validated arguments."""

    # An argument that does not exist, such as a network rule, must not seem to have worked.
    model_config = ConfigDict(extra="forbid")

    name: ClassVar[str]
    read_only: ClassVar[bool] = False
    destructive: ClassVar[bool] = False

    async def call(self, context: Context) -> Answer:
        raise NotImplementedError

    def seconds(self) -> float:
        """How long the whole call may take."""
        return limits.CALL_SECONDS


class CreateSandbox(Tool):
    """Create a sandbox: a Linux virtual machine of your own, for running code and commands.
    Its files and processes last until you delete it. Reuse one for related work. What it may
    reach on the network is fixed by the operator."""

    name = "create_sandbox"

    async def call(self, context: Context) -> Answer:
        box = await context.sandboxes.create()
        policy = box.info.network_policy
        rules = [rule.text for rule in policy.effective_rules if rule.action == "allow"]
        return {
            "sandbox_id": box.id,
            "template": box.info.template,
            "network_allows": ["any public host"] * policy.allow_public + rules,
        }


class RunCommand(Tool):
    """Run a shell command in a sandbox, and wait for it. Each call is a new shell with no input.
    Gives the exit code, and stdout and stderr together. Of long output you get the start and the
    end, and read_output gives the rest. To leave a server running, end the command with
    `> log 2>&1 &`."""

    name = "run_command"
    destructive = True

    sandbox_id: SandboxId
    command: str = Field(min_length=1, description="For bash, or sh where there is no bash.")
    cwd: str | None = Field(None, description="By default, the sandbox's working directory.")
    timeout_seconds: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="The command and its children are killed after this long."
        f" By default, {limits.DEFAULT_COMMAND_SECONDS}.",
    )

    def seconds(self) -> float:
        return limits.CALL_SECONDS + (self.timeout_seconds or limits.DEFAULT_COMMAND_SECONDS)

    async def call(self, context: Context) -> Answer:
        longest = context.max_command_seconds
        timeout = self.timeout_seconds or min(limits.DEFAULT_COMMAND_SECONDS, longest)
        if timeout > longest:
            raise InvalidArgumentError(f"timeout_seconds may be at most {longest:g}")
        box = context.sandboxes.get(self.sandbox_id)
        process = await box.start(self.command, cwd=self.cwd, stdin=False, timeout=timeout)
        excerpt = text.Excerpt(context.output_bytes)
        answer = {"process_id": process.id, **await _follow(process, excerpt, timeout)}
        start, end = excerpt.parts()
        answer["output"] = text.render(start)
        notes = []
        if left_out := excerpt.size - len(start) - len(end):
            answer["output_end"] = text.render(end)
            notes.append(
                f"{left_out} of {excerpt.size} bytes are left out between output and output_end."
                f" To read them, call read_output with this process_id and offset={len(start)}."
            )
        if not (text.is_plain(start) and text.is_plain(end)):
            notes.append(_ESCAPED.format("read_output with encoding=base64"))
        if answer["exit_code"] != 0 and (hosts := await _denied_hosts(box, process)):
            answer["network_denied"] = hosts
            notes.append("Only the operator can change what the network policy denies.")
        return _with_notes(answer, notes)


async def _follow(process: AsyncProcess, excerpt: text.Excerpt, timeout: float) -> Answer:
    """Reads the output to its end, and says how the command ended."""

    async def kill() -> None:
        with contextlib.suppress(SandmeshError, TimeoutError):
            await asyncio.wait_for(process.kill(), limits.TIMEOUT_GRACE_SECONDS)

    try:
        async with (
            asyncio.timeout(timeout + limits.TIMEOUT_GRACE_SECONDS),
            contextlib.aclosing(process.output()) as chunks,
        ):
            async for chunk in chunks:
                excerpt.add(chunk.offset, chunk.data)
    except BaseException as error:
        await runtime.run_shielded(kill)
        if not isinstance(error, TimeoutError):
            raise
        return {"outcome": "timed_out", "exit_code": None}
    result = await process.wait(max_output_bytes=0)
    causes = {"signal": result.signal, "message": result.message[: limits.MAX_ERROR_CHARACTERS]}
    ending = {"outcome": result.outcome, "exit_code": result.exit_code}
    return ending | {name: value for name, value in causes.items() if value}


async def _denied_hosts(box: AsyncSandbox, process: AsyncProcess) -> list[str]:
    try:
        log = await box.egress_log(denied_only=True)
    except SandmeshError:
        # A hint is never worth an error.
        return []
    since = process.info.start_time
    hosts = dict.fromkeys(entry.host for entry in log if not since or entry.time >= since)
    return [text.render(host.encode()) for host in hosts if host][: limits.MAX_DENIED_HOSTS]


class ReadOutput(Tool):
    """Read a part of an earlier command's output, from a byte offset. Use it when run_command
    left some out. To search long output, it is cheaper to write it to a file and use grep."""

    name = "read_output"
    read_only = True

    sandbox_id: SandboxId
    process_id: str = Field(min_length=1, description="From run_command.")
    offset: Offset = 0
    encoding: Encoding = "text"

    async def call(self, context: Context) -> Answer:
        process = await context.sandboxes.get(self.sandbox_id).process(self.process_id)
        size = process.info.output_size
        start, data = min(self.offset, size), b""
        async with contextlib.aclosing(process.output(start, follow=False)) as chunks:
            async for chunk in chunks:
                if chunk.gap:
                    start, data = chunk.offset, b""
                data += chunk.data
                if len(data) > context.output_bytes:
                    break
        notes = [f"The bytes before offset {start} are no longer kept."] * (start > self.offset)
        return _page(self.name, data, start, self.encoding, context, notes) | {"size": size}


class ReadFile(Tool):
    """Read a file in a sandbox. Of a long file you get one part, and the offset of the next.
    To list a directory, run `ls`."""

    name = "read_file"
    read_only = True

    sandbox_id: SandboxId
    path: GuestPath
    offset: Offset = 0
    encoding: Encoding = "text"

    async def call(self, context: Context) -> Answer:
        files = context.sandboxes.get(self.sandbox_id).files
        # Read one byte more, to learn whether there is more.
        length = context.output_bytes + 1
        data = await files.read(self.path, offset=self.offset, length=length, max_bytes=length)
        return _page(self.name, data, self.offset, self.encoding, context, [])


def _page(
    tool: str, data: bytes, offset: int, encoding: text.Encoding, context: Context, notes: list[str]
) -> Answer:
    """Returns one page of `data` as an answer, with the offset of the next if there is more."""
    page = text.first(data, context.output_bytes)
    answer: Answer = {"content": text.render(page, encoding), "offset": offset}
    if len(page) < len(data):
        answer["next_offset"] = following = offset + len(page)
        notes.append(f"There is more. To read it, call {tool} again with offset={following}.")
    if encoding == "text" and not text.is_plain(page):
        notes.append(_ESCAPED.format("encoding=base64"))
    return _with_notes(answer, notes)


def _with_notes(answer: Answer, notes: list[str]) -> Answer:
    return answer | {"note": " ".join(notes)} if notes else answer


class WriteFile(Tool):
    """Create a file in a sandbox, or replace the whole of one. Missing directories are made."""

    name = "write_file"
    destructive = True

    sandbox_id: SandboxId
    path: GuestPath
    content: str = Field(max_length=limits.MAX_WRITE_CHARACTERS)
    encoding: Encoding = "text"

    async def call(self, context: Context) -> Answer:
        files = context.sandboxes.get(self.sandbox_id).files
        try:
            data = self.content.encode()
            if self.encoding == "base64":
                data = base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError as error:
            raise InvalidArgumentError(f"content is not valid {self.encoding}: {error}") from None
        await files.write(self.path, data, parents=True)
        return {"bytes_written": len(data)}


class ForkSandbox(Tool):
    """Copy a sandbox as it is now, with its files, memory and running processes. The copies and
    the original are independent from then on. Use it to try several things from one starting
    point, or to keep a state to go back to."""

    name = "fork_sandbox"

    sandbox_id: SandboxId
    count: int = Field(1, ge=1, description="How many copies.")

    async def call(self, context: Context) -> Answer:
        children = await context.sandboxes.fork(self.sandbox_id, self.count)
        return {"sandbox_ids": [child.id for child in children]}


class DeleteSandbox(Tool):
    """Delete a sandbox with all of its files and processes, for good. Its forks are kept."""

    name = "delete_sandbox"
    destructive = True

    sandbox_id: SandboxId

    async def call(self, context: Context) -> Answer:
        await context.sandboxes.delete(self.sandbox_id)
        return {"deleted": self.sandbox_id}


TOOLS: dict[str, type[Tool]] = {
    tool.name: tool
    for tool in (
        CreateSandbox,
        RunCommand,
        ReadOutput,
        ReadFile,
        WriteFile,
        ForkSandbox,
        DeleteSandbox,
    )
}
