"""`COPY`, `ADD` and `WORKDIR`. The guest extracts a tar, with the agent's own busybox."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh.dockerignore import Pattern, clean
from sandmesh_common.dockerfile.parser import Instruction
from sandmesh_guest.agent import accounts
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands, Sink, tool
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.templates import defaults, limits, tar_jobs
from sandmesh_worker.templates.build_env import BuildEnv, BuildState
from sandmesh_worker.templates.context import Context, Placing, Source, fixed_part, load_context

_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|git@")
# By the kernel, and so no part of a stage.
_MOUNTED = ("dev", "proc", "sys")
# Gives each folder that it has to make to the owner, as Docker does.
_MAKE_FOLDER = """set -ef; IFS=/; path=
for name in $1; do
    path=$path/$name
    [ -d "$path" ] || { mkdir "$path"; chown "$2" "$path"; }
done"""


@dataclass(frozen=True)
class Copy:
    """An instruction with its variables substituted."""

    sources: tuple[str, ...]
    destination: str
    to_folder: bool
    owner: str
    mode: int | None
    unpacks: bool


def read_copy(instruction: Instruction, template: Template, variables: Mapping[str, str]) -> Copy:
    *sources, last = instruction.expand_all(instruction.arguments, variables)
    owner, mode = (
        instruction.expand(instruction.flags.get(name, ""), variables)
        for name in ("chown", "chmod")
    )
    if any(map(_REMOTE.match, sources)):
        raise ValueError("a URL is not supported as a source; download it in a RUN step")
    if mode and not re.fullmatch(r"0?[0-7]{1,4}", mode):
        raise ValueError("--chmod needs an octal mode, such as 755")
    if not all(sources):
        raise ValueError("a source is empty; is a variable unset?")
    return Copy(
        sources=tuple(sources),
        destination=defaults.absolute(last, template),
        to_folder=posixpath.basename(last) in ("", ".", ".."),
        owner=owner,
        mode=int(mode, 8) if mode else None,
        unpacks=instruction.keyword == "ADD",
    )


async def make_folder(commands: Commands, path: str, owner: tuple[int, int]) -> None:
    await _succeed(commands, "sh", "-c", _MAKE_FOLDER, "sh", path, "{}:{}".format(*owner))


async def owner_of(commands: Commands, name: str) -> tuple[int, int]:
    """Looks `user[:group]` up in the guest's own files."""
    if name in ("", "root"):
        return 0, 0
    passwd, group = [await _output(commands, "cat", path) for path in ("/etc/passwd", "/etc/group")]
    try:
        account = accounts.resolve(f"{name}:{name}" if name.isdecimal() else name, passwd, group)
    except Refusal as refusal:
        raise ValueError(refusal.failure.message) from None
    finally:
        accounts.resolve.cache_clear()
    return account.uid, account.gid


async def export(build: BuildEnv, state: BuildState, copy: Copy, folder: Path) -> Context:
    """Copies out the part of another stage's files that a `COPY --from` may need."""
    aliases, exported, budget = {}, folder / "exported", build.budget()
    async with build.guest_at(state) as commands:
        for path in sorted({fixed_part(source) for source in copy.sources}, reverse=True):
            real = await _output(commands, "sh", "-c", 'test -e "$0" && realpath "$0"', f"/{path}")
            if real:
                aliases[path] = clean(real.decode(errors="replace").removesuffix("\n"))
            elif path in map(clean, copy.sources):
                raise ValueError(f"{'/' + path[:200]!r} does not exist there")
        paths = [f"./{real}" for real in aliases.values() if real]
        if "" in aliases.values():
            listed = (await _output(commands, "ls", "-A", "/")).decode(errors="replace")
            paths += [f"./{name}" for name in _wanted_at_root(listed.splitlines(), copy.sources)]
        if not paths:
            raise ValueError(f"nothing matches {' '.join(copy.sources)[:200]!r}")
        with exported.open("wb") as file:

            def write(data: bytes) -> None:
                budget.spend(len(data))
                file.write(data)

            await _succeed(commands, "tar", "-c", "-C", "/", *paths, stdout=write)
    return await load_context(exported, folder / "plain", build.budget(), aliases)


def _wanted_at_root(names: Sequence[str], sources: Sequence[str]) -> list[str]:
    patterns = [Pattern(clean(source).partition("/")[0] or "*") for source in sources]
    matching = (name for name in names if any(pattern.matches(name) for pattern in patterns))
    return [name for name in matching if name not in _MOUNTED]


async def place(
    build: BuildEnv,
    state: BuildState,
    copy: Copy,
    context: Context,
    sources: Sequence[Source],
    *,
    keep_owners: bool,
) -> None:
    """Copies `sources` to their destination in the guest."""
    async with build.guest_at(state) as commands, build.scratch() as scratch:
        owner = await owner_of(commands, copy.owner)
        placing = Placing(None if keep_owners and not copy.owner else owner, copy.mode)
        is_folder = (
            copy.to_folder or (await commands.run(tool("test", "-d", copy.destination))).succeeded
        )
        if len(sources) > 1 and not is_folder:
            raise ValueError("with more than one source, the destination must end with /")
        packed = scratch / "packed"
        for batch in [[source] for source in sources] if copy.unpacks else [list(sources)]:
            folder, origin, chosen = copy.destination, context, placing
            if copy.unpacks and (inner := await _opened(build, context, batch[0], scratch)):
                origin, batch = inner, inner.find(["."])
                chosen = replace(placing, owner=owner if copy.owner else None)
            elif not is_folder and not batch[0].member.isdir():
                folder, name = posixpath.split(copy.destination)
                chosen = replace(placing, rename=name)
            has_files = await in_thread(origin.pack, batch, chosen, packed, build.budget())
            await make_folder(commands, folder, owner)
            if not has_files:
                continue
            await _succeed(commands, "tar", "-x", "--numeric-owner", "-C", folder, stdin=packed)


async def _opened(
    build: BuildEnv, context: Context, source: Source, folder: Path
) -> Context | None:
    """The files in a source that is itself a tar."""
    if not source.member.isreg():
        return None
    inner, plain, budget = folder / "inner", folder / "plain", build.budget()
    await in_thread(context.save, source, inner)
    if not await tar_jobs.rewrite("attachment", inner, plain, budget):
        return None
    return await in_thread(Context, plain, budget)


async def _succeed(
    commands: Commands, *arguments: str, stdin: Path | None = None, stdout: Sink | None = None
) -> None:
    result = await commands.run(tool(*arguments), stdin=stdin, stdout=stdout)
    if not result.succeeded:
        raise ValueError(f"{arguments[0]} {result}")


async def _output(commands: Commands, *arguments: str) -> bytes:
    """What a tool prints, whether or not it succeeds."""
    output = bytearray()

    def take(data: bytes) -> None:
        output.extend(data)
        if len(output) > limits.MAX_METADATA_BYTES:
            raise ValueError(f"{arguments[-1][:200]!r} is too large")

    await commands.run(tool(*arguments), stdout=take)
    return bytes(output)
