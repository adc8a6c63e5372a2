"""Runs the agent's own programs in a build's guest. A failure is a `ValueError`."""

import json
from pathlib import Path
from types import ModuleType

from sandmesh.v1.processes_pb2 import Process
from sandmesh_guest import file_facts
from sandmesh_worker.guest.commands import PYTHON, Commands, Sink, tool
from sandmesh_worker.templates import limits, tars


def python(module: ModuleType, *arguments: str) -> Process:
    """A module of `sandmesh_guest`, in the agent's own interpreter and among the image's files."""
    argv = (*PYTHON, "-m", module.__name__, *arguments)
    # The image's OpenSSL may be configured for another version.
    return Process(argv=argv, user="0:0", cwd="/", env={"OPENSSL_CONF": "/dev/null"})


async def succeed(
    commands: Commands,
    *arguments: str,
    stdin: Path | bytes | None = None,
    stdout: Sink | None = None,
) -> None:
    result = await commands.run(tool(*arguments), stdin=stdin, stdout=stdout)
    if not result.succeeded:
        raise ValueError(f"{arguments[0]} {result}")


async def output(commands: Commands, *arguments: str) -> bytes:
    """What a tool prints, whether or not it succeeds."""
    printed = bytearray()
    await commands.run(tool(*arguments), stdout=collecting(printed, repr(arguments[-1][:200])))
    return bytes(printed)


async def pack(
    commands: Commands, folder: str, paths: list[str], target: Path, budget: tars.Budget
) -> None:
    """Writes a tar of the guest's files, which is as untrusted as the guest."""
    with target.open("wb") as file:

        def write(data: bytes) -> None:
            budget.spend(len(data))
            file.write(data)

        await succeed(commands, "tar", "-c", "-C", folder, *paths, stdout=write)


async def unpack(commands: Commands, folder: str, source: Path) -> None:
    await succeed(commands, "tar", "-x", "--numeric-owner", "-C", folder, stdin=source)


async def call_file_facts(commands: Commands, job: str, argument: object) -> bytes:
    """Calls a function of `file_facts`, and returns its result as JSON."""
    printed = bytearray()
    result = await commands.run(
        python(file_facts, job),
        stdin=json.dumps(argument).encode(),
        stdout=collecting(printed, "the list of extended attributes"),
    )
    if not result.succeeded:
        raise ValueError(f"copying folders and extended attributes {result}")
    return bytes(printed)


def collecting(printed: bytearray, what: str) -> Sink:
    def take(data: bytes) -> None:
        printed.extend(data)
        if len(printed) > limits.MAX_METADATA_BYTES:
            raise ValueError(f"{what} is too large")

    return take
