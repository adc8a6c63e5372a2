"""Forks the child of one operation, which becomes the user, does it, answers and exits."""

import errno
import os
import signal
import socket
from contextlib import suppress

from sandmesh_guest.agent import accounts
from sandmesh_guest.agent.cgroups import Cgroups
from sandmesh_guest.agent.files import archives, content, entries, flushing, watching
from sandmesh_guest.agent.files.credentials import Credentials
from sandmesh_guest.agent.files.idempotency import CompletedChanges, key_lock
from sandmesh_guest.agent.files.peer import Failed, Peer
from sandmesh_guest.agent.identity import Identity
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.records import Problem
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply

# These can fill memory, through a tmpfs or a compressed archive, so they count as commands do.
_BULKY = ("write", "unpack", "move", "pack")
_HIGHEST_DESCRIPTOR = 2**31 - 1


class FileOperations:
    """Runs each file operation in a forked child."""

    def __init__(self, identity: Identity, cgroups: Cgroups) -> None:
        self._identity = identity
        self._cgroups = cgroups
        self._completed = CompletedChanges()

    def start(self, operation: FileOperation) -> socket.socket:
        """Forks the child and returns our end of its stream. It is reaped as an orphan."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                if os.fork() == 0:
                    try:
                        self._serve(theirs, operation)
                    finally:
                        os._exit(0)
            except OSError:
                ours.close()
                raise
        ours.setblocking(False)
        return ours

    def _serve(self, connection: socket.socket, operation: FileOperation) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Holding the agent's descriptors would keep its other streams and pipes from ending.
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, _HIGHEST_DESCRIPTOR)
        peer = Peer(connection)
        try:
            reply = self._perform(peer, operation)
        except Exception as error:
            reply = FileReply(error=_explain(error))
        peer.reply(reply)

    def _perform(self, peer: Peer, operation: FileOperation) -> FileReply:
        kind = operation.WhichOneof("kind")
        if kind in _BULKY:
            with suppress(OSError):
                self._cgroups.join_transfers()
        user = operation.user or self._identity.user or "root"
        account = accounts.resolve(user, read_file("/etc/passwd"), read_file("/etc/group"))
        # A write keeps root as its saved uid, only to give its file the replaced file's owner.
        who = Credentials(account, privileged=operation.privileged, keeps_root=kind == "write")
        cwd = self._identity.cwd or (account.home if os.path.isdir(account.home) else "/")

        def locate(path: str) -> str:
            if path == "~" or path.startswith("~/"):
                path = account.home.rstrip("/") + path[1:] or "/"
            return os.path.join("/", cwd, path)

        path = locate(operation.path)
        if kind != "write":
            path = path.rstrip("/") or "/"
        if kind in ("stat", "list", "read", "pack", "watch"):
            return _query(peer, who, path, operation)
        destination = locate(operation.move.destination).rstrip("/") or "/"
        skipped = 0
        uploads = kind in ("write", "unpack")
        # An upload ends when it is cut. Anything else runs on, and its retry must not race it.
        with key_lock(b"" if uploads else operation.key):
            if operation.key not in self._completed:
                skipped = _change(peer, who, path, destination, operation)
                self._completed.add(operation.key)
            elif uploads:
                for _ in peer.receive():
                    pass
        match kind:
            case "remove":
                reply = FileReply(done=True)
            case "move":
                reply = FileReply(entry=_outcome(destination, follow=False))
            case "make_directory":
                reply = FileReply(entry=_outcome(path))
            case _:
                reply = FileReply(written=FileReply.Written(entry=_outcome(path), skipped=skipped))
        reply.flushed = True
        return reply


def _query(peer: Peer, who: Credentials, path: str, operation: FileOperation) -> FileReply:
    match operation.WhichOneof("kind"):
        case "stat":
            return FileReply(entry=entries.look_up(path, follow=not operation.stat.no_follow))
        case "list":
            return FileReply(listing=entries.list_directory(path, operation.list))
        case "read":
            content.read(peer, who, path, operation.read)
        case "pack":
            archives.pack(peer, path, operation.pack)
        case "watch":
            watching.watch(peer, path, operation.watch)
    return FileReply(done=True)


def _change(
    peer: Peer, who: Credentials, path: str, destination: str, operation: FileOperation
) -> int:
    match operation.WhichOneof("kind"):
        case "make_directory":
            with who.anchored(path, parents=operation.make_directory.parents) as anchor:
                entries.make_directory(anchor, operation.make_directory)
            flushing.flush_entry(path)
        case "move":
            _move(who, path, destination, operation.move)
            flushing.flush_entry(destination)
            flushing.flush_entry(path)
        case "remove":
            _remove(who, path, operation.remove)
            flushing.flush_entry(path)
        case "write":
            content.write(peer, who, path, operation.write)
        case "unpack":
            return archives.unpack(peer, path, operation.unpack)
        case _:
            raise OSError(errno.ENOSYS, "the sandbox's agent is too old for this")
    return 0


def _move(who: Credentials, path: str, destination: str, request: FileOperation.Move) -> None:
    with who.anchored(path) as source:
        # No parents are made for a source that is missing.
        os.lstat(source)
        with who.anchored(destination, parents=request.parents) as target:
            if entries.rename(source, target, request):
                return
    # A copy goes by name through trees, in which a command can place links meanwhile.
    who.drop_privileges()
    entries.move_by_copying(path, destination, request)


def _remove(who: Credentials, path: str, request: FileOperation.Remove) -> None:
    try:
        with who.anchored(path) as anchor:
            entries.remove(anchor, request)
    except FileNotFoundError:
        if not request.missing_ok or os.path.lexists(path):
            raise


def _outcome(path: str, *, follow: bool = True) -> FileReply.Entry:
    """Describes a changed path, or only names it if it is gone: the change still succeeded."""
    try:
        return entries.describe(path, os.stat(path, follow_symlinks=follow))
    except OSError:
        return FileReply.Entry(path=os.fsencode(os.path.normpath(path)))


def _explain(error: Exception) -> FileReply.Error:
    match error:
        case Failed():
            code, message = str(error.problem), str(error)
        case Refusal():
            code, message = Problem.BAD_USER, str(error)
        case OSError(errno=int(number), strerror=str(cause)):
            paths = [each for each in (error.filename, error.filename2) if each]
            where = " to ".join(repr(os.fsdecode(each)[-600:]) for each in paths)
            cause = cause[:1].lower() + cause[1:]
            code, message = errno.errorcode.get(number, ""), f"{where}: {cause}" if where else cause
        case _:
            code, message = "", f"the operation failed in the guest: {error!r}"
    return FileReply.Error(code=code, message=message[:2000].encode(errors="replace").decode())
