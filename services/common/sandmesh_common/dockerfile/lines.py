"""Splits a Dockerfile into logical lines: directives, comments, continuations, here-documents."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from sandmesh_common.dockerfile import words
from sandmesh_common.dockerfile.errors import Problems

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_TAKES_DOCUMENTS = re.compile(r"(?:ONBUILD\s+)?(?:RUN|COPY|ADD)\s", re.IGNORECASE)
_MARKER = re.compile(r"[0-9]*<<(-?)([^<]{1,255})")
# Where `<<` is a shift.
_ARITHMETIC = re.compile(r"\(\([^()]*\)\)")


@dataclass(frozen=True)
class HereDocument:
    """The lines after an instruction, up to the name that its `<<NAME` gave."""

    # Such as `<<-"END"`.
    marker: str
    name: str
    # As it was written.
    body: str

    @property
    def content(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.body) if "<<-" in self.marker else self.body

    @property
    def is_quoted(self) -> bool:
        return "'" in self.marker or '"' in self.marker


@dataclass(frozen=True)
class Line:
    """One instruction's text, with continued lines joined."""

    number: int
    text: str
    escape: str
    documents: tuple[HereDocument, ...]


def join_markers(text: str) -> str:
    """Makes one word of `<< NAME`."""
    return re.sub(r"(<<-?)[ \t]+", r"\1", text)


def read_lines(text: str, problems: Problems) -> Iterator[Line]:
    physical = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    escape = _escape_character(physical, problems)
    numbered = enumerate(physical, start=1)
    for number, joined in _joined(numbered, escape):
        documents: tuple[HereDocument, ...] = ()
        with problems.at(number):
            documents = tuple(_document(marker, numbered) for marker in _markers(joined))
        yield Line(number, joined, escape, documents)


def _escape_character(lines: list[str], problems: Problems) -> str:
    """Reads the parser directives. `syntax` and `check` choose nothing here."""
    escape, seen = "\\", set()
    for number, line in enumerate(lines, start=1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = directive[1].lower(), directive[2]
        if name in seen:
            problems.append((number, f"the {name} directive is given twice"))
        elif name == "escape" and value not in ("\\", "`"):
            problems.append((number, "the escape character must be \\ or `"))
        elif name == "escape":
            escape = value
        seen.add(name)
    return escape


def _joined(numbered: Iterator[tuple[int, str]], escape: str) -> Iterator[tuple[int, str]]:
    first, pieces = 0, []
    for number, line in numbered:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first, line = first or number, line.rstrip()
        continues = line.endswith(escape) and not line.endswith(escape * 2)
        pieces.append(line[:-1] if continues else line)
        if not continues:
            yield first, "".join(pieces).strip()
            first, pieces = 0, []
    if rest := "".join(pieces).strip():
        yield first, rest


def _markers(text: str) -> list[re.Match[str]]:
    if "<<" not in text or not _TAKES_DOCUMENTS.match(text):
        return []
    try:
        found = words.split(join_markers(_ARITHMETIC.sub("", text)), "\\")
    except ValueError:
        # In a command, quotes are the shell's business, and need not balance by our rules.
        return []
    return [marker for word in found if (marker := _MARKER.fullmatch(word)) and word != "<<-"]


def _document(marker: re.Match[str], numbered: Iterator[tuple[int, str]]) -> HereDocument:
    name, body = "".join(shlex.split(marker[2])), list[str]()
    for _, line in numbered:
        if (line.lstrip("\t") if marker[1] else line) == name:
            return HereDocument(marker[0], name, "".join(body))
        body.append(f"{line}\n")
    raise ValueError(f"the here-document never ends: no later line is exactly {name[:80]!r}")
