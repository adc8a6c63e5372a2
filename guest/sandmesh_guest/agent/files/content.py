"""Reading a regular file, and replacing one atomically."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandmesh_guest import records
from sandmesh_guest.agent.files import attributes, entries, flushing
from sandmesh_guest.agent.files.credentials import Credentials
from sandmesh_guest.agent.files.peer import Failed, Peer
from sandmesh_guest.records import Problem
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply

_KINDS = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}
_ACCESS_LIST = "system.posix_acl_access"


def require_regular(path: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise entries.error(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "a device")
        raise Failed(Problem.SPECIAL_FILE, f"{path!r} is {kind}, not a regular file")


@contextmanager
def opened(path: str, pinned: str | None = None) -> Iterator[tuple[int, os.stat_result]]:
    # Check before opening too: merely opening a FIFO or a device has effects.
    require_regular(path, os.lstat(pinned) if pinned else os.stat(path))
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
    descriptor = os.open(pinned, flags | os.O_NOFOLLOW) if pinned else os.open(path, flags)
    try:
        require_regular(path, status := os.fstat(descriptor))
        yield descriptor, status
    finally:
        os.close(descriptor)


def read(peer: Peer, who: Credentials, path: str, request: FileOperation.Read) -> None:
    with who.pinned(path) as pinned, opened(path, pinned) as (descriptor, status):
        entry = entries.describe(path, status)
        if request.etag not in ("", entry.etag):
            raise Failed(Problem.CHANGED, f"{path!r} has changed since it was last read")
        length = request.length if request.HasField("length") else 1 << 63
        offset = request.offset if request.offset >= 0 else max(0, status.st_size + request.offset)
        reading = FileReply.Reading(entry=entry, offset=offset)
        # The kernel's own files are on filesystems with no blocks, and their sizes mean nothing.
        if not os.fstatvfs(descriptor).f_blocks:
            peer.reply(FileReply(reading=reading))
            _send_until_end(peer, descriptor, offset, length)
            return
        if offset > status.st_size:
            raise Failed(Problem.PAST_THE_END, f"{path!r} has only {status.st_size} bytes")
        reading.size = min(length, status.st_size - offset)
        peer.reply(FileReply(reading=reading))
        send_range(peer, path, descriptor, offset, offset + reading.size)


def _send_until_end(peer: Peer, descriptor: int, offset: int, length: int) -> None:
    if offset:
        os.lseek(descriptor, offset, os.SEEK_SET)
    with suppress(BlockingIOError):
        while length and (data := os.read(descriptor, min(length, records.MAX_DATA_BYTES))):
            peer.send(data)
            length -= len(data)


def send_range(peer: Peer, path: str, descriptor: int, offset: int, end: int) -> None:
    while offset < end:
        data = os.pread(descriptor, min(end - offset, records.MAX_DATA_BYTES), offset)
        if not data:
            raise Failed(Problem.CHANGED, f"{path!r} was cut short while it was being read")
        peer.send(data)
        offset += len(data)
        if offset < end and records.is_zeros(data):
            hole = max(0, min(_next_data(descriptor, offset), end) - offset)
            peer.send_zeros(hole)
            offset += hole


def _next_data(descriptor: int, offset: int) -> int:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        return os.fstat(descriptor).st_size if error.errno == errno.ENXIO else offset


class Draft:
    """A new file that is invisible until `publish`. It is unnamed if possible, so none is left."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._named = False
        try:
            self.descriptor = os.open(os.path.dirname(path), os.O_WRONLY | os.O_TMPFILE, 0o666)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise entries.error(error.errno or 0, path) from None
            self._name = entries.draft_name(path)
            self.descriptor = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            self._named = True

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        os.close(self.descriptor)
        if self._named:
            with suppress(FileNotFoundError):
                os.unlink(self._name)
        if isinstance(error, OSError) and error.errno:
            raise entries.error(error.errno, self._path) from None

    def fill(self, pieces: Iterable[bytes | int]) -> None:
        """Writes the content. A number is a run of zeros, which is left as a hole."""
        size = written = 0
        for piece in pieces:
            if isinstance(piece, int):
                size += piece
                continue
            rest = memoryview(piece)
            while rest:
                count = os.pwrite(self.descriptor, rest, size)
                rest = rest[count:]
                written = size = size + count
        if written < size:
            os.ftruncate(self.descriptor, size)

    def publish(self, *, exclusive: bool = False) -> None:
        """Gives the file its path, atomically. Unless `exclusive`, it replaces what is there."""
        try:
            self._link(self._path)
        except OSError as error:
            # A named draft may be on a filesystem that has no hard links.
            exists = error.errno == errno.EEXIST
            if (exists and exclusive) or not (exists or self._named):
                raise
            if not self._named:
                self._name = entries.draft_name(self._path)
                self._link(self._name)
                self._named = True
            os.rename(self._name, self._path)

    def _link(self, path: str) -> None:
        # With a directory, though unused, Python calls `linkat`, which follows the link in /proc.
        os.link(f"/proc/self/fd/{self.descriptor}", path, src_dir_fd=self.descriptor)


