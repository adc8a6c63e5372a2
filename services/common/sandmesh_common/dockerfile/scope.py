"""What an instruction is read against: its stage's settings and variables so far."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from sandmesh.dockerignore import clean
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_common.dockerfile.words import Variables

# An earlier stage's index, or the name of a template or an image.
Origin = int | str

_DEFAULT_SHELL = ("/bin/sh", "-c")


@dataclass(frozen=True)
class HealthCheck:
    """A `HEALTHCHECK`, in the terms of an image's configuration. Zero is Docker's default."""

    # `NONE`, `CMD` and its arguments, or `CMD-SHELL` and a command.
    test: tuple[str, ...]
    interval_seconds: float = 0
    timeout_seconds: float = 0
    start_period_seconds: float = 0
    start_interval_seconds: float = 0
    retries: int = 0


@dataclass
class Config:
    """What a stage records beside its files. A template has fields of the same names."""

    user: str = "root"
    cwd: str = "/"
    env: dict[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    health_check: HealthCheck | None = None
    stop_signal: str = ""
    on_build: tuple[str, ...] = ()


@dataclass
class Scope:
    """One stage, as far as it has been read."""

    config: Config
    variables: Variables
    # Resolves the name in a `from`, and notes that the stage needs it.
    origin: Callable[[Instruction, str], Origin]
    # An inherited `CMD` goes with its entry point, and the stage's own stays.
    has_own_cmd: bool = False

    def expand(self, instruction: Instruction, word: str) -> str:
        return self.variables.expand(word, instruction.escape)

    def expand_arguments(self, instruction: Instruction) -> list[str]:
        return [self.expand(instruction, word) for word in instruction.arguments]

    def absolute(self, path: str) -> str:
        self.variables.guessed |= not self.variables.complete and not path.startswith("/")
        self.variables.work.spend(len(self.config.cwd))
        return f"/{clean(posixpath.join(self.config.cwd, path))}"

    def in_shell(self, command: str) -> tuple[str, ...]:
        self.variables.work.spend_on_entries(len(self.config.shell))
        return (*(self.config.shell or _DEFAULT_SHELL), command)

    def command(self, instruction: Instruction) -> tuple[str, ...]:
        arguments = instruction.arguments
        return arguments if instruction.is_json else self.in_shell(arguments[0])
