"""Runs a Dockerfile: reads its images and context, checks the plan, and then runs the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from sandmesh.v1.processes_pb2 import Process
from sandmesh.v1.templates_pb2 import BuildStep
from sandmesh_common.dockerfile.copies import Copy
from sandmesh_common.dockerfile.errors import DockerfileError
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.dockerfile.runs import Run
from sandmesh_common.dockerfile.scope import Config, Origin
from sandmesh_common.dockerfile.stages import SCRATCH, Folder, Plan, Stage, make_plan
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.templates import copying, defaults, importing, mounting, unpacking
from sandmesh_worker.templates.build_env import BuildEnv, BuildState
from sandmesh_worker.templates.context import Context, load_context, load_parts
from sandmesh_worker.templates.copy_inputs import CopyInputs, Origins

# As build arguments they need no `ARG`, and are no part of a step's cache key.
_PROXY_ARGUMENTS = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")


class DockerfileRunner:
    """Runs each stage that the target needs, and returns the last one's state."""

    def __init__(self, build: BuildEnv, upload: Path | None) -> None:
        self._build = build
        self._upload = upload
        self._states: dict[Origin, BuildState] = {}
        # Of each template and image: its digest, and whether it was pulled.
        self._lookups: dict[Origin | None, BuildStep] = {}
        self._origins = Origins(None, self._states)
        self._mounter = mounting.Mounter(build, self._origins)

    async def run(self) -> BuildState:
        plan = await self._plan()
        if any(map(_context_paths, _actions(plan))):
            self._origins = Origins(await self._load_context(plan), self._states)
        await in_thread(self._check, plan)
        for stage in plan.stages:
            self._states[stage.index] = await self._run_stage(stage)
        return self._states[plan.stages[-1].index]

    async def _plan(self) -> Plan:
        """Plans again after reading images, whose `ONBUILD` triggers may need more of them."""
        spec, bases = self._build.request.spec, dict[str, Config]()
        given = (spec.dockerfile, spec.build_args, spec.target, self._build.secrets.keys(), bases)
        while True:
            plan = await in_thread(make_plan, *given)
            needs = {name: line for stage in plan.stages for name, line in stage.needs.items()}
            unread = [name for name in needs if isinstance(name, str) and name not in bases]
            if not unread:
                return plan
            for name in unread:
                with _blaming(needs[name]):
                    self._states[name] = await self._look_up(name)
                bases[name] = defaults.config_of(self._states[name].defaults)

    async def _look_up(self, name: str) -> BuildState:
        build, step = self._build, self._lookups.setdefault(name, BuildStep())
        if name == SCRATCH:
            return await importing.from_nothing(build)
        if digest := build.request.templates.get(name):
            step.digest = digest
            return build.state_of(digest)
        build.log.say(f"==> looking up {parse_reference(name)}")
        return await importing.from_registry(build, name, step)

    async def _load_context(self, plan: Plan) -> Context | None:
        build, spec = self._build, self._build.request.spec
        if self._upload is None:
            return None
        rules = spec.dockerignore.encode() if spec.HasField("dockerignore") else None
        parts = {part.key: part.size_bytes for part in build.request.context_parts}
        try:
            if parts:
                context = await load_parts(self._upload, parts, build.new_path(), build.budget())
            else:
                context = await load_context(self._upload, build.new_path(), build.budget())
            await in_thread(context.apply_ignore_file, build.budget(), rules)
        except ValueError as error:
            message = f"{_first_use(plan, str(error))}the context is refused: {error}"
            field = "context_keys" if parts else ""
            raise ServiceError(Reason.BUILD_FAILED, message, field=field) from None
        return context

    def _check(self, plan: Plan) -> None:
        """Raises every mistake that can be known without running a step."""
        problems = plan.problems
        for stage in plan.stages:
            with problems.at(stage.start.line):
                defaults.with_config(unpacking.empty_defaults(), stage.config)
            for step in stage.steps:
                for path, parents in _context_paths(step.action):
                    with problems.at(step.instruction.line):
                        self._origins.find_in_context([path], parents=parents)
                if isinstance(step.action, Run):
                    with problems.at(step.instruction.line):
                        self._secret_variables(step.action)
        try:
            problems.raise_any()
        except DockerfileError as error:
            raise ServiceError(Reason.BUILD_FAILED, str(error)) from None

    async def _run_stage(self, stage: Stage) -> BuildState:
        first = self._build.record(str(stage.start), stage.start.line)
        first.MergeFrom(lookup := self._lookups.get(stage.origin, BuildStep()))
        lookup.ran = False
        state = self._states[stage.origin]
        for step in stage.steps:
            record = self._build.record(str(step.instruction), step.instruction.line)
            if 0 < self._build.request.spec.no_cache_from_line <= step.instruction.line:
                self._build.uses_cache = False
            with _blaming(step.instruction.line):
                match step.action:
                    case Run() as run:
                        state, record.ran = await self._run_command(state, run)
                    case Copy() as copy:
                        record.digest = self._lookups.get(copy.origin, record).digest
                        state, record.ran = await self._copy(state, copy)
                    case Folder() as folder:
                        state, record.ran = await self._make_folder(state, folder)
        with _blaming(stage.start.line):
            return replace(state, defaults=defaults.with_config(state.defaults, stage.config))

    async def _run_command(self, state: BuildState, run: Run) -> tuple[BuildState, bool]:
        build = self._build
        env = run.env | self._proxy_variables() | self._secret_variables(run)
        async with build.scratch() as folder:
            inputs = {
                mount: CopyInputs(build, self._origins, state, copy, folder)
                for mount in run.mounts
                if (copy := mounting.copy_of(mount))
            }

            async def execute() -> None:
                unsaved = [mount for mount in inputs if not self._mounter.saved(mount)]
                files = {mount: await inputs[mount].load() for mount in unsaved}
                process = Process(argv=run.argv, env=env, user=run.user, cwd=run.cwd)
                async with (
                    build.guest_at(state) as commands,
                    self._mounter.mounted(commands, run, files),
                ):
                    result = await commands.run(process, log=build.log.output)
                await build.require_success(result, "the command")

            key: list[object] = ["run", run.argv, run.env, run.user, run.cwd]
            if run.mounts or run.offline:
                key += [run.offline, [asdict(replace(each, origin=None)) for each in run.mounts]]
                key += [await each.identity() for each in inputs.values()]
            return await build.step(state, key, execute)

    def _proxy_variables(self) -> dict[str, str]:
        given = sorted(self._build.request.spec.build_args.items())
        return {
            spelling: value
            for name, value in given
            if value and name.lower() in _PROXY_ARGUMENTS
            for spelling in (name.lower(), name.upper())
        }

    def _secret_variables(self, run: Run) -> dict[str, str]:
        found = {}
        for mount in (mount for mount in run.mounts if mount.env):
            value = self._build.secrets[mount.id]
            found[mount.env] = text = value.decode(errors="replace")
            if "\0" in text or text.encode() != value:
                raise ValueError(f"the secret {mount.id!r} is not text, so mount it as a file")
        return found

    async def _make_folder(self, state: BuildState, folder: Folder) -> tuple[BuildState, bool]:
        async def execute() -> None:
            async with self._build.guest_at(state) as commands:
                owner = await copying.owner_of(commands, folder.user)
                await copying.make_folder(commands, folder.path, owner)

        return await self._build.step(state, ("folder", folder.user, folder.path), execute)

    async def _copy(self, state: BuildState, copy: Copy) -> tuple[BuildState, bool]:
        build = self._build
        async with build.scratch() as folder:
            inputs = CopyInputs(build, self._origins, state, copy, folder)

            async def execute() -> None:
                files = await inputs.load()
                async with build.guest_at(state) as commands:
                    await copying.place(build, commands, copy, files)

            key = ("copy", asdict(replace(copy, origin=None)), await inputs.identity())
            return await build.step(state, key, execute)


