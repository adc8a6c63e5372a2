"""Runs commands in a real guest, as root unless the caller says otherwise."""

import textwrap
from collections.abc import Sequence
from typing import Any

from sandmesh import Process, Result, Sandbox
from sandmesh_checks.harness.failure import Failure, expect

# Only a failing check waits this long, in an emulated guest on a busy machine.
COMMAND_SECONDS = 180
# The guest chooses how much it prints.
MAX_OUTPUT_BYTES = 1 << 20
CURL = "curl --silent --show-error --max-time 60"

_PRELUDE = """
import contextlib, socket, struct, sys, time
socket.setdefaulttimeout(30)
def attempt(address, port, kind=socket.SOCK_STREAM, protocol=0, source=None, family=socket.AF_INET):
    with contextlib.suppress(OSError), socket.socket(family, kind, protocol) as sender:
        sender.settimeout(1)
        if source:
            sender.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            sender.bind((source, 0))
        sender.connect((address, port))
        sender.send(bytes.fromhex("0800f7ff00000000"))
        return True
    return False
def question(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return b"\\0\\7\\1\\0\\0\\1" + bytes(6) + labels + b"\\0\\0\\1\\0\\1"
"""


def attempt(box: Sandbox, command: str | Sequence[str], **options: Any) -> Result:
    """Runs a command, which must exit but may fail."""
    defaults: dict[str, Any] = {
        "user": "root",
        "timeout": COMMAND_SECONDS,
        "max_output_bytes": MAX_OUTPUT_BYTES,
    }
    result = box.run(command, **defaults | options)
    expect(result.outcome == "exited", f"a command in the guest ended so: {result}")
    return result


def run(box: Sandbox, command: str | Sequence[str], **options: Any) -> str:
    """Runs a command, which must succeed, and returns its text."""
    result = attempt(box, command, **options)
    said = (result.stdout + result.stderr).decode(errors="replace")
    expect(result.exit_code == 0, f"a command in the guest exited with {result.exit_code}: {said}")
    return result.text


def python_argv(script: str) -> list[str]:
    return ["python3", "-Suc", _PRELUDE + textwrap.dedent(script)]


def python(box: Sandbox, script: str) -> str:
    return run(box, python_argv(script))


def log_position(box: Sandbox) -> int:
    """The sequence number of the sandbox's latest egress log entry."""
    return max((entry.sequence for entry in box.egress_log()), default=0)


def denials(box: Sandbox, after: int = 0) -> set[tuple[str, int, str]]:
    """The host, port and reason of each denial in the egress log."""
    entries = box.egress_log(denied_only=True, after_sequence=after)
    return {(entry.host, entry.port, entry.reason) for entry in entries}


def wait_for_output(process: Process, text: bytes, offset: int = 0) -> int:
    """Waits for a process to print `text`. Returns the offset after the chunk that ended it."""
    seen = b""
    for chunk in process.output(offset=offset, timeout=COMMAND_SECONDS):
        seen = seen[-MAX_OUTPUT_BYTES:] + chunk.data
        if text in seen:
            return chunk.offset + len(chunk.data)
    raise Failure(f"the command ended without printing {text!r}: {seen!r}")
