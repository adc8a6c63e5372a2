"""Parses a Dockerfile into instructions, with their flags and arguments as they were written."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sandmesh_common.dockerfile import words
from sandmesh_common.dockerfile.errors import Problems
from sandmesh_common.dockerfile.lines import HereDocument, Line, join_markers, read_lines

MAX_DOCKERFILE_BYTES = 1 << 20
# Each is recorded in the template's provenance.
MAX_INSTRUCTIONS = 2000

_COPYING = ("chown", "chmod", "link", "exclude")
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security", "device"),
    "COPY": (*_COPYING, "from", "parents"),
    "ADD": (*_COPYING, "checksum", "keep-git-dir", "unpack"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_REPEATABLE = ("mount", "device", "exclude")
_SWITCHES = ("link", "parents", "keep-git-dir", "unpack")
_COMMANDS = ("RUN", "CMD", "ENTRYPOINT")
_WHOLE = (*_COMMANDS, "HEALTHCHECK", "MAINTAINER", "ONBUILD", "STOPSIGNAL", "USER", "WORKDIR")
_LISTS = (*_COMMANDS, "HEALTHCHECK", "SHELL", "COPY", "ADD", "VOLUME")
_KEYWORDS = {*_FLAGS, *_WHOLE, *_LISTS, "ARG", "ENV", "LABEL", "EXPOSE"}


@dataclass(frozen=True)
class Instruction:
    """One parsed instruction, such as a `RUN` or a `COPY`."""

    line: int
    keyword: str
    # Everything after the keyword, with continued lines joined.
    text: str
    escape: str = "\\"
    flags: Mapping[str, list[str]] = field(default_factory=dict)
    # Variables are not yet substituted. A command in shell form is one argument.
    arguments: tuple[str, ...] = ()
    is_json: bool = False
    documents: tuple[HereDocument, ...] = ()
    # It came from an `ONBUILD` of what the stage starts from, and has the line of the `FROM`.
    is_trigger: bool = False

    def __str__(self) -> str:
        return f"{'ONBUILD ' * self.is_trigger}{self.keyword} {self.text}"

    def flag(self, name: str, default: str = "") -> str:
        return self.flags.get(name, [default])[0]

    def with_documents(self, text: str) -> str:
        """`text`, and after it the here-documents as they were written."""
        return text + "".join(f"\n{each.body}{each.name}" for each in self.documents)


def parse(text: str, problems: Problems) -> list[Instruction]:
    """Returns the instructions that are well formed, and adds the others to `problems`."""
    instructions: list[Instruction] = []
    for count, line in enumerate(read_lines(text, problems)):
        if count == MAX_INSTRUCTIONS:
            problems.append((line.number, f"there are more than {MAX_INSTRUCTIONS} instructions"))
            break
        try:
            instructions.append(_instruction(line))
        except ValueError as error:
            problems.append((line.number, str(error)))
            if _first_word(line.text)[0].upper() == "FROM":
                # It still begins a stage, or all that follows would be blamed too.
                instructions.append(Instruction(line.number, "FROM", "", arguments=("unknown",)))
    return instructions


def parse_trigger(text: str, line: int) -> Instruction:
    """Parses what an `ONBUILD` recorded, for a stage whose `FROM` is at `line`."""
    _check_trigger(text)
    found = parse(text, problems := Problems())
    if problems or len(found) != 1 or found[0].keyword in ("FROM", "ONBUILD"):
        cause = problems[0][1] if problems else "it is not one instruction"
        raise ValueError(f"the trigger ONBUILD {text[:80]!r} is not valid: {cause}")
    return replace(found[0], line=line, is_trigger=True)


def _instruction(line: Line) -> Instruction:
    if "\0" in line.text or any("\0" in document.body for document in line.documents):
        raise ValueError("it has a NUL character")
    written, text = _first_word(line.text)
    if (keyword := written.upper()) not in _KEYWORDS:
        raise ValueError(f"{written[:40]!r} is not an instruction")
    flags, body = _flags(keyword, text, line.escape)
    if not body and keyword not in _COMMANDS:
        raise ValueError(f"{keyword} needs an argument")
    if keyword == "ONBUILD":
        _check_trigger(body)
        _instruction(replace(line, text=body))
    if keyword == "HEALTHCHECK":
        kind, body = _first_word(body)
        if (kind.upper(), bool(body)) not in (("CMD", True), ("NONE", False)):
            raise ValueError("HEALTHCHECK needs CMD and a command, or NONE")
    listed = _json_list(body) if keyword in _LISTS else None
    if line.documents and keyword in ("COPY", "ADD"):
        body = join_markers(body)
    arguments = _arguments(keyword, body, line.escape) if listed is None else listed
    if keyword in ("COPY", "ADD") and len(arguments) < 2:
        raise ValueError(f"{keyword} needs a source and a destination")
    if keyword not in ("CMD", "ENTRYPOINT") and not arguments:
        raise ValueError(f"{keyword} needs a list that is not empty")
    is_json = listed is not None
    return Instruction(
        line.number, keyword, text, line.escape, flags, tuple(arguments), is_json, line.documents
    )


def _first_word(text: str) -> tuple[str, str]:
    first, *rest = text.split(None, 1) or [""]
    return first, "".join(rest)


def _check_trigger(text: str) -> None:
    if (keyword := _first_word(text)[0].upper()) in ("ONBUILD", "FROM", "MAINTAINER"):
        raise ValueError(f"{keyword} cannot follow ONBUILD")


def _flags(keyword: str, text: str, escape: str) -> tuple[dict[str, list[str]], str]:
    """Takes the leading `--name=value` words, without their quotes and escapes."""
    flags: dict[str, list[str]] = {}
    mark = re.escape(escape)
    quoted = "|".join(rf"{quote}(?:{mark}.|[^{quote}{mark}])*{quote}" for quote in "'\"")
    pattern, end = re.compile(rf"--((?:{mark}.|{quoted}|[^\s'\"{mark}])*)(\s+|$)?"), 0
    while keyword in _FLAGS and (flag := pattern.match(text, end)):
        if flag[2] is None:
            raise ValueError("a quote in a flag is never closed")
        end = flag.end()
        if not flag[1]:
            break
        name, equals, value = _unquoted(flag[1], mark, quoted).partition("=")
        if (name := name.lower()) not in _FLAGS[keyword]:
            known = ", ".join(f"--{each}" for each in _FLAGS[keyword])
            raise ValueError(f"{keyword} has no flag {'--' + name[:40]!r}; it has {known}")
        if name in _SWITCHES:
            value = value.lower() if equals else "true"
            if value not in ("true", "false"):
                raise ValueError(f"--{name} is true or false")
        elif not equals:
            raise ValueError(f"give --{name} as --{name}=VALUE")
        if name in flags and name not in _REPEATABLE:
            raise ValueError(f"--{name} is given twice")
        flags.setdefault(name, []).append(value)
    return flags, text[end:]


def _unquoted(word: str, mark: str, quoted: str) -> str:
    def plain(found: re.Match[str]) -> str:
        return found[1] or re.sub(rf"{mark}(.)", r"\1", found[0][1:-1])

    return re.sub(rf"{mark}(.)|{quoted}", plain, word)


def _json_list(text: str) -> list[str] | None:
    try:
        items = json.loads(text) if text.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    if items and not all(isinstance(item, str) and "\0" not in item for item in items):
        raise ValueError("a JSON list may hold only strings, without NUL")
    for item in items or ():
        item.encode()
    return items


def _arguments(keyword: str, text: str, escape: str) -> list[str]:
    if keyword == "SHELL":
        raise ValueError('SHELL needs a JSON list, such as ["/bin/bash", "-c"]')
    if keyword in _WHOLE:
        return [text]
    found = words.split(text, escape)
    if keyword in ("ENV", "LABEL") and not all("=" in word for word in found):
        if "=" in found[0] or len(found) == 1:
            raise ValueError(f"{keyword} needs NAME=VALUE")
        return [f"{found[0]}={text[len(found[0]) :].strip()}"]
    if keyword == "FROM" and len(found) != 1 and (len(found) != 3 or found[1].upper() != "AS"):
        raise ValueError("FROM needs an image or template, and then optionally AS NAME")
    return found