def _actions(plan: Plan) -> Iterator[Run | Copy | Folder | None]:
    return (step.action for stage in plan.stages for step in stage.steps)


def _context_paths(action: Run | Copy | Folder | None) -> list[tuple[str, bool]]:
    """The paths that an action reads in the context, each with whether it keeps its parents."""
    copies = map(mounting.copy_of, action.mounts) if isinstance(action, Run) else [action]
    local = (copy for copy in copies if isinstance(copy, Copy) and copy.origin is None)
    return [(path, copy.keeps_parents) for copy in local for path in copy.paths]


def _first_use(plan: Plan, refusal: str) -> str:
    """Names the first line that reads the part of the context that a refusal is about, if any."""
    for step in (step for stage in plan.stages for step in stage.steps):
        for path, _ in _context_paths(step.action):
            if refusal.startswith(f"in the upload {path.partition('/')[0]},"):
                return f"Dockerfile line {step.instruction.line}: "
    return ""


@contextmanager
def _blaming(line: int) -> Iterator[None]:
    where = f"Dockerfile line {line}: "
    try:
        yield
    except ValueError as error:
        raise ServiceError(Reason.BUILD_FAILED, where + str(error)) from None
    except ServiceError as error:
        of_step = error.reason in (Reason.PROCESS_NOT_STARTED, Reason.INVALID_FIELD)
        reason = Reason.BUILD_FAILED if of_step else error.reason
        raise ServiceError(reason, where + error.message) from None
