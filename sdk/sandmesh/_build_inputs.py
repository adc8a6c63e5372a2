"""Packs what a build needs from the caller's machine."""

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sandmesh._text import decode_saved
from sandmesh.dockerignore import IGNORE_FILE, Ignore
from sandmesh.errors import InvalidArgumentError

DOCKERFILE = "Dockerfile"


@contextlib.contextmanager
def _reading(field: str, path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into an `InvalidArgumentError` about `field`."""
    try:
        yield
    except OSError as error:
        message = f"cannot read {error.filename or path}: {error.strerror}"
        raise InvalidArgumentError(message, field=field) from None
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}", field=field) from None


def read_dockerfile(path: Path) -> str:
    """Returns a Dockerfile's text. A missing `Dockerfile` falls back to `dockerfile`."""
    with _reading("dockerfile", path):
        if not path.exists() and path.name == DOCKERFILE and path.with_name("dockerfile").exists():
            path = path.with_name("dockerfile")
        return decode_saved(path.read_bytes())


def open_packed(path: Path, field: str) -> IO[bytes]:
    """Opens a file as it is, or a tar of a folder without what its `.dockerignore` excludes."""
    with _reading(field, path), contextlib.ExitStack() as undo:
        if not path.is_dir():
            return path.open("rb")
        rules = path / IGNORE_FILE
        ignore = Ignore(rules.read_bytes() if rules.is_file() else b"")
        packed = undo.enter_context(tempfile.TemporaryFile())
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as tar:
            for name in _included(path, ignore):
                tar.add(path / name, name, recursive=False, filter=_without_owner)
        packed.flush()
        undo.pop_all()
        return packed


def _included(root: Path, ignore: Ignore) -> Iterator[str]:
    folders = [""]
    while folders:
        prefix = folders.pop()
        with os.scandir(root / prefix) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                name = prefix + entry.name
                excluded = ignore.excludes(name)
                if not excluded:
                    yield name
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder and (not excluded or ignore.may_reinclude(name)):
                    folders.append(f"{name}/")


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)
    return member
