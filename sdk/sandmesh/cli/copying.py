"""`sandmesh cp`, by the rules of `docker cp`."""

import contextlib
import os
import posixpath
import stat
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, NamedTuple

from typer import Argument, BadParameter, Option

import sandmesh
from sandmesh._exclusions import Patterns
from sandmesh.cli import inputs, options
from sandmesh.cli.access import connect
from sandmesh.cli.printing import complain
from sandmesh.dockerignore import has_wildcards
from sandmesh.errors import NotFoundError, SandmeshError, StateError

_Progress = Callable[[int, int | None], object]
_SEPARATORS = ("/", os.sep)


class Location(NamedTuple):
    """One side of a copy: a local path, or a path in a sandbox."""

    # Empty for this machine.
    sandbox: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        """Parses `SANDBOX:PATH` or a local path. A local name with a colon is written `./a:b`."""
        name, colon, path = text.partition(":")
        local = not (name and colon) or any(each in name for each in _SEPARATORS)
        return cls("", text) if local or os.path.splitdrive(text)[0] else cls(name, path or ".")

    @property
    def name(self) -> str:
        """The last component, or empty if only a directory's content is meant, as by `dir/.`."""
        path = self.path if self.sandbox else self.path.replace(os.sep, "/")
        last = posixpath.basename(path.rstrip("/"))
        return "" if last in (".", "..") or (self.sandbox and path.rstrip("/") == "~") else last

    @property
    def must_be_directory(self) -> bool:
        return self.path.endswith(_SEPARATORS) or not self.name


def cp_command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A local path, SANDBOX:PATH, or - for a tar archive.")
    ],
    destination: Annotated[str, Argument(metavar="DESTINATION", help="Likewise.")],
    exclude: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave this out, as in .gitignore.")
    ] = None,
    exclude_from: Annotated[
        list[str] | None, Option(metavar="FILE", help="Read such patterns, one a line.")
    ] = None,
    follow: Annotated[
        bool, Option("--follow-link", "-L", help="If SOURCE is a link, copy what it points to.")
    ] = False,
    parents: Annotated[
        bool, Option("--parents", help="Make missing directories above DESTINATION.")
    ] = False,
    max_size: Annotated[
        int | None, options.size_option("--max-size", help="Fail if the sandbox sends more.")
    ] = None,
    user: options.RunAs = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress bar.")] = False,
) -> None:
    """A file or directory goes into DESTINATION if that is a directory, and otherwise becomes it.

    End SOURCE with /. to copy only a directory's content.
    """
    origin, target = Location.parse(source), Location.parse(destination)
    if origin.sandbox and target.sandbox:
        raise BadParameter("between two sandboxes, pipe `cp A:PATH -` to `cp - B:DIRECTORY`")
    if bool(origin.sandbox) == bool(target.sandbox) or not (source and destination):
        raise BadParameter("give one local path and one SANDBOX:PATH")
    if destination == "-" and sys.stdout.isatty():
        raise BadParameter("an archive is not written to a terminal; redirect it or pipe it to tar")
    if max_size is not None and not origin.sandbox:
        raise BadParameter("--max-size is for a copy out of a sandbox")
    follow = follow or origin.must_be_directory
    max_bytes = None if max_size is None else max_size << 20
    if source == "-" and (exclude or exclude_from):
        raise BadParameter("an archive is unpacked whole; give --exclude to tar instead")
    patterns = [*map(inputs.read_text, exclude_from or ()), *(exclude or ())]
    with connect() as client, _naming_next_steps(origin, parents):
        files = client.sandbox(origin.sandbox or target.sandbox).files
        if source == "-":
            return files.upload_archive(sys.stdin.buffer, target.path, parents=parents, user=user)
        if destination == "-":
            return _write_archive(files, origin, patterns, follow, user, max_bytes)
        copy = partial(_download, max_bytes=max_bytes) if origin.sandbox else _upload
        with _progress_bar(quiet) as progress:
            done = copy(files, origin, target, patterns, follow, parents, user, progress)
    complain(*(f"skipped {name}: not a file, directory or link" for name in done.skipped))
    return None


