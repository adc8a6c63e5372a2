"""Checks a command that a caller asks to start, on either plane."""

from google.protobuf.duration_pb2 import Duration

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common import fields

# The arguments travel to the guest in one frame, and Linux takes no single string of more than
# 128 KiB.
MAX_ARGUMENTS = 4096
MAX_ARGUMENT_BYTES = (128 << 10) - 1
MAX_ARGV_BYTES = 512 << 10
MAX_PATH_BYTES = 4095
MAX_USER_LENGTH = 65
MAX_TAG_LENGTH = 256
# A terminal's size is two 16-bit numbers.
MAX_TERMINAL_SIZE = 65535


def checked_process(process: Process) -> Process:
    """A copy that has only what a caller may set."""
    if not process.argv or not process.argv[0]:
        raise fields.invalid("process.argv", "must name a program")
    fields.check_size(process.argv, MAX_ARGUMENTS, "arguments", "process.argv")
    for index, argument in enumerate(process.argv):
        _check_string(argument, MAX_ARGUMENT_BYTES, f"process.argv[{index}]")
    fields.check_size("".join(process.argv).encode(), MAX_ARGV_BYTES, "bytes", "process.argv")
    fields.check_env(process.env, "process.env")
    check_user_and_cwd(process.user, process.cwd, "process.")
    fields.check_text(process.tag, MAX_TAG_LENGTH, "process.tag")
    checked = Process(
        argv=process.argv,
        env=process.env,
        cwd=process.cwd,
        user=process.user,
        stdin=process.stdin,
        tag=process.tag,
        timeout_spares_descendants=process.timeout_spares_descendants,
    )
    if process.HasField("output_grace"):
        checked.output_grace.CopyFrom(checked_timeout(process.output_grace, "process.output_grace"))
    if process.HasField("timeout"):
        checked.timeout.CopyFrom(checked_timeout(process.timeout, "process.timeout"))
    if process.HasField("terminal"):
        for side in ("rows", "columns"):
            size = getattr(process.terminal, side)
            fields.check_range(size, 0, MAX_TERMINAL_SIZE, f"process.terminal.{side}")
        checked.terminal.CopyFrom(process.terminal)
    return checked


def check_user_and_cwd(user: str, cwd: str, prefix: str) -> None:
    _check_string(cwd, MAX_PATH_BYTES, f"{prefix}cwd")
    fields.check_text(user, MAX_USER_LENGTH, f"{prefix}user")


def checked_timeout(timeout: Duration, field: str) -> Duration:
    fields.seconds(timeout, 0.001, fields.MAX_LIFETIME_SECONDS, field)
    return timeout


def check_code(code: str, field: str) -> None:
    """Checks a cell, or a command for a shell. It travels as a command's arguments do."""
    _check_string(code, MAX_ARGV_BYTES, field)


def _check_string(text: str, most_bytes: int, field: str) -> None:
    fields.check_size(text.encode(), most_bytes, "bytes", field)
    if "\0" in text:
        raise fields.invalid(field, "must not have a NUL byte")
