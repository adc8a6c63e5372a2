"""Translates the steps of E2B's builder to a Dockerfile.

Step N begins on line 10 N, so that an error's line tells any gateway which step failed.
"""

import json
import re
import stat
from collections.abc import Iterable
from itertools import takewhile
from typing import Annotated

import pydantic
from pydantic import Field

from sandmesh.dockerignore import clean
from sandmesh.v1.templates_pb2 import BuildTemplateRequest, Template
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.bodies import Body
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.templates import quoting, scripts
from sandmesh_gateway.e2b.templates.quoting import json_list, word

Assignments = list[tuple[str, str]]

FILES_HASH = re.compile(r"[0-9a-f]{64}")
# `set_envs` is for builds and start commands only. A template built on this one finds them here.
VARIABLES_LABEL = "e2b.variables"

_LINES_PER_STEP = 10
# Where the instructions that follow the last step begin, in the next step's lines.
_FINISH_OFFSET = 5
_DEFAULT_USER = "user"
_USER = re.compile(r"(?!-)(?:[\w.@:-]|\$[A-Za-z_]\w*+|\$\{\w+\})+", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 1)}


class Step(Body):
    """One call of the builder."""

    type: str
    args: list[str] = Field(default_factory=list)
    files_hash: str | None = None
    force: bool | None = None
    # These steer the client's own upload, and it sends them along.
    force_upload: bool | None = None
    resolve_symlinks: bool | None = None
    gzip: bool | None = None


Steps = Annotated[list[Step], Field(max_length=limits.MAX_BUILD_STEPS)]


def step_at(line: int) -> str:
    """What E2B calls the step that this line is of: its number, `base` or `finalize`."""
    number, offset = divmod(line, _LINES_PER_STEP)
    if not number:
        return "base"
    return "finalize" if offset >= _FINISH_OFFSET else str(number)