@contextlib.contextmanager
def _naming_next_steps(origin: Location, parents: bool) -> Iterator[None]:
    """Gives a file's error the option that would help, in place of the SDK's argument."""
    try:
        yield
    except SandmeshError as error:
        if error.reason == "FILE_ACCESS_DENIED" and hasattr(error, "__notes__"):
            advice = "to copy as root, give `-u root`"
        elif error.reason == "FILE_NOT_FOUND" and origin.sandbox and has_wildcards(origin.path):
            advice = "wildcards are not expanded; copy the directory, with `--exclude` for less"
        elif error.reason == "FILE_NOT_FOUND" and not (origin.sandbox or parents):
            advice = "to make missing directories, give `--parents`"
        else:
            raise
        raise SandmeshError(f"{error}; {advice}", reason=error.reason) from None


def _final_path(
    origin: Location,
    is_directory: bool,
    target: Location,
    target_is_directory: bool | None,
    parents: bool,
) -> str:
    """Returns the path that the copy gets. Its name is the user's, never the guest's.

    `target_is_directory` is `None` if nothing is there.
    """
    if origin.must_be_directory and not is_directory:
        raise StateError(f"{origin.path} is not a directory", reason="WRONG_FILE_TYPE")
    if target_is_directory is False and (is_directory or target.must_be_directory):
        raise StateError(f"{target.path} is not a directory", reason="WRONG_FILE_TYPE")
    into_new = target_is_directory is None and target.must_be_directory and not is_directory
    if into_new and not parents:
        raise NotFoundError(f"the directory {target.path} does not exist; see --parents")
    if (target_is_directory or into_new) and origin.name:
        return (posixpath.join if target.sandbox else os.path.join)(target.path, origin.name)
    return target.path


def _upload(
    files: "sandmesh.Files",
    origin: Location,
    target: Location,
    exclude: Patterns,
    follow: bool,
    parents: bool,
    user: str | None,
    progress: _Progress | None,
) -> "sandmesh.Transfer":
    is_directory = stat.S_ISDIR(os.stat(origin.path, follow_symlinks=follow).st_mode)
    try:
        target_is_directory = files.stat(target.path, user=user).type == "directory"
    except NotFoundError as error:
        if error.reason != "FILE_NOT_FOUND":
            raise
        target_is_directory = None
    path = _final_path(origin, is_directory, target, target_is_directory, parents)
    return files.upload(
        origin.path,
        path,
        exclude=exclude,
        parents=parents,
        follow_symlinks=follow,
        user=user,
        progress=progress,
    )


def _download(
    files: "sandmesh.Files",
    origin: Location,
    target: Location,
    exclude: Patterns,
    follow: bool,
    parents: bool,
    user: str | None,
    progress: _Progress | None,
    *,
    max_bytes: int | None,
) -> "sandmesh.Transfer":
    is_directory = files.stat(origin.path, follow_symlinks=follow, user=user).type == "directory"
    target_is_directory = os.path.isdir(target.path) if os.path.exists(target.path) else None
    path = _final_path(origin, is_directory, target, target_is_directory, parents)
    # An earlier copy from the sandbox may have put it there.
    if path != target.path and os.path.islink(path) and os.path.isdir(path):
        raise StateError(f"{path} is a link; remove it, or name it as the destination")
    if parents:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    return files.download(
        origin.path,
        path,
        exclude=exclude,
        follow_symlinks=follow,
        user=user,
        max_bytes=max_bytes,
        progress=progress,
    )


def _write_archive(
    files: "sandmesh.Files",
    origin: Location,
    exclude: Patterns,
    follow: bool,
    user: str | None,
    max_bytes: int | None,
) -> None:
    """Writes SOURCE to standard output as a tar archive.

    It goes by way of a local copy, so that what reaches `tar` has been checked and has SOURCE's
    name.
    """
    import tarfile
    import tempfile

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(_make_removable, folder)
        copy = os.path.join(folder, "copy")
        files.download(
            origin.path,
            copy,
            exclude=exclude,
            follow_symlinks=follow,
            user=user,
            max_bytes=max_bytes,
        )
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
            archive.add(copy, origin.name or ".")


def _make_removable(folder: str) -> None:
    """Makes every directory in `folder` writable, so that `tempfile` can remove it.

    Before Python 3.11.8, `tempfile` changes the mode of the target of a link that it cannot remove.
    """
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                os.chmod(path, 0o700)


@contextlib.contextmanager
def _progress_bar(quiet: bool) -> Iterator[_Progress | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
        bar.update(task, total=bar.tasks[0].completed)
