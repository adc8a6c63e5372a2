"""A Dockerfile's stages, and which of them a target needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandmesh_common.dockerfile.parser import DockerfileError, Instruction, parse

SCRATCH = "scratch"
PLATFORM = "linux/amd64"
_PLATFORM_ARGUMENTS = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in (("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"))
}
_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")

# An earlier stage's index, or the name of a template or an image.
Origin = int | str


@dataclass
class Stage:
    """A `FROM`, and the instructions up to the next one."""

    index: int
    name: str
    start: Instruction
    origin: Origin
    instructions: list[Instruction] = field(default_factory=list)
    # What each `COPY --from` reads, by its line.
    copies: dict[int, Origin] = field(default_factory=dict)

    @property
    def origins(self) -> dict[int, Origin]:
        return {self.start.line: self.origin, **self.copies}


@dataclass(frozen=True)
class Plan:
    """The stages and global arguments that a build runs with."""

    # Only those that the target needs, in order. The target is the last.
    stages: list[Stage]
    # Those declared before the first `FROM`.
    global_arguments: dict[str, str]

    @property
    def base_name(self) -> str:
        """The template or image that the target is built on, through any earlier stages."""
        origins = {stage.index: stage.origin for stage in self.stages}
        origin = self.stages[-1].origin
        while isinstance(origin, int):
            origin = origins[origin]
        return origin

    @property
    def outside_names(self) -> dict[str, int]:
        """The templates and images that it uses, each with a line that names it."""
        origins = (pair for stage in self.stages for pair in stage.origins.items())
        return {name: line for line, name in origins if isinstance(name, str) and name != SCRATCH}


def make_plan(text: str, build_args: Mapping[str, str], target: str = "") -> Plan:
    """Parses a Dockerfile, and keeps the stages that `target` (by default, the last) needs."""
    stages: list[Stage] = []
    arguments = dict(_PLATFORM_ARGUMENTS)
    for instruction in parse(text):
        if instruction.keyword == "FROM":
            stages.append(_begin_stage(instruction, stages, arguments))
        elif stages:
            stages[-1].instructions.append(instruction)
            if "from" in instruction.flags:
                stages[-1].copies[instruction.line] = _copy_origin(instruction, stages, arguments)
        elif instruction.keyword == "ARG":
            for name, default in instruction.assignments(arguments).items():
                if (value := build_args.get(name, default)) is not None:
                    arguments[name] = value
        else:
            raise DockerfileError(instruction.line, "only ARG may come before the first FROM")
    if not stages:
        raise DockerfileError(1, "there is no FROM")
    last = _index_of(target, stages) if target else len(stages) - 1
    if isinstance(last, str):
        raise DockerfileError(1, f"no stage is named {target[:80]!r}")
    needed = {last}
    for stage in reversed(stages):
        if stage.index in needed:
            needed |= {origin for origin in stage.origins.values() if isinstance(origin, int)}
    return Plan([stage for stage in stages if stage.index in needed], arguments)


def _begin_stage(start: Instruction, earlier: list[Stage], arguments: Mapping[str, str]) -> Stage:
    platform = start.expand(start.flags.get("platform", PLATFORM), arguments)
    if platform.lower() != PLATFORM:
        raise DockerfileError(start.line, f"only the platform {PLATFORM} can be built")
    name = start.arguments[2].lower() if len(start.arguments) == 3 else ""
    if name and (not _STAGE_NAME.fullmatch(name) or _index_of(name, earlier) != name):
        raise DockerfileError(start.line, f"{name[:80]!r} is not a valid, new name for a stage")
    origin = start.expand(start.arguments[0], arguments)
    if not origin:
        raise DockerfileError(start.line, "the name after FROM is empty; is an ARG unset?")
    return Stage(len(earlier), name, start, _index_of(origin, earlier))


def _copy_origin(copy: Instruction, stages: list[Stage], arguments: Mapping[str, str]) -> Origin:
    name = copy.expand(copy.flags["from"], arguments)
    origin = int(name) if re.fullmatch(r"[0-9]{1,9}", name) else _index_of(name, stages)
    if not name or (isinstance(origin, int) and origin >= len(stages) - 1):
        raise DockerfileError(
            copy.line, "--from must name an earlier stage, a template or an image"
        )
    return origin


def _index_of(name: str, stages: list[Stage]) -> Origin:
    return next((stage.index for stage in stages if name and stage.name == name.lower()), name)
