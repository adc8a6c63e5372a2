"""Plans a build: reads each stage into steps, and keeps the stages that the target needs.

The controller plans before any image has been read, and so finds the mistakes that no image could
put right. The worker plans again with what the images say, and only then runs a step.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from sandmesh_common.dockerfile import metadata, platforms
from sandmesh_common.dockerfile.copies import Copy, read_copy
from sandmesh_common.dockerfile.errors import Problems
from sandmesh_common.dockerfile.parser import MAX_INSTRUCTIONS, Instruction, parse, parse_trigger
from sandmesh_common.dockerfile.runs import Run, read_run
from sandmesh_common.dockerfile.scope import Config, Origin, Scope
from sandmesh_common.dockerfile.words import Variables, WordError

SCRATCH = "scratch"
_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")


@dataclass(frozen=True)
class Folder:
    """A `WORKDIR`, which is made if it is missing."""

    path: str
    user: str


@dataclass(frozen=True)
class Step:
    """An instruction, and what it does to the files, if anything."""

    instruction: Instruction
    action: Run | Copy | Folder | None


@dataclass
class Stage:
    """A `FROM`, and the instructions up to the next one."""

    index: int
    start: Instruction
    instructions: list[Instruction] = field(default_factory=list)
    origin: Origin = SCRATCH
    steps: list[Step] = field(default_factory=list)
    # As they are when it ends.
    config: Config = field(default_factory=Config)
    # All that it starts from, copies from or mounts, each with a line that names it.
    needs: dict[Origin, int] = field(default_factory=dict)
    # They count only if the target needs the stage.
    problems: Problems = field(default_factory=Problems)

    @property
    def name(self) -> str:
        return "".join(self.start.arguments[2:]).lower()


@dataclass(frozen=True)
class Plan:
    """The stages that a build runs, in order, and its mistakes. The target is the last stage."""

    stages: list[Stage]
    problems: Problems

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
        needs = (pair for stage in self.stages for pair in stage.needs.items())
        return {name: line for name, line in needs if isinstance(name, str) and name != SCRATCH}


def make_plan(
    text: str,
    build_args: Mapping[str, str],
    target: str = "",
    secret_ids: Collection[str] = (),
    bases: Mapping[str, Config] = {},
) -> Plan:
    """Plans the stage `target`, by default the last.

    The steps are fit to run if there are no problems, and `bases` has all that the stages need.
    """
    problems = Problems()
    preamble, stages = _split(parse(text, problems), problems)
    named = {stage.name: stage for stage in stages}
    if not stages or (target and target.lower() not in named):
        problems.append((1, f"no stage is named {target[:80]!r}" if stages else "there is no FROM"))
    if not stages:
        return Plan([], problems)
    last = named.get(target.lower(), stages[-1]) if target else stages[-1]
    predefined = platforms.platform_arguments() | {"TARGETSTAGE": last.name or "default"}
    arguments = Variables({name: build_args.get(name, value) for name, value in predefined.items()})
    for instruction in preamble:
        with problems.at(instruction.line):
            metadata.declare(instruction, arguments, build_args, {})
    reader = _Reader(stages, arguments, build_args, secret_ids, bases)
    for stage in stages[: last.index + 1]:
        reader.read(stage)
    needed: set[Origin] = {last.index}
    for stage in reversed(stages):
        if stage.index in needed:
            needed.update(stage.needs)
            problems += stage.problems
    return Plan([stage for stage in stages if stage.index in needed], problems)


def _split(
    instructions: list[Instruction], problems: Problems
) -> tuple[list[Instruction], list[Stage]]:
    """The `ARG`s before the first `FROM`, and the stages."""
    preamble, stages = [], list[Stage]()
    for instruction in instructions:
        if instruction.keyword == "FROM":
            stages.append(stage := Stage(len(stages), instruction))
            if stage.name and not _STAGE_NAME.fullmatch(stage.name):
                problems.append((instruction.line, f"{stage.name[:80]!r} cannot name a stage"))
        elif stages:
            stages[-1].instructions.append(instruction)
        elif instruction.keyword == "ARG":
            preamble.append(instruction)
        else:
            problems.append((instruction.line, "only ARG may come before the first FROM"))
    return preamble, stages


class _Reader:
    """Reads stages into steps, each after those before it."""

    def __init__(
        self,
        stages: list[Stage],
        arguments: Variables,
        build_args: Mapping[str, str],
        secret_ids: Collection[str],
        bases: Mapping[str, Config],
    ) -> None:
        self._names = {stage.name for stage in stages}
        self._arguments = arguments
        self._build_args = build_args
        self._secret_ids = secret_ids
        self._bases = bases
        self._earlier: dict[str, int] = {}
        self._scopes: list[Scope] = []
        self._triggers = 0

    def read(self, stage: Stage) -> None:
        start = stage.start
        # Until the name is read, so that a mistake in it leaves the variables unknown.
        stage.origin = ""
        with stage.problems.at(start.line):
            self._read_start(stage)
        scope, inherited = self._inherit(stage)
        triggers = []
        with stage.problems.at(start.line):
            self._triggers += len(inherited)
            if inherited and self._triggers > MAX_INSTRUCTIONS:
                raise ValueError(f"there are more than {MAX_INSTRUCTIONS} ONBUILD triggers")
            self._arguments.work.spend(sum(map(len, inherited)))
            triggers = [parse_trigger(text, start.line) for text in inherited]
        for instruction in (*triggers, *stage.instructions):
            scope.variables.guessed = False
            try:
                stage.steps.append(Step(instruction, self._action(instruction, scope)))
            except ValueError as error:
                if isinstance(error, WordError) or not scope.variables.guessed:
                    where = f"in {str(instruction)[:80]!r}, " * instruction.is_trigger
                    stage.problems.append((instruction.line, f"{where}{error}"))
                elif instruction.keyword in ("ARG", "ENV"):
                    # What it would have assigned is unknown.
                    scope.variables.values.clear()
        stage.config = scope.config
        self._scopes.append(scope)
        if stage.name:
            self._earlier[stage.name] = stage.index

    def _read_start(self, stage: Stage) -> None:
        start, expand = stage.start, self._arguments.expand
        if not (name := expand(start.arguments[0], start.escape)):
            raise ValueError("the name after FROM is empty; is an ARG unset?")
        stage.origin = self._earlier.get(name.lower(), name)
        stage.needs[stage.origin] = start.line
        platform = expand(start.flag("platform") or platforms.PLATFORM, start.escape)
        # A stage has the platform of the one that it is built on, and nothing has none.
        is_image = isinstance(stage.origin, str) and name != SCRATCH
        if is_image and not platforms.is_supported(platform):
            raise ValueError(
                f"only the platform {platforms.PLATFORM} can be built, not {platform[:40]!r}"
            )

    def _inherit(self, stage: Stage) -> tuple[Scope, tuple[str, ...]]:
        """The scope that a stage begins with, and the triggers that it must run first."""
        if isinstance(stage.origin, int):
            below = self._scopes[stage.origin]
            base, values, complete = below.config, below.variables.values, below.variables.complete
            # Its arguments go on, but under its `ENV` again, of which some may be unknown.
            values = values | base.env if complete else {}
        else:
            base, complete = self._bases.get(stage.origin, Config()), stage.origin in self._bases
            values = dict(base.env)
        config = replace(base, env=dict(base.env), labels=dict(base.labels), on_build=())
        try:
            self._arguments.work.spend_on_entries(len(values) + len(base.env) + len(base.labels))
        except WordError as error:
            stage.problems.append((stage.start.line, str(error)))
            config, values = Config(), {}
        variables = Variables(values, self._arguments.work, complete)
        return Scope(config, variables, partial(self._origin, stage)), base.on_build

    def _origin(self, stage: Stage, instruction: Instruction, written: str) -> Origin:
        name = self._arguments.expand(written, instruction.escape)
        is_number = re.fullmatch(r"[0-9]{1,9}", name)
        origin = int(name) if is_number else self._earlier.get(name.lower(), name)
        is_later = origin >= stage.index if isinstance(origin, int) else name.lower() in self._names
        if not name or is_later:
            raise ValueError("from must name an earlier stage, a template or an image")
        stage.needs.setdefault(origin, instruction.line)
        return origin

    def _action(self, instruction: Instruction, scope: Scope) -> Run | Copy | Folder | None:
        match instruction.keyword:
            case "RUN":
                return read_run(instruction, scope, self._secret_ids)
            case "COPY" | "ADD":
                return read_copy(instruction, scope)
            case "ARG":
                inherited = self._arguments.values
                metadata.declare(instruction, scope.variables, self._build_args, inherited)
            case keyword:
                metadata.apply(instruction, scope)
                if keyword == "WORKDIR":
                    return Folder(scope.config.cwd, scope.config.user)
        return None