class Translation:
    """Writes a request's Dockerfile and what goes with it, one step after another."""

    def __init__(self, origin: str, parent: Template | None, *, has_internet: bool) -> None:
        """`origin` is an image's full reference, or the digest of `parent`."""
        self.request = BuildTemplateRequest()
        # All but `PATH`, which stays in the template.
        self.variables: Assignments = []
        self._user = _DEFAULT_USER
        self._known_users = {"root", _DEFAULT_USER}
        # Until a `WORKDIR` step, steps run in their user's home. The Dockerfile is in this one's.
        self._home_of: str | None = None
        # E2B substitutes in root's shell, which has these until a step sets them.
        self._defaults = {"HOME": "/root", "PWD": "/root", "USER": "root"}
        self._steps = 0
        # The argument keeps a build that has the internet from reusing one that installed nothing.
        set_up = json_list("/bin/sh", "-c", scripts.SET_UP, "online" if has_internet else "offline")
        self._lines = [f"FROM {origin}", "USER root", f"RUN {set_up}", f"USER {self._user}"]
        if parent is None or parent.cwd in ("", scripts.HOME):
            self._go_home()
        # It is filled in at the end, if any word has a line break.
        self._arguments_line = len(self._lines)
        self._lines.append("")
        if parent and VARIABLES_LABEL in parent.labels:
            try:
                label = parent.labels[VARIABLES_LABEL]
                self._assign(pydantic.TypeAdapter(Assignments).validate_json(label))
            except ValueError:
                raise invalid(
                    f"the label {VARIABLES_LABEL} of {parent.name} is not valid"
                ) from None

    def add(self, step: Step) -> None:
        self._steps += 1
        self._skip_to(line := self._steps * _LINES_PER_STEP)
        if step.force and not self.request.no_cache_from_line:
            self.request.no_cache_from_line = line
        try:
            self._translate(step.type.upper(), step)
        except ValueError as error:
            raise invalid(f"step {self._steps} ({step.type[:20]!r}): {error}") from None

    def finish(self) -> BuildTemplateRequest:
        self._skip_to((self._steps + 1) * _LINES_PER_STEP + _FINISH_OFFSET)
        self._run_as("root", "/bin/sh", "-c", scripts.FINISH)
        if self._home_of:
            self._go_home()
        if self.variables:
            self._lines.append(
                f"LABEL {VARIABLES_LABEL}={quoting.literal(json.dumps(self.variables))}"
            )
        for character, name in quoting.LINE_BREAKS.items():
            if any(name in line for line in self._lines):
                self.request.build_args[name] = character
        if self.request.build_args:
            self._lines[self._arguments_line] = f"ARG {' '.join(sorted(self.request.build_args))}"
        self.request.dockerfile = "\n".join(self._lines)
        return self.request

    def _translate(self, kind: str, step: Step) -> None:
        arguments = step.args
        if any("\0" in argument for argument in arguments):
            raise ValueError("it has a NUL character")
        if kind in ("ENV", "ARG"):
            if not arguments or len(arguments) % 2:
                raise ValueError("it needs names and values, in pairs")
            self._assign(zip(arguments[::2], arguments[1::2], strict=True))
            return
        if kind not in _ARGUMENT_COUNTS:
            raise ValueError("the steps are RUN, COPY, ENV, ARG, WORKDIR and USER")
        least, most = _ARGUMENT_COUNTS[kind]
        if not least <= len(arguments) <= most or not all(arguments[:least]):
            count = least if least == most else f"{least} to {most}"
            raise ValueError(f"it takes {count} arguments, and the first {least} must not be empty")
        if kind == "RUN":
            self._run(*arguments)
        elif kind == "COPY":
            self._copy(step.files_hash or "", *arguments)
        elif kind == "WORKDIR":
            self._change_folder(*arguments)
        else:
            self._change_user(*arguments)

    def _run(self, command: str, user: str = "") -> None:
        user = _checked_user(user) if user else self._user
        if self._home_of and user == self._user:
            self._go_home()
        elif self._home_of not in (None, user):
            command = f"cd; {command}"
        self._run_as(user, "/bin/bash", "-l", "-c", command)

    def _copy(self, key: str, source: str, target: str, owner: str = "", mode: str = "") -> None:
        if not FILES_HASH.fullmatch(key):
            raise ValueError("its filesHash must be 64 hex digits")
        if mode and not re.fullmatch(r"[0-7]{3,4}", mode):
            raise ValueError(f"its mode must be octal, such as 0644, unlike {mode[:20]!r}")
        if source.startswith("/") or clean(f"{key}/{source}").partition("/")[0] != key:
            raise ValueError(f"its source {source[:200]!r} is outside the context")
        # The client uploads only what a pattern matches, so all below its fixed part is copied.
        fixed = "/".join(takewhile(lambda name: not set(name) & set("*?[{"), source.split("/")))
        if self._home_of and not target.startswith("/"):
            self._go_home()
        flags = f"--chown={_checked_user(owner) if owner else self._user}"
        flags += f" --chmod={_symbolic(int(mode, 8))}" if mode else ""
        paths = quoting.literal(clean(f"{key}/{fixed}")), word(self._with_defaults(target))
        self._lines.append(f"COPY {flags} {json_list(*paths)}")
        if key not in self.request.context_keys:
            self.request.context_keys.append(key)

    def _change_folder(self, path: str) -> None:
        if self._home_of and not path.startswith("/"):
            self._lines.append("WORKDIR /")
        self._home_of = None
        self._lines.append(f"WORKDIR {word(self._with_defaults(path))}")

    def _change_user(self, user: str) -> None:
        self._user = _checked_user(user)
        if user in self._known_users:
            self._lines.append(f"USER {user}")
        else:
            self._known_users.add(user)
            self._run_as("root", "/bin/sh", "-c", scripts.add_user(user))

    def _assign(self, assignments: Iterable[tuple[str, str]]) -> None:
        words, path = [], ""
        for name, given in assignments:
            if not _VARIABLE.fullmatch(name):
                raise ValueError(f"{name[:80]!r} cannot name a variable")
            value = self._with_defaults(given)
            self._defaults.pop(name, None)
            if name != "PATH":
                self.variables.append((name, value))
                words.append(f"{name}={word(value)}")
            else:
                path = word(value)
        self._lines += [f"ARG {' '.join(words)}"] * bool(words) + [f"ENV PATH={path}"] * bool(path)

    def _with_defaults(self, text: str) -> str:
        path = f"${{PATH:-{scripts.STANDARD_PATH}}}"
        return quoting.substitute(text, self._defaults | {"PATH": path})

    def _run_as(self, user: str, *argv: str) -> None:
        run = f"RUN {json_list(*argv)}"
        self._lines += [run] if user == self._user else [f"USER {user}", run, f"USER {self._user}"]

    def _go_home(self) -> None:
        """Where the image has a user's home elsewhere, a script has linked to it."""
        if self._home_of != self._user:
            self._home_of, name = self._user, self._user.partition(":")[0]
            self._lines.append(f"WORKDIR {'/root' if name in ('root', '0') else f'/home/{name}'}")

    def _skip_to(self, line: int) -> None:
        self._lines += [""] * (line - 1 - len(self._lines))


def _checked_user(user: str) -> str:
    if not _USER.fullmatch(user):
        raise ValueError(f"{user[:80]!r} is not a user, or a user and a group")
    return user


def _symbolic(mode: int) -> str:
    """An octal `--chmod` would also apply to the folders that are made for the copy."""
    clauses = []
    for who, shift, special in (
        ("u", 6, stat.S_ISUID),
        ("g", 3, stat.S_ISGID),
        ("o", 0, stat.S_ISVTX),
    ):
        letters = "".join(
            letter for letter, bit in zip("rwx", (4, 2, 1), strict=True) if mode >> shift & bit
        )
        clauses.append(f"{who}={letters}{'st'[who == 'o'] if mode & special else ''}")
    return ",".join(clauses)
