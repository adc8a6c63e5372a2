"""The system calls for mounts and privileges that Python lacks. Their numbers are x86-64's."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Iterable
from pathlib import Path

# MOUNT_ATTR_*
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 0x1, 0x2, 0x4, 0x8
_ID_MAPPED = 0x10_0000

_NUMBERS = {
    "capset": 126,
    "pivot_root": 155,
    "prctl": 157,
    "mount": 165,
    "umount2": 166,
    "keyctl": 250,
    "unshare": 272,
    "syncfs": 306,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "mount_setattr": 442,
}
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE_NEWNS, _CLONE_NEWUSER = 0x2_0000, 0x1000_0000
_MS_REC, _MS_SLAVE = 0x4000, 0x8_0000
_MNT_DETACH = 2
_OPEN_TREE_CLONE = 1
_FS_CLOEXEC = 1
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING, _FSCONFIG_CREATE = 0, 1, 6
_MOVE_MOUNT_F_EMPTY_PATH = 4
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION = 0x2008_0522
_KEYCTL_JOIN_SESSION_KEYRING = 1
_STACK_BYTES = 64 << 10

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes) -> int:
    words = [each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments]
    result: int = _libc.syscall(_NUMBERS[name], *words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def unshare_mounts() -> None:
    """Enters a new mount namespace, so that no later mount of this thread's shows on the host."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", 0, b"/", 0, _MS_REC | _MS_SLAVE, 0)


def mount_tmpfs(target: Path, mode: int = 0o755) -> None:
    _call("mount", b"tmpfs", bytes(target), b"tmpfs", NO_SETUID | NO_DEVICES, b"mode=%o" % mode)


def clone_tree(source: Path, attributes: int) -> int:
    """A bind mount that is not attached anywhere yet, as a descriptor."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    tree = _call("open_tree", _AT_FDCWD, bytes(source), flags)
    _set_attributes(tree, attributes)
    return tree


def new_mount(kind: str, device: Path, flags: Iterable[str], attributes: int) -> int:
    """A mount of a block device that is not attached anywhere yet, as a descriptor."""
    context = _call("fsopen", kind.encode(), _FS_CLOEXEC)
    try:
        _call("fsconfig", context, _FSCONFIG_SET_STRING, b"source", bytes(device), 0)
        for flag in flags:
            _call("fsconfig", context, _FSCONFIG_SET_FLAG, flag.encode(), 0, 0)
        _call("fsconfig", context, _FSCONFIG_CREATE, 0, 0, 0)
        return _call("fsmount", context, _FS_CLOEXEC, attributes)
    finally:
        os.close(context)


def map_owner(tree: int, namespace: int) -> None:
    """Makes a detached mount show its files' owners as a user namespace maps them."""
    _set_attributes(tree, _ID_MAPPED, namespace)


def _set_attributes(tree: int, attributes: int, namespace: int = 0) -> None:
    request = struct.pack("4Q", attributes, 0, 0, namespace)
    _call("mount_setattr", tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, request, len(request))


def attach_tree(tree: int, target: Path) -> None:
    _call("move_mount", tree, b"", _AT_FDCWD, bytes(target), _MOVE_MOUNT_F_EMPTY_PATH)


def detach_tree(target: Path) -> None:
    _call("umount2", bytes(target), _MNT_DETACH)


def sync_filesystem(descriptor: int) -> None:
    _call("syncfs", descriptor)


def open_mapping(owner: int, shown_as: int) -> int:
    """A user namespace that maps one id, as a descriptor. Only a process can make one."""
    # The child only calls `_exit`. A fork would run the handlers of every library.
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.byref(stack, _STACK_BYTES)
    child = _libc.clone(_libc["_exit"], top, _CLONE_NEWUSER | signal.SIGCHLD, None)
    if child < 0:
        raise OSError(ctypes.get_errno(), "cannot make a user namespace")
    try:
        # A process that has ended keeps its credentials until it is reaped.
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child}/{name}").write_text(f"{owner} {shown_as} 1")
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.waitpid(child, 0)


def enter_empty_root() -> None:
    """Pivots to an empty tmpfs root, and detaches the host's mounts.

    Any folder would do as the mount point, and /proc exists.
    """
    mount_tmpfs(Path("/proc"))
    os.chdir("/proc")
    try:
        _call("pivot_root", b".", b".")
        _call("umount2", b".", _MNT_DETACH)
    except OSError as error:
        # An initramfs cannot be detached. The chroot hides it all the same.
        if error.errno != errno.EINVAL:
            raise
    # Linux also refuses a process in a chroot a user namespace, where it would have capabilities.
    os.mkdir("root")
    os.chroot("root")
    os.chdir("/")


def become(uid: int) -> None:
    """Takes `uid` as user and only group, with no capability and no way to gain one."""
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Leaves root's keyring behind. A kernel or a container may have no keyrings.
    with contextlib.suppress(OSError):
        _call("keyctl", _KEYCTL_JOIN_SESSION_KEYRING, 0)
