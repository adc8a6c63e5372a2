"""What makes a sandbox a working one: data on its disk, commands in its history, memory in use."""

import asyncio

from sandmesh import AsyncSandbox
from sandmesh_checks.harness.failure import expect

COMMANDS = 500
MEMORY_MIB = 300
# Every 64 KiB differs from every other and none compresses, at little cost to an emulated guest.
_BLOCKS = """
import os, sys
def blocks(mib):
    block = bytearray(os.urandom(1 << 20))
    for _ in range(mib):
        for offset in range(0, len(block), 1 << 16):
            block[offset : offset + 16] = os.urandom(16)
        yield block
"""
_WRITE = f"""{_BLOCKS}
with open(sys.argv[1], "wb", buffering=0) as file:
    file.writelines(blocks(int(sys.argv[2])))
    os.fsync(file.fileno())
"""
_WRITE_TREE = f"""{_BLOCKS}
for number, block in enumerate(blocks(int(sys.argv[2]))):
    os.makedirs(folder := os.path.join(sys.argv[1], str(number // 32)), exist_ok=True)
    with open(os.path.join(folder, str(number)), "wb", buffering=0) as file:
        file.write(block)
os.sync()
"""
_HOLD = f"""{_BLOCKS}
held = [bytes(block) for block in blocks(int(sys.argv[1]))]
print("held", flush=True)
sys.stdin.read()
"""
_COMMANDS_AT_ONCE = 10
_SECONDS = 3600


async def write_file(box: AsyncSandbox, name: str, mib: int) -> None:
    """Writes a new file from start to end, and flushes it."""
    await _write(box, _WRITE, name, mib)


async def write_tree(box: AsyncSandbox, name: str, mib: int) -> None:
    """Writes a folder of files of 1 MiB, and flushes it."""
    await _write(box, _WRITE_TREE, name, mib)


async def _write(box: AsyncSandbox, program: str, name: str, mib: int) -> None:
    result = await box.run(["python3", "-c", program, name, str(mib)], timeout=_SECONDS)
    expect(result.exit_code == 0, f"cannot write {mib} MiB: {result.stderr[-200:]!r}")


async def run_commands(box: AsyncSandbox) -> None:
    for first in range(0, COMMANDS, _COMMANDS_AT_ONCE):
        numbers = range(first, first + _COMMANDS_AT_ONCE)
        await asyncio.gather(*(box.run(["echo", str(number)]) for number in numbers))


async def hold_memory(box: AsyncSandbox) -> None:
    process = await box.start(["python3", "-c", _HOLD, str(MEMORY_MIB)], stdin=True)
    async for chunk in process.output():
        expect(chunk.data.startswith(b"held"), f"cannot use the memory: {chunk.data[-200:]!r}")
        return
