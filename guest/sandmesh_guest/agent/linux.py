"""System calls that Python does not wrap, and small files."""

import ctypes
import errno
import os
import signal
import stat
import time

libc = ctypes.CDLL(None, use_errno=True)

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_NOATIME = 1024
MS_MOVE = 8192
_RB_AUTOBOOT = 0x01234567
# Commands can replace any file that the agent reads, so none is read without a bound.
_MAX_FILE_BYTES = 4 << 20


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    arguments = (source.encode(), target.encode(), kind.encode())
    if libc.mount(*arguments, ctypes.c_ulong(flags), options.encode()):
        code = ctypes.get_errno()
        raise OSError(code, f"mounting {source}: {os.strerror(code)}", target)


def end_machine() -> None:
    """Resets the machine, which ends either VMM. Firecracker would not notice a power-off."""
    libc.reboot(_RB_AUTOBOOT)


def open_signal_queue(number: int) -> int:
    """Blocks a signal, and returns a `signalfd` that is readable while it is pending."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    mask = (ctypes.c_uint64 * 16)(1 << number - 1)
    descriptor: int = libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make a signalfd")
    return descriptor


def open_timer(seconds: int) -> int:
    """Returns a `timerfd` that becomes readable at this interval."""
    descriptor: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    interval_and_first = (ctypes.c_long * 4)(seconds, 0, seconds, 0)
    if descriptor < 0 or libc.timerfd_settime(descriptor, 0, interval_and_first, None):
        raise OSError(ctypes.get_errno(), "cannot make a timerfd")
    return descriptor


def read_file(path: str) -> bytes:
    """A regular file's content, or nothing if there is none to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return b""
        # The kernel's own files have no size.
        return os.read(descriptor, min(status.st_size or 4096, _MAX_FILE_BYTES))
    finally:
        os.close(descriptor)


def write_setting(path: str, value: object) -> None:
    """Writes to one of the kernel's files."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes, mode: int = 0o644) -> None:
    """Overwrites in place, which is quick and works on a full disk. Replaces a symbolic link."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags, mode)
    except OSError as error:
        if error.errno == errno.ELOOP:
            os.unlink(path)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, mode)
    try:
        os.write(descriptor, content)
        if os.fstat(descriptor).st_size > len(content):
            os.ftruncate(descriptor, len(content))
    finally:
        os.close(descriptor)
