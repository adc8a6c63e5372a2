"""Checks what a guest says about its files, and converts it. No name can point elsewhere."""

import posixpath

from sandmesh.v1.files_pb2 import FileChange, FileInfo
from sandmesh_guest import records
from sandmesh_guest.v1.file_operations_pb2 import FileReply
from sandmesh_worker.api.files import limits
from sandmesh_worker.api.files.exchange import malformed_reply
from sandmesh_worker.guest.faults import printable
from sandmesh_worker.guest.file_types import FILE_TYPES

# The years 1 to 9999, which is all that a `Timestamp` can hold.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799
_MAX_ETAG_LENGTH = 64


def file_info(entry: FileReply.Entry, directory: str | None = None) -> FileInfo:
    """Converts an entry. With `directory`, the entry is from that directory's listing."""
    if directory is None:
        path = absolute(entry.path)
    elif b"/" in entry.path or not 0 < len(entry.path) <= limits.MAX_NAME_BYTES:
        raise malformed_reply()
    else:
        path = _below(directory, entry.path)
    # It goes into an HTTP header.
    plain = entry.etag.isascii() and (entry.etag.replace("-", "") or "0").isalnum()
    if entry.size < 0 or not plain or len(entry.etag) > _MAX_ETAG_LENGTH:
        raise malformed_reply()
    if records.attribute_bytes(entry.attributes) > records.MAX_ATTRIBUTE_BYTES:
        raise malformed_reply()
    info = FileInfo(
        name=posixpath.basename(path),
        path=path,
        type=FILE_TYPES.get(entry.mode & 0o170000, FileInfo.TYPE_UNSPECIFIED),
        size=entry.size,
        mode=f"{entry.mode & 0o7777:04o}",
        uid=entry.uid,
        gid=entry.gid,
        owner=printable(entry.owner[: limits.MAX_USER_LENGTH]),
        group=printable(entry.group[: limits.MAX_USER_LENGTH]),
        link_target=_text(entry.link_target),
        etag=entry.etag,
        real_path=absolute(entry.real_path) if entry.real_path else "",
        attributes={records.ATTRIBUTE_PREFIX + key: text for key, text in entry.attributes.items()},
    )
    info.modify_time.seconds = min(max(entry.modify_seconds, _EARLIEST), _LATEST)
    info.modify_time.nanos = entry.modify_nanos % 10**9
    return info


def file_change(change: FileReply.Change, root: str) -> FileChange:
    # The two enums have the same numbers.
    kind = FileChange.Kind.ValueType(change.kind)
    if not kind or kind not in FileChange.Kind.values():
        raise malformed_reply()
    return FileChange(
        kind=kind,
        path=_below(root, change.path) if change.path else root,
        old_path=_below(root, change.old_path) if change.old_path else "",
        directory=change.directory,
        metadata_only=change.metadata_only,
    )


def absolute(path: bytes) -> str:
    if not path.startswith(b"/"):
        raise malformed_reply()
    return _below("/", path.lstrip(b"/")) if path.strip(b"/") else "/"


def _below(directory: str, path: bytes) -> str:
    if any(part in (b"", b".", b"..") for part in path.split(b"/")):
        raise malformed_reply()
    return posixpath.join(directory, _text(path))


def _text(raw: bytes) -> str:
    if b"\0" in raw or len(raw) > 2 * limits.MAX_PATH_BYTES:
        raise malformed_reply()
    return raw.decode(errors="replace")