def write(peer: Peer, who: Credentials, path: str, request: FileOperation.Write) -> None:
    if os.path.basename(path) in ("", ".", ".."):
        raise entries.error(errno.EISDIR, path)
    if request.exclusive and os.path.lexists(path):
        raise entries.error(errno.EEXIST, path)
    with ExitStack() as undo:
        pinned = undo.enter_context(who.pinned(path, parents=request.parents))
        if request.parents and not pinned:
            entries.make_parents(path)
        old = None
        with suppress(FileNotFoundError):
            # Hold it by descriptor, so that the owner is copied from the file that was checked.
            held = (
                os.open(pinned, os.O_PATH | os.O_NOFOLLOW) if pinned else os.open(path, os.O_PATH)
            )
            old = f"/proc/self/fd/{held}"
            undo.callback(os.close, held)
            require_regular(path, os.stat(old))
            if not os.access(old, os.W_OK):
                raise entries.error(errno.EACCES, path)
        draft = undo.enter_context(Draft(target := pinned or os.path.realpath(path)))
        if old:
            os.fchmod(draft.descriptor, 0o600)
        attributes.write(draft.descriptor, request.attributes)
        draft.fill(peer.receive())
        mode = request.mode if request.HasField("mode") else None
        if request.HasField("modify_nanos"):
            os.utime(draft.descriptor, ns=(request.modify_nanos, request.modify_nanos))
        if old:
            (_take_over if pinned else _inherit)(draft.descriptor, old, mode)
        elif mode is not None:
            os.fchmod(draft.descriptor, mode)
        # The content first, so that a crash leaves the old file or the new one.
        flushing.flush_descriptor(draft.descriptor)
        draft.publish(exclusive=request.exclusive)
    flushing.flush_entry(target)


def _take_over(descriptor: int, old: str, mode: int | None) -> None:
    """Gives a draft the permissions of the file that it replaces, as `chown` would leave them."""
    _copy_access_list(descriptor, old)
    kept = stat.S_IMODE(os.stat(old).st_mode) & ~(stat.S_ISUID | stat.S_ISGID)
    os.fchmod(descriptor, kept if mode is None else mode)


def _inherit(descriptor: int, old: str, mode: int | None) -> None:
    """Gives a draft the owner and permissions of the file that it replaces."""
    status, user = os.stat(old), os.getuid()
    if mode is not None and user not in (0, status.st_uid):
        raise entries.error(errno.EPERM, old)
    mode = stat.S_IMODE(status.st_mode) if mode is None else mode
    if user not in (0, status.st_uid):
        # As when the kernel lets one user write to another's program.
        mode &= ~stat.S_ISUID
    if user and status.st_gid not in os.getgroups():
        mode &= ~stat.S_ISGID
    _copy_access_list(descriptor, old)
    # The one step that takes root: whoever may write to a file does not thereby come to own it.
    with _as_root():
        os.fchown(descriptor, status.st_uid, status.st_gid)
        os.fchmod(descriptor, mode)


def _copy_access_list(descriptor: int, old: str) -> None:
    with suppress(OSError):
        os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))


@contextmanager
def _as_root() -> Iterator[None]:
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(os.getuid())
