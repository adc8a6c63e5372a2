"""`COPY`, `ADD` and `WORKDIR`. The guest extracts a tar, with the agent's own busybox."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sandmesh_common.dockerfile.copies import Copy
from sandmesh_guest import file_facts
from sandmesh_guest.agent import accounts
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands, tool
from sandmesh_worker.templates import guest_tools, tar_jobs
from sandmesh_worker.templates.build_env import BuildEnv
from sandmesh_worker.templates.context import Context, Source
from sandmesh_worker.templates.copy_inputs import Files
from sandmesh_worker.templates.selection import Placing, Selection, select

# Gives each folder that it has to make to the owner, as Docker does.
_MAKE_FOLDER = """set -ef; IFS=/; path=
for name in $1; do
    path=$path/$name
    [ -d "$path" ] || { mkdir "$path"; chown "$2" "$path"; [ -z "$3" ] || chmod "$3" "$path"; }
done"""


async def make_folder(
    commands: Commands, path: str, owner: tuple[int, int], mode: str = ""
) -> None:
    await guest_tools.succeed(
        commands, "sh", "-c", _MAKE_FOLDER, "sh", path, "{}:{}".format(*owner), mode
    )


async def owner_of(commands: Commands, name: str) -> tuple[int, int]:
    """Looks `user[:group]` up in the guest's own files."""
    if name in ("", "root"):
        return 0, 0
    passwd, group = [
        await guest_tools.output(commands, "cat", path) for path in ("/etc/passwd", "/etc/group")
    ]
    try:
        account = accounts.resolve(f"{name}:{name}" if name.isdecimal() else name, passwd, group)
    except Refusal as refusal:
        raise ValueError(refusal.failure.message) from None
    finally:
        accounts.resolve.cache_clear()
    return account.uid, account.gid


async def place(build: BuildEnv, commands: Commands, copy: Copy, inputs: Sequence[Files]) -> None:
    """Copies the sources to their destination in the guest, each over those before it."""
    owner = await owner_of(commands, copy.owner)
    is_folder = copy.to_folder or copy.keeps_parents
    is_folder = is_folder or (await commands.run(tool("test", "-d", copy.destination))).succeeded
    async with build.scratch() as scratch:
        for files in inputs:
            rest = list(files.sources)
            while rest:
                # Until the destination is a folder, each file replaces it.
                count = len(rest) if is_folder and not files.unpacks else 1
                batch, rest = rest[:count], rest[count:]
                context, folder, excludes = files.context, copy.destination, copy.excludes
                placing = Placing(
                    None if files.keeps_owners and not copy.owner else owner, copy.mode
                )
                if files.unpacks and (inner := await _opened(build, context, batch[0], scratch)):
                    context, batch, excludes = inner, inner.find(["."]), ()
                    placing = Placing(owner if copy.owner else None)
                if not (is_folder := is_folder or batch[0].member.isdir()):
                    folder, name = posixpath.split(folder)
                    placing = replace(placing, rename=name)
                selection = await in_thread(select, context, batch, excludes, build.budget())
                # BuildKit does so for files too, but a file's mode may leave a folder unsearchable.
                has_folder = any(source.member.isdir() for source in batch)
                mode = placing.mode if has_folder and placing.mode.isdecimal() else ""
                await make_folder(commands, folder, owner, mode)
                await _extract(build, commands, selection, placing, folder, scratch / "packed")


async def _extract(
    build: BuildEnv,
    commands: Commands,
    selection: Selection,
    placing: Placing,
    folder: str,
    packed: Path,
) -> None:
    if parents := [placing.facts(folder, *each) for each in sorted(selection.parents.items())]:
        await guest_tools.call_file_facts(commands, file_facts.make_folders.__name__, parents)
    if selection.files:
        await in_thread(selection.pack, placing, packed, build.budget())
        await guest_tools.unpack(commands, folder, packed)
    files = selection.files.items()
    if marked := [placing.facts(folder, name, each) for name, each in files if each.pax_headers]:
        await guest_tools.call_file_facts(commands, file_facts.set_attributes.__name__, marked)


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
