"""Packs what a build needs from the caller's machine."""

import contextlib
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from sandmesh._text import decode_saved
from sandmesh.dockerignore import IGNORE_FILE, Ignore
from sandmesh.errors import InvalidArgumentError

DOCKERFILE = "Dockerfile"
# How the tar header of an extended attribute begins, and those that a build keeps.
ATTRIBUTE = "SCHILY.xattr."
KEPT_ATTRIBUTES = ("security.capability", "user.")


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


def read_own_rules(dockerfile: Path) -> str | None:
    """Returns the text of the `NAME.dockerignore` beside a Dockerfile, if there is one."""
    path = Path(f"{dockerfile}{IGNORE_FILE}")
    with _reading("dockerfile", path):
        return decode_saved(path.read_bytes()) if path.is_file() else None


def open_packed(path: Path, field: str, rules: str | None = None) -> IO[bytes]:
    """Opens a file as it is, or a tar of a folder without what `rules` exclude.

    By default they are those of the folder's `.dockerignore`.
    """
    with _reading(field, path), contextlib.ExitStack() as undo:
        if not path.is_dir():
            return path.open("rb")
        if rules is None and (path / IGNORE_FILE).is_file():
            ignore = Ignore((path / IGNORE_FILE).read_bytes())
        else:
            ignore = Ignore((rules or "").encode())
        packed = undo.enter_context(tempfile.TemporaryFile())
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as tar:
            for name in _included(path, ignore):
                tar.add(path / name, name, recursive=False, filter=partial(_portable, path))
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
                # The rules are UTF-8, whatever the locale makes of a file's name.
                text = os.fsencode(name).decode(errors="surrogateescape")
                excluded = ignore.excludes(text)
                if not excluded:
                    yield name
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder and (not excluded or ignore.may_reinclude(text)):
                    folders.append(f"{name}/")


def _portable(root: Path, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Drops a file's owner, and adds the extended attributes that a build keeps."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)
    if sys.platform == "linux" and not member.issym():
        with contextlib.suppress(OSError):
            member.pax_headers = {
                f"{ATTRIBUTE}{key}": os.getxattr(root / member.name, key).decode(
                    errors="surrogateescape"
                )
                for key in os.listxattr(root / member.name)
                if key.startswith(KEPT_ATTRIBUTES)
            }
    return member
