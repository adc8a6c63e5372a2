"""The files through which the agent hands calls to one interpreter."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

_ROOT = "/run/.sandmesh"


class Folder:
    """A folder in memory. Only root changes what is in it, and its user opens each file by name."""

    def __init__(self, number: int) -> None:
        self.path = f"{_ROOT}/{number}"
        # For the interpreter's own files.
        self.scratch = f"{self.path}/scratch"
        self._owner = (0, 0)

    def make(self, uid: int, gid: int) -> None:
        self._owner = uid, gid
        os.makedirs(self.path, 0o711, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(self.scratch, 0o700)
            os.chown(self.scratch, uid, gid)

    def write(self, name: str, content: bytes) -> str:
        path = f"{self.path}/{name}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            descriptor = os.open(path, flags, 0o600)
        except FileNotFoundError:
            # Root has emptied /run, or mounted over it.
            self.make(*self._owner)
            descriptor = os.open(path, flags, 0o600)
        try:
            os.fchown(descriptor, *self._owner)
            # A full filesystem takes a part first, and refuses only the rest.
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)
        return path

    def open_pipes(self, names: Iterable[str]) -> tuple[list[int], list[int]]:
        """Makes named pipes, and returns their reading ends and their writing ends."""
        ends: list[int] = []
        try:
            for name in names:
                os.mkfifo(path := f"{self.path}/{name}", 0o600)
                ends.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                ends.append(os.open(path, os.O_WRONLY))
                os.fchown(ends[-1], *self._owner)
        except OSError:
            for descriptor in ends:
                os.close(descriptor)
            raise
        return ends[::2], ends[1::2]

    def discard(self, *names: str) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(f"{self.path}/{name}")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
