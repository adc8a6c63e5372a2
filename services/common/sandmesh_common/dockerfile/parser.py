"""Parses a Dockerfile into instructions. What cannot be built is refused here, with its line."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from sandmesh_common.dockerfile import words

MAX_DOCKERFILE_BYTES = 128 << 10
# Each is recorded in the template's provenance.
MAX_INSTRUCTIONS = 256

_FLAGS = {
    "FROM": ("platform",),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link"),
}
_COMMANDS = ("RUN", "CMD", "ENTRYPOINT")
_ASSIGNMENTS = ("ARG", "ENV", "LABEL")
_OTHERS = ("EXPOSE", "MAINTAINER", "SHELL", "USER", "WORKDIR")
_UNSUPPORTED = {
    "HEALTHCHECK": "give the build a readiness probe instead",
    "ONBUILD": "put the instruction in the Dockerfile that uses this template",
    "STOPSIGNAL": "remove it, since a sandbox is never stopped by a signal",
    "VOLUME": "remove it, since all of a sandbox's files are kept",
}
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(syntax|escape|check)[ \t]*=(.*)", re.IGNORECASE)
_HEREDOC = re.compile(r"[0-9]*<<-?['\"]?[A-Za-z_][\w.-]*['\"]?")
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s*")


class DockerfileError(ValueError):
    """A mistake in a Dockerfile, with its line number."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"Dockerfile line {line}: {problem}")
        self.line = line


@dataclass(frozen=True)
class Instruction:
    """One parsed instruction, such as a `RUN` or a `COPY`."""

    line: int
    keyword: str
    # Everything after the keyword, with continued lines joined.
    text: str
    escape: str
    flags: Mapping[str, str] = field(default_factory=dict)
    # Variables are not yet substituted. A command in shell form is one argument.
    arguments: tuple[str, ...] = ()
    is_json: bool = False

    def __str__(self) -> str:
        return f"{self.keyword} {self.text}"

    def expand(self, word: str, variables: Mapping[str, str]) -> str:
        with errors_at_line(self.line):
            return words.expand(word, variables, self.escape)

    def expand_all(self, texts: Iterable[str], variables: Mapping[str, str]) -> list[str]:
        """Expands several texts, which together may be as long as one value."""
        expanded, remaining = [], words.MAX_EXPANDED_LENGTH
        for text in texts:
            expanded.append(self.expand(text, variables))
            if (remaining := remaining - len(expanded[-1])) < 0:
                problem = f"its values are longer than {words.MAX_EXPANDED_LENGTH} characters"
                raise DockerfileError(self.line, problem)
        return expanded

    def assignments(self, variables: Mapping[str, str]) -> dict[str, str | None]:
        """What an `ARG`, `ENV` or `LABEL` assigns. An `ARG` with no default has `None`."""
        found = {}
        parts = [each.partition("=") for each in self.arguments]
        names = self.expand_all((name for name, _, _ in parts), variables)
        values = self.expand_all((value for _, _, value in parts), variables)
        for name, (_, equals, _), value in zip(names, parts, values, strict=True):
            if not name or "=" in name:
                raise DockerfileError(self.line, f"{self.keyword} has a value with no valid name")
            found[name] = value if equals else None
        return found


@contextlib.contextmanager
def errors_at_line(line: int) -> Iterator[None]:
    """Turns a `ValueError` into a `DockerfileError` for this line."""
    try:
        yield
    except DockerfileError:
        raise
    except ValueError as error:
        raise DockerfileError(line, str(error)) from None


def parse(text: str) -> list[Instruction]:
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    escape = _escape_character(lines)
    instructions: list[Instruction] = []
    for number, line in _logical_lines(lines, escape):
        with errors_at_line(number):
            if len(instructions) == MAX_INSTRUCTIONS:
                raise ValueError(f"there are more than {MAX_INSTRUCTIONS} instructions")
            instructions.append(_instruction(number, line, escape))
    return instructions


def _escape_character(lines: list[str]) -> str:
    for number, line in enumerate(lines, start=1):
        if not (directive := _DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "escape":
            if directive[2].strip() not in ("\\", "`"):
                raise DockerfileError(number, "the escape character must be \\ or `")
            return directive[2].strip()
    return "\\"


def _logical_lines(lines: list[str], escape: str) -> Iterator[tuple[int, str]]:
    first, pieces = 0, []
    for number, line in enumerate(lines, start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first, line = first or number, line.rstrip()
        pieces.append(line.removesuffix(escape))
        if not line.endswith(escape):
            yield first, "".join(pieces).strip()
            first, pieces = 0, []
    if rest := "".join(pieces).strip():
        yield first, rest


def _instruction(number: int, line: str, escape: str) -> Instruction:
    if "\0" in line:
        raise ValueError("it has a NUL character")
    written, *rest = line.split(None, 1)
    keyword, text = written.upper(), "".join(rest)
    if keyword in _UNSUPPORTED:
        raise ValueError(f"{keyword} is not supported; {_UNSUPPORTED[keyword]}")
    if keyword not in (*_FLAGS, *_COMMANDS, *_ASSIGNMENTS, *_OTHERS):
        raise ValueError(f"{written[:40]!r} is not an instruction")
    flags, body = _flags(keyword, text)
    if not body:
        raise ValueError(f"{keyword} needs an argument")
    listed = _json_list(body) if keyword in (*_COMMANDS, "SHELL", "COPY", "ADD") else None
    arguments = _arguments(keyword, body, escape) if listed is None else listed
    if keyword in ("COPY", "ADD") and len(arguments) < 2:
        raise ValueError(f"{keyword} needs a source and a destination")
    if keyword in ("RUN", "SHELL") and not arguments:
        raise ValueError(f"{keyword} needs a command")
    return Instruction(number, keyword, text, escape, flags, tuple(arguments), listed is not None)


def _flags(keyword: str, text: str) -> tuple[dict[str, str], str]:
    flags: dict[str, str] = {}
    while keyword in (*_FLAGS, "RUN") and (flag := _FLAG.match(text)):
        name = flag[1].lower()
        if name not in _FLAGS.get(keyword, ()):
            raise ValueError(f"{keyword} --{name[:40]} is not supported")
        if name in flags or not (flag[2] or name == "link"):
            raise ValueError(f"give --{name}=VALUE once")
        flags[name], text = flag[2] or "", text[flag.end() :]
    return flags, text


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
    if keyword in ("RUN", "COPY", "ADD"):
        found = text.split()
        # In a command, quotes are the shell's business, and need not balance by our rules.
        with contextlib.suppress(ValueError):
            found = words.split(text, escape)
        if any(map(_HEREDOC.fullmatch, found)):
            raise ValueError("here-documents are not supported; COPY a file instead")
    if keyword in (*_COMMANDS, "MAINTAINER", "USER", "WORKDIR"):
        return [text]
    found = words.split(text, escape)
    if keyword in ("ENV", "LABEL") and not all("=" in word for word in found):
        if "=" in found[0] or len(found) == 1:
            raise ValueError(f"{keyword} needs NAME=VALUE")
        return [f"{found[0]}={text[len(found[0]) :].strip()}"]
    if keyword == "FROM" and len(found) != 1 and (len(found) != 3 or found[1].upper() != "AS"):
        raise ValueError("FROM needs an image or template, and then optionally AS NAME")
    return found
