"""Reads `COPY` and `ADD`, with their variables substituted."""

import hashlib
import posixpath
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from sandmesh.dockerignore import MAX_IGNORE_BYTES, clean
from sandmesh_common.dockerfile.modes import check_mode
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_common.dockerfile.scope import Origin, Scope

_REMOTE = re.compile(r"(?:https?|git|ssh)://|git@[^/]*:")
_CHECKSUM = re.compile(r"(sha256|sha384|sha512):([0-9a-f]+)")
_COMMIT = re.compile(r"[0-9a-f]{4,64}")
_GIT_OPTIONS = ("ref", "branch", "tag", "subdir", "checksum", "commit")
_GIT_SWITCHES = ("keep-git-dir", "submodules")


@dataclass(frozen=True)
class Inline:
    """A here-document, as a file."""

    name: str
    content: str


@dataclass(frozen=True)
class Download:
    """A file at an HTTP or HTTPS URL."""

    url: str
    name: str
    # Such as `sha256:` and hex digits, or empty.
    checksum: str
    unpacks: bool


@dataclass(frozen=True)
class Repository:
    """A folder of a Git repository."""

    url: str
    ref: str
    folder: str
    # What the commit's id must begin with.
    checksum: str
    keeps_git_folder: bool
    has_submodules: bool


@dataclass(frozen=True)
class Copy:
    """What to copy, and how to place it."""

    # A string is a path in the context, or in `origin`, and may have wildcards.
    sources: tuple[str | Inline | Download | Repository, ...]
    destination: str
    to_folder: bool
    origin: Origin | None = None
    owner: str = ""
    mode: str = ""
    excludes: tuple[str, ...] = ()
    keeps_parents: bool = False
    # Paths that are tars.
    unpacks: bool = False

    @property
    def paths(self) -> list[str]:
        return [source for source in self.sources if isinstance(source, str)]


def read_copy(instruction: Instruction, scope: Scope) -> Copy:
    named = instruction.flag("from")
    origin = scope.origin(instruction, named) if named else None
    owner, mode, checksum = (
        scope.expand(instruction, instruction.flag(name)) for name in ("chown", "chmod", "checksum")
    )
    *written, last = instruction.arguments
    documents = {document.marker: document for document in instruction.documents}
    if last in documents:
        raise ValueError("the destination cannot be a here-document")
    words = [scope.expand(instruction, word) for word in written if word not in documents]
    inline = [
        Inline(
            posixpath.basename(clean(each.name)) or "document",
            each.content if each.is_quoted else scope.variables.expand(each.content, quotes=False),
        )
        for each in instruction.documents
    ]
    last = scope.expand(instruction, last)
    if mode:
        check_mode(mode)
    if checksum and (len(words) != 1 or not _REMOTE.match(words[0])):
        raise ValueError("--checksum needs one source, which is a URL")
    excludes = tuple(instruction.flags.get("exclude", ()))
    if sum(map(len, excludes)) > MAX_IGNORE_BYTES:
        raise ValueError(f"the --exclude patterns are over {MAX_IGNORE_BYTES >> 10} KiB")
    # As in BuildKit, an empty source is the root.
    sources = [
        _remote(instruction, word, checksum) if _REMOTE.match(word) else word or "."
        for word in words
    ]
    return Copy(
        sources=(*sources, *inline),
        to_folder=posixpath.basename(last) in ("", ".", ".."),
        destination=scope.absolute(last),
        origin=origin,
        owner=owner,
        mode=mode,
        excludes=excludes,
        keeps_parents=instruction.flag("parents") == "true",
        unpacks=instruction.keyword == "ADD" and instruction.flag("unpack") != "false",
    )


def _remote(instruction: Instruction, url: str, checksum: str) -> Download | Repository:
    # The URL is never quoted, since a variable may have put a password in it.
    if instruction.keyword == "COPY":
        raise ValueError("COPY cannot take a URL; use ADD")
    if url.startswith(("git@", "ssh:")):
        raise ValueError("a build has no SSH agent; give the repository's https:// URL")
    try:
        parts = urlsplit(url)
        valid = parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("the URL has no valid host and port")
    if parts.scheme == "git" or parts.path.endswith(".git"):
        return _repository(instruction, url, checksum)
    found = _CHECKSUM.fullmatch(checksum)
    if checksum and not (found and len(found[2]) == 2 * hashlib.new(found[1]).digest_size):
        raise ValueError("--checksum needs sha256: and 64 hex digits")
    name = posixpath.basename(clean(unquote(parts.path).replace("\0", ""))) or "__unnamed__"
    return Download(url, name, checksum, instruction.flag("unpack") == "true")


def _repository(instruction: Instruction, url: str, checksum: str) -> Repository:
    parts = urlsplit(url)
    ref, _, folder = parts.fragment.partition(":")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - {*_GIT_OPTIONS, *_GIT_SWITCHES}:
        raise ValueError(f"a Git URL's options are {', '.join(_GIT_OPTIONS + _GIT_SWITCHES)}")
    for option, prefix in (("ref", ""), ("branch", "refs/heads/"), ("tag", "refs/tags/")):
        if option in options:
            ref = prefix + options[option].removeprefix(prefix)
    checksum = checksum or options.get("checksum") or options.get("commit", "")
    if checksum and not _COMMIT.fullmatch(checksum):
        raise ValueError("the checksum of a repository is a commit's id, in hex digits")
    keeps = options.get("keep-git-dir", instruction.flag("keep-git-dir", "false"))
    return Repository(
        url=parts._replace(query="", fragment="").geturl(),
        ref=ref or "HEAD",
        folder=clean(options.get("subdir", folder)),
        checksum=checksum,
        keeps_git_folder=keeps not in ("false", "0"),
        has_submodules=options.get("submodules") not in ("false", "0"),
    )
