"""Makes a process group for a command to join, so that the command is not its leader.

A leader cannot start a session. `setsid` would fork and exit with 0, and its program's output and
status would be lost.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sandmesh_guest.agent.linux import checked, libc

# It shares everything, so nothing is copied. It has no exit signal, so only we see it end.
_CLONE_VM_FS_FILES_VFORK = 0x100 | 0x200 | 0x400 | 0x4000
_WAIT_FOR_ALL = 0x40000000
_STACK = ctypes.create_string_buffer(32 << 10)
_STACK_TOP = ctypes.c_void_p(ctypes.addressof(_STACK) + len(_STACK))


@contextmanager
def new_group() -> Iterator[int]:
    """Yields the group's id. Its leader has exited, and is collected when the block ends."""
    leader = checked(libc.clone(libc.setpgrp, _STACK_TOP, _CLONE_VM_FS_FILES_VFORK, None))
    try:
        yield leader
    finally:
        os.waitpid(leader, _WAIT_FOR_ALL)
