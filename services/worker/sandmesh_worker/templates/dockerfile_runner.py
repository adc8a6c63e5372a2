"""Follows a Dockerfile."""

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
from sandmesh_worker.templates.build_env import State, Workshop
from sandmesh_worker.templates.context import Context, load_context


class Recipe:
    def __init__(self, shop: Workshop, upload: Path | None) -> None:
        spec = shop.request.spec
        self._shop = shop
        self._upload = upload
        self._plan = make_plan(spec.dockerfile, spec.build_args, spec.target)
        self._context: Context | None = None
        self._states: dict[Origin, State] = {}
        # As with Docker, a stage that is built on another has its arguments too.
        self._arguments: dict[Origin, dict[str, str]] = {}

    async def follow(self) -> State:
        for stage in self._plan.stages:
            self._states[stage.index] = await self._build(stage)
        return self._states[self._plan.stages[-1].index]

    async def _build(self, stage: Stage) -> State:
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
                    state, step.ran = await self._run(state, instruction, variables)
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
            yield self._shop.record(str(instruction), instruction.line)
        except ValueError as error:
            message = where + str(error).removeprefix(where)
            raise ServiceError(Reason.BUILD_FAILED, message) from None
        except ServiceError as error:
            of_step = error.reason in (Reason.PROCESS_NOT_STARTED, Reason.INVALID_FIELD)
            reason = Reason.BUILD_FAILED if of_step else error.reason
            raise ServiceError(reason, where + error.message) from None

    async def _origin(self, origin: Origin, step: BuildStep) -> State:
        if isinstance(origin, int):
            return self._states[origin]
        if origin == SCRATCH:
            return await importing.from_nothing(self._shop)
        if digest := self._shop.request.templates.get(origin):
            step.digest = digest
            return self._shop.state_of(digest)
        return await importing.from_registry(self._shop, origin, step)

    def _declared(self, instruction: Instruction, variables: Mapping[str, str]) -> dict[str, str]:
        given, declared = self._shop.request.spec.build_args, {}
        for name, default in instruction.assignments(variables).items():
            inherited = self._plan.global_arguments.get(name) if default is None else default
            if (value := given.get(name, inherited)) is not None:
                declared[name] = value
        return declared

    async def _run(
        self, state: State, instruction: Instruction, env: dict[str, str]
    ) -> tuple[State, bool]:
        shop, user, cwd = self._shop, state.defaults.user, state.defaults.cwd
        argv = defaults.command_of(instruction, state.defaults)

        async def run() -> None:
            async with shop.guest_at(state) as commands:
                process = Process(argv=argv, env=env, user=user, cwd=cwd)
                result = await commands.run(process, log=shop.log.output)
            if not result.succeeded:
                rules = ", ".join(await shop.bench.missing_rules())
                denied = f"the network policy did not allow {rules}, and " if rules else ""
                raise ValueError(f"{denied}the command {result}")

        return await shop.step(state, ("run", argv, env, user, cwd), run)

    async def _make_cwd(self, state: State) -> tuple[State, bool]:
        user, cwd = state.defaults.user, state.defaults.cwd

        async def run() -> None:
            async with self._shop.guest_at(state) as commands:
                await copying.make_folder(commands, cwd, await copying.owner_of(commands, user))

        return await self._shop.step(state, ("folder", user, cwd), run)

    async def _copy(self, state: State, copy: copying.Copy) -> tuple[State, bool]:
        shop, context = self._shop, await self._load_context()
        sources = await in_thread(context.find, copy.sources)
        digest = await in_thread(context.digest, sources, shop.budget())
        return await shop.step(
            state,
            ("copy", asdict(copy), digest),
            lambda: copying.place(shop, state, copy, context, sources, keep_owners=False),
        )

    async def _copy_from(
        self, state: State, copy: copying.Copy, source: State
    ) -> tuple[State, bool]:
        shop = self._shop

        async def run() -> None:
            async with shop.scratch() as folder:
                context = await copying.export(shop, source, copy, folder)
                sources = await in_thread(context.find, copy.sources)
                await copying.place(shop, state, copy, context, sources, keep_owners=True)

        return await shop.step(state, ("copy from", asdict(copy), source.files_id), run)

    async def _load_context(self) -> Context:
        if self._upload is None:
            raise ValueError("the build has no context to copy from")
        if self._context is None:
            shop = self._shop
            try:
                context = await load_context(self._upload, shop.new_path(), shop.budget())
                await in_thread(context.apply_ignore_file, shop.budget())
            except ValueError as error:
                raise ValueError(f"the context is refused: {error}") from None
            self._context = context
        return self._context
