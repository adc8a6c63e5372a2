"""Changes files as far as it can, and remembers how to change them back."""

import os
from collections.abc import Callable
from contextlib import suppress

from sandmesh_guest.system_files import read_file, write_file

# A path, its content before (None if it was absent), and for a file, its time of change after.
Change = tuple[str, bytes | None, int | None]


class Edits:
    """A failure is ignored: the file may be locked or its disk full, and the others still help."""

    def __init__(self) -> None:
        self.changes: list[Change] = []

    def write(self, path: str, content: bytes, mode: int = 0o644) -> None:
        """Writes a file that differs. What is new belongs to the owner of its folder."""
        before = read_file(path) if os.path.isfile(path) else None
        if content != before:
            with suppress(OSError):
                self._make_folder(os.path.dirname(path))
                if before is None:
                    write_file(path, content, mode)
                    _inherit_owner(path)
                else:
                    _overwrite(path, content)
                self.changes.append((path, before, os.stat(path).st_mtime_ns))

    def update(self, path: str, edit: Callable[[bytes], bytes], mode: int = 0o644) -> None:
        """Writes only if `edit` changes the content, since a program may still be writing it."""
        content = read_file(path)
        if (edited := edit(content)) != content:
            self.write(path, edited, mode)

    def link(self, path: str, target: str) -> None:
        with suppress(OSError):
            os.symlink(target, path)
            self.changes.append((path, None, None))

    def _make_folder(self, path: str) -> None:
        if not os.path.lexists(path):
            self._make_folder(os.path.dirname(path))
            os.mkdir(path)
            self.changes.append((path, None, None))
            _inherit_owner(path)


def revert(changes: list[Change]) -> None:
    """Takes back each change, unless somebody has written that file or filled that folder since."""
    for path, before, after in reversed(changes):
        with suppress(OSError):
            if after is None:
                (os.unlink if os.path.islink(path) else os.rmdir)(path)
            elif os.stat(path).st_mtime_ns != after:
                continue
            elif before is None:
                os.unlink(path)
            else:
                _overwrite(path, before)


def _overwrite(path: str, content: bytes) -> None:
    """Keeps the file's times, by which some programs check their installation."""
    status = os.stat(path)
    write_file(path, content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _inherit_owner(path: str) -> None:
    folder = os.stat(os.path.dirname(path))
    os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)
