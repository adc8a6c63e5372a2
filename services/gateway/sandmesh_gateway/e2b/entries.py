"""Translates paths, files and changes between E2B's forms and the native ones."""

import posixpath
import stat

from sandmesh.v1.files_pb2 import FileChange, FileInfo
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.views import Json

# A file's metadata is its extended attributes under this name, where E2B keeps it too.
METADATA_PREFIX = "user.e2b."

_FILE_TYPES = {
    FileInfo.TYPE_DIRECTORY: "FILE_TYPE_DIRECTORY",
    FileInfo.TYPE_SYMLINK: "FILE_TYPE_SYMLINK",
}
_TYPE_LETTERS = {
    FileInfo.TYPE_DIRECTORY: "d",
    FileInfo.TYPE_SYMLINK: "L",
    FileInfo.TYPE_FIFO: "p",
    FileInfo.TYPE_SOCKET: "S",
    FileInfo.TYPE_DEVICE: "Dc",
}
_MODE_LETTERS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}


def native_path(path: str) -> str:
    """On E2B a relative path starts in the user's home, and only an empty one where commands do."""
    if not path or path == "~" or path.startswith(("/", "~/")):
        return path
    if path.startswith("~"):
        raise invalid(f"{path[:200]!r}: `~` names only the user's own home; give the whole path")
    return f"~/{posixpath.normpath(path)}"


def metadata(info: FileInfo) -> dict[str, str]:
    return {
        name.removeprefix(METADATA_PREFIX): value
        for name, value in info.attributes.items()
        if name.startswith(METADATA_PREFIX)
    }


def entry(info: FileInfo, target: FileInfo | None = None) -> Json:
    """A file as an E2B entry. A link has the type, mode and metadata of its `target`, if any."""
    is_link, shown = info.type == FileInfo.TYPE_SYMLINK, target or info
    view: Json = {
        "name": info.name or "/",
        "path": info.path,
        # Clients drop an entry of a type that they do not know, so a FIFO is called a file.
        "type": _FILE_TYPES.get(shown.type, "FILE_TYPE_FILE"),
        "size": str(info.size),
        "mode": 0 if is_link and not target else int(shown.mode, 8) & 0o777,
        "permissions": _permissions(info),
        "owner": info.owner or str(info.uid),
        "group": info.group or str(info.gid),
        "modifiedTime": info.modify_time.ToJsonString(),
        "metadata": metadata(shown),
    }
    if is_link:
        view |= {"isSymlink": True, "symlinkTarget": _destination(info, target)}
    return view


def _permissions(info: FileInfo) -> str:
    """The mode as Go prints it, such as `dtrwxrwxrwx`."""
    mode = int(info.mode, 8)
    special = "".join(letter for bit, letter in _MODE_LETTERS.items() if mode & bit)
    return (_TYPE_LETTERS.get(info.type, "") + special or "-") + stat.filemode(mode & 0o777)[1:]


def _destination(link: FileInfo, target: FileInfo | None) -> str:
    """Where a link leads. One that leads nowhere names itself."""
    if target is None:
        return link.path
    # An older agent resolves nothing.
    beside = posixpath.join(posixpath.dirname(link.path), link.link_target)
    return target.real_path or posixpath.normpath(beside)


def events(change: FileChange, root: str) -> list[tuple[str, str]]:
    """Each event's type, and its name below `root`. Missed changes are a write to `.`."""
    match change.kind:
        case FileChange.KIND_MOVED:
            kinds = [("RENAME", change.old_path), ("CREATE", change.path)]
        case FileChange.KIND_CREATED:
            # An upload appears whole, where E2B makes it, gives it its owner and then fills it.
            steps = ["CREATE"] if change.directory else ["CREATE", "CHMOD", "WRITE"]
            kinds = [(step, change.path) for step in steps]
        case FileChange.KIND_REMOVED:
            kinds = [("REMOVE", change.path)]
        case _:
            kinds = [("CHMOD" if change.metadata_only else "WRITE", change.path)]
    return [(f"EVENT_TYPE_{kind}", posixpath.relpath(path or root, root)) for kind, path in kinds]
