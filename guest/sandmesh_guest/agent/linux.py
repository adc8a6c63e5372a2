"""System calls that Python does not wrap."""

import ctypes
import os
import signal
import sys
import termios
import time
from fcntl import ioctl

libc = ctypes.CDLL(None, use_errno=True)

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_NOATIME = 1024
MS_BIND = 4096
MS_MOVE = 8192
MS_ALL_SHARED = 1 << 14 | 1 << 20
_MNT_DETACH = 2
_RB_AUTOBOOT = 0x01234567


def checked(result: int) -> int:
    """Returns the result of a call to the C library, or raises its error."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def call(*argv: str) -> bool:
    """Runs a program to its end, and says whether it succeeded. Only for the boot."""
    return not os.waitpid(os.posix_spawn(argv[0], argv, {}), 0)[1]


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    arguments = (source.encode(), target.encode(), kind.encode())
    if libc.mount(*arguments, ctypes.c_ulong(flags), options.encode()):
        code = ctypes.get_errno()
        raise OSError(code, f"mounting {source}: {os.strerror(code)}", target)


def bind_file(source: str, target: str) -> None:
    paths = map(os.fsencode, (source, target))
    checked(libc.mount(*paths, None, ctypes.c_ulong(MS_BIND), None))


def unmount(target: str) -> None:
    checked(libc.umount2(target.encode(), _MNT_DETACH))


def end_machine() -> None:
    """Resets the machine, which ends either VMM. Firecracker would not notice a power-off."""
    libc.reboot(_RB_AUTOBOOT)


def signal_main_thread(pid: int, number: int) -> None:
    """Signals a process's first thread, if it is there, so that its wait is cut short."""
    libc.tgkill(pid, pid, number)


def open_signal_queue(number: int) -> int:
    """Blocks a signal, and returns a `signalfd` that is readable while it is pending."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    mask = (ctypes.c_uint64 * 16)(1 << number - 1)
    return checked(libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))


def open_timer(seconds: int) -> int:
    """Returns a `timerfd` that becomes readable at this interval."""
    descriptor = checked(libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC))
    interval_and_first = (ctypes.c_long * 4)(seconds, 0, seconds, 0)
    checked(libc.timerfd_settime(descriptor, 0, interval_and_first, None))
    return descriptor


def unread_bytes(descriptor: int) -> int:
    return int.from_bytes(ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def write_setting(path: str, value: object) -> None:
    """Writes to one of the kernel's files."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
