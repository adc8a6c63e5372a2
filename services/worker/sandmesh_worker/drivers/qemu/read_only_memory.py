"""Lets QEMU before 8.2 map an image that it has no right to write.

Those versions open a memory file for writing even to map it privately. Granting that would let one
escaped guest rewrite the memory of every sandbox of its template. Instead, the image is QEMU's
standard input, opened read-only, and a seccomp filter answers that one `open` with "error 0",
which QEMU reads as descriptor 0. It is QEMU's only `open` whose flags are `O_RDWR` alone.
"""

import ctypes
import os
import struct

from sandmesh_worker.threads import call_libc

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _THIRD_ARGUMENT = 0, 4, 32
_X86_64, _OPENAT = 0xC000003E, 257
_ERRNO, _ALLOW = 0x00050000, 0x7FFF0000

# Operation, instructions to skip if true, and if false, operand.
_FILTER = (
    (_LOAD, 0, 0, _ARCHITECTURE),
    (_JUMP_IF_EQUAL, 0, 5, _X86_64),
    (_LOAD, 0, 0, _NUMBER),
    (_JUMP_IF_EQUAL, 0, 3, _OPENAT),
    (_LOAD, 0, 0, _THIRD_ARGUMENT),
    (_JUMP_IF_EQUAL, 0, 1, os.O_RDWR),
    (_RETURN, 0, 0, _ERRNO | 0),
    (_RETURN, 0, 0, _ALLOW),
)


def answer_open_with_standard_input() -> None:
    """Installs the filter, for good, on the calling thread and what it starts."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    call_libc("prctl", _PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program)
