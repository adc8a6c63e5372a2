"""Runs a Dockerfile's stages and instructions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from sandmesh.v1.processes_pb2 import Process
from sandmesh.v1.templates_pb2 import BuildStep
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_common.dockerfile.stages import SCRATCH, Origin, Stage, make_plan
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.templates import copying, defaults, importing
from sandmesh_worker.templates.build_env import BuildEnv, BuildState
from sandmesh_worker.templates.context import Context, load_context


class DockerfileRunner:
    """Runs each stage that the target needs, and returns the last one's state."""

    def __init__(self, build: BuildEnv, upload: Path | None) -> None:
        spec = build.request.spec
        self._build = build
        self._upload = upload
        self._plan = make_plan(spec.dockerfile, spec.build_args, spec.target)
        self._context: Context | None = None
        self._states: dict[Origin, BuildState] = {}
        # As with Docker, a stage that is built on another has its arguments too.
        self._arguments: dict[Origin, dict[str, str]] = {}

    async def run(self) -> BuildState:
        for stage in self._plan.stages:
            self._states[stage.index] = await self._run_stage(stage)
        return self._states[self._plan.stages[-1].index]

    async def _run_stage(self, stage: Stage) -> BuildState:
        with self._recording(stage.start) as step:
            state = await self._origin(stage.origin, step)
        arguments = self._arguments[stage.index] = dict(self._arguments.get(stage.origin, {}))
        own_cmd = False
        for instruction in stage.instructions:
            variables = arguments | state.defaults.env
            with self._recording(instruction) as step:
                if instruction.keyword == "ARG":
                    arguments |= self._declared(instruction, variables)
                elif instruction.keyword == "RUN":
                    state, step.ran = await self._run_command(state, instruction, variables)
                elif instruction.keyword in ("COPY", "ADD"):
                    copy = copying.read_copy(instruction, state.defaults, variables)
                    if instruction.line in stage.copies:
                        source = await self._origin(stage.copies[instruction.line], step)
                        state, step.ran = await self._copy_from(state, copy, source)
                    else:
                        state, step.ran = await self._copy(state, copy)
                else:
                    new = defaults.apply(instruction, state.defaults, variables, own_cmd=own_cmd)
                    state = replace(state, defaults=new)
                    own_cmd |= instruction.keyword == "CMD"
                    if instruction.keyword == "WORKDIR":
                        state, step.ran = await self._make_cwd(state)
        return state

    @contextmanager
    def _recording(self, instruction: Instruction) -> Iterator[BuildStep]:
        where = f"Dockerfile line {instruction.line}: "
        try:
            yield self._build.record(str(instruction), instruction.line)
        except ValueError as error:
            message = where + str(error).removeprefix(where)
            raise ServiceError(Reason.BUILD_FAILED, message) from None
        except ServiceError as error:
            of_step = error.reason in (Reason.PROCESS_NOT_STARTED, Reason.INVALID_FIELD)
            reason = Reason.BUILD_FAILED if of_step else error.reason
            raise ServiceError(reason, where + error.message) from None

    async def _origin(self, origin: Origin, step: BuildStep) -> BuildState:
        if isinstance(origin, int):
            return self._states[origin]
        if origin == SCRATCH:
            return await importing.from_nothing(self._build)
        if digest := self._build.request.templates.get(origin):
            step.digest = digest
            return self._build.state_of(digest)
        return await importing.from_registry(self._build, origin, step)

    def _declared(self, instruction: Instruction, variables: Mapping[str, str]) -> dict[str, str]:
        given, declared = self._build.request.spec.build_args, {}
        for name, default in instruction.assignments(variables).items():
            inherited = self._plan.global_arguments.get(name) if default is None else default
            if (value := given.get(name, inherited)) is not None:
                declared[name] = value
        return declared

    async def _run_command(
        self, state: BuildState, instruction: Instruction, env: dict[str, str]
    ) -> tuple[BuildState, bool]:
        build, user, cwd = self._build, state.defaults.user, state.defaults.cwd
        argv = defaults.command_of(instruction, state.defaults)

        async def run() -> None:
            async with build.guest_at(state) as commands:
                process = Process(argv=argv, env=env, user=user, cwd=cwd)
                result = await commands.run(process, log=build.log.output)
            if not result.succeeded:
                rules = ", ".join(await build.vm.missing_rules())
                denied = f"the network policy did not allow {rules}, and " if rules else ""
                raise ValueError(f"{denied}the command {result}")

        return await build.step(state, ("run", argv, env, user, cwd), run)

    async def _make_cwd(self, state: BuildState) -> tuple[BuildState, bool]:
        user, cwd = state.defaults.user, state.defaults.cwd

        async def run() -> None:
            async with self._build.guest_at(state) as commands:
                await copying.make_folder(commands, cwd, await copying.owner_of(commands, user))

        return await self._build.step(state, ("folder", user, cwd), run)

    async def _copy(self, state: BuildState, copy: copying.Copy) -> tuple[BuildState, bool]:
        build, context = self._build, await self._load_context()
        sources = await in_thread(context.find, copy.sources)
        digest = await in_thread(context.digest, sources, build.budget())
        return await build.step(
            state,
            ("copy", asdict(copy), digest),
            lambda: copying.place(build, state, copy, context, sources, keep_owners=False),
        )

    async def _copy_from(
        self, state: BuildState, copy: copying.Copy, source: BuildState
    ) -> tuple[BuildState, bool]:
        build = self._build

        async def run() -> None:
            async with build.scratch() as folder:
                context = await copying.export(build, source, copy, folder)
                sources = await in_thread(context.find, copy.sources)
                await copying.place(build, state, copy, context, sources, keep_owners=True)

        return await build.step(state, ("copy from", asdict(copy), source.files_id), run)

    async def _load_context(self) -> Context:
        if self._upload is None:
            raise ValueError("the build has no context to copy from")
        if self._context is None:
            build = self._build
            try:
                context = await load_context(self._upload, build.new_path(), build.budget())
                await in_thread(context.apply_ignore_file, build.budget())
            except ValueError as error:
                raise ValueError(f"the context is refused: {error}") from None
            self._context = context
        return self._context
