"""Reads tars that anyone may have made, within bounds and without extracting them.

Everything here blocks, and a bad tar is a `ValueError`. Only the confined `tar_check` may call
what decompresses: `is_tar` and `rewrite`.
"""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import zstandard

from sandmesh.dockerignore import clean
from sandmesh_worker.templates import limits

_EXTENSIONS = (b"x", b"g", b"X", b"L", b"K")
# How the header of an extended attribute begins.
ATTRIBUTE = "SCHILY.xattr."
KEPT_HEADERS = (f"{ATTRIBUTE}security.capability", f"{ATTRIBUTE}user.")
_MAX_GLOBAL_HEADERS = 64
_MAX_ID = 2**32 - 2
MAX_TIME = 2**33 - 1
_PIECE_BYTES = 1 << 16
_DAMAGE = (
    tarfile.TarError,
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zstandard.ZstdError,
    RecursionError,
    OverflowError,
)


@dataclass
class Budget:
    """What one image or context may still unpack to."""

    max_bytes: int
    max_files: int
    # Called often. It raises if the build has ended or the disk is full.
    check: Callable[[int], None] = lambda count: None
    bytes: int = 0
    files: int = 0

    def spend(self, count: int = 0, files: int = 0) -> None:
        self.bytes += count
        self.files += files
        if self.bytes > self.max_bytes:
            raise ValueError(f"it unpacks to more than {self.max_bytes >> 20} MiB")
        if self.files > self.max_files:
            raise ValueError(f"it has more than {self.max_files} files")
        self.check(count)


class _Header(tarfile.TarInfo):
    """Refuses the headers whose size would decide how much `tarfile` reads into memory."""

    max_extension_bytes = limits.MAX_TAR_HEADER_BYTES

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        if self.type in _EXTENSIONS and not 0 <= self.size <= self.max_extension_bytes:
            raise ValueError("it has an oversized header")
        if self.type == tarfile.GNUTYPE_SPARSE:
            self._refuse_sparse()
        return super()._proc_member(tar)  # type: ignore[misc]

    def _refuse_sparse(self, *_: object) -> NoReturn:
        raise ValueError("it has a file in tar's sparse format, which is not supported")

    _proc_gnusparse_00 = _proc_gnusparse_01 = _proc_gnusparse_10 = _refuse_sparse


class _RewrittenHeader(_Header):
    # One header now has what several had.
    max_extension_bytes = limits.MAX_METADATA_BYTES


class _Xz:
    """Decompresses xz. Unlike `lzma.open`, it does not let the stream choose its memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decompressor = lzma.LZMADecompressor(memlimit=limits.MAX_DECOMPRESSOR_BYTES)

    def read(self, size: int) -> bytes:
        while not self._decompressor.eof:
            hungry = self._decompressor.needs_input
            if not (piece := self._file.read(_PIECE_BYTES) if hungry else b"") and hungry:
                raise EOFError("it is cut short")
            if data := self._decompressor.decompress(piece, size):
                return data
        return b""


def decompressed(file: io.BufferedReader) -> Any:
    start = file.peek(8)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        decompressor = zstandard.ZstdDecompressor(max_window_size=limits.MAX_DECOMPRESSOR_BYTES)
        return decompressor.stream_reader(file, read_across_frames=True)
    if start.startswith(b"\xfd7zXZ\0"):
        return _Xz(file)
    return bz2.BZ2File(file) if start[:3] + start[4:8] == b"BZh1AY&" else file


class _Metered:
    """A reader that charges what it reads to a budget."""

    def __init__(self, stream: Any, budget: Budget) -> None:
        self._stream = stream
        self._budget = budget

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self._stream.read(size)
        except OSError as error:
            if error.errno:
                raise
            raise EOFError(str(error)) from None
        self._budget.spend(len(data))
        return data


def is_tar(file: io.BufferedReader) -> bool:
    """Whether the file is a tar, compressed or not. If so, it is left at its start."""
    try:
        block = decompressed(file).read(tarfile.BLOCKSIZE)
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except (*_DAMAGE, OSError):
        return False
    file.seek(0)
    return True


def reading(path: Path) -> tarfile.TarFile:
    """Opens a tar that `rewrite` made."""
    return tarfile.open(path, "r:", tarinfo=_RewrittenHeader, encoding="utf-8")


def writing(file: IO[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8")


def rewrite(
    source: io.BufferedReader,
    target: IO[bytes],
    budget: Budget,
    keep: Callable[[tarfile.TarInfo], bool],
) -> None:
    """Copies a tar, compressed or not, to a plain one that no other program can read otherwise."""
    with writing(target) as output:
        append(source, output, budget, keep)


def append(
    source: io.BufferedReader,
    output: tarfile.TarFile,
    budget: Budget,
    keep: Callable[[tarfile.TarInfo], bool],
) -> None:
    """As `rewrite`, to a tar that is being written."""
    try:
        for member, content in _members(_Metered(decompressed(source), budget)):
            budget.spend(files=1)
            if keep(member):
                output.addfile(member, content)
                output.members.clear()  # type: ignore[attr-defined]
    except _DAMAGE as error:
        raise ValueError(f"it is not a tar, or is damaged ({error})") from None


def _members(stream: Any) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, encoding="utf-8") as tar:
        while member := tar.next():
            if len(tar.pax_headers) > _MAX_GLOBAL_HEADERS:
                raise ValueError("it has an oversized header")
            yield _plain(member), tar.extractfile(member) if member.isreg() else None
            tar.members.clear()  # type: ignore[attr-defined]
        # `tarfile` takes a damaged header for the end. Reading on also checks the compression.
        while rest := tar.fileobj.read(_PIECE_BYTES):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("a header is wrong")


def _plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
    known = member.type in tarfile.SUPPORTED_TYPES and member.size >= 0
    if not known or not (0 <= member.uid <= _MAX_ID and 0 <= member.gid <= _MAX_ID):
        raise ValueError(f"{member.name[:200]!r} has an invalid header")
    plain = tarfile.TarInfo(_inside(member.name, "the path") or ".")
    if plain.name == "." and not member.isdir():
        raise ValueError("its root is not a folder")
    plain.type = tarfile.REGTYPE if member.isreg() else member.type
    plain.size = member.size if member.isreg() else 0
    plain.mode, plain.uid, plain.gid = member.mode & 0o7777, member.uid, member.gid
    plain.mtime = int(member.mtime) if 0 <= member.mtime <= MAX_TIME else 0
    if member.islnk():
        plain.linkname = _inside(member.linkname, "a hard link to")
    elif member.issym():
        plain.linkname = member.linkname
    attributes = member.pax_headers.items()
    plain.pax_headers = {key: text for key, text in attributes if key.startswith(KEPT_HEADERS)}
    return plain


def _inside(path: str, what: str) -> str:
    if ".." in path.split("/") or "\0" in path:
        raise ValueError(f"{what} {path[:200]!r} leads out of the tree")
    if path.count("/") > limits.MAX_PATH_DEPTH:
        raise ValueError(f"{what} {path[:200]!r} is over {limits.MAX_PATH_DEPTH} folders deep")
    return clean(path)
