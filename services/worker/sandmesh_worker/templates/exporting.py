"""Copies files out of a guest, for `COPY --from` and for mounts of another stage."""

import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from sandmesh.dockerignore import Pattern, clean, has_wildcards
from sandmesh_guest import file_facts
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.templates import guest_tools
from sandmesh_worker.templates.build_env import BuildEnv
from sandmesh_worker.templates.context import Context, fixed_part, load_context, to_hex

# By the kernel, and so no part of a stage.
_MOUNTED = ("dev", "proc", "sys")
_FACTS = TypeAdapter(list[file_facts.Facts])
# Prints each path's real one, or nothing, and then a NUL.
_RESOLVE = r"""for path; do
    if test -e "$path"; then realpath "$path"; fi
    printf '\0'
done"""


async def export(
    build: BuildEnv, commands: Commands, sources: Sequence[str], folder: Path, *, parents: bool
) -> Context:
    """Copies out the part of the guest's files that `sources` may stand for."""
    context = await _export(build, commands, sources, folder, parents=parents)
    # A wildcard may match a link to somewhere else, which is copied as what it points to.
    if not parents and (links := await in_thread(context.links_to_elsewhere, sources)):
        context = await _export(build, commands, [*sources, *links], folder, parents=False)
    return context


async def _export(
    build: BuildEnv, commands: Commands, sources: Sequence[str], folder: Path, *, parents: bool
) -> Context:
    # With `--parents`, a link that is named is copied as a link.
    whole = {clean(source) for source in sources if parents and not has_wildcards(source)} - {""}
    fixed = {fixed_part(source) for source in sources} - whole
    aliases = await _real_paths(commands, fixed | set(map(posixpath.dirname, whole)))
    paths = {aliases[path] for path in fixed if path in aliases}
    for above, name in map(posixpath.split, whole):
        exists = ("sh", "-c", 'test -e "$0" -o -L "$0" && echo yes', f"/{above}/{name}")
        if await guest_tools.output(commands, *exists):
            paths.add(posixpath.join(aliases.get(above, above), name))
    if "" in paths:
        listed = (await guest_tools.output(commands, "ls", "-A", "/")).decode(errors="replace")
        paths = paths - {""} | _wanted_at_root(listed.splitlines(), sources, aliases)
    exported, tops = folder / "exported", _outermost(paths)
    if not tops:
        return await in_thread(Context.of_files, folder / "plain", [], build.budget())
    await guest_tools.pack(commands, "/", [f"./{top}" for top in tops], exported, build.budget())
    context = await load_context(exported, folder / "plain", build.budget(), aliases)
    exported.unlink()
    names = [to_hex(f"/{top}") for top in tops]
    described = await guest_tools.call_file_facts(commands, file_facts.describe.__name__, names)
    try:
        await in_thread(context.amend, _FACTS.validate_json(described))
    except ValidationError:
        raise ValueError("the guest's list of extended attributes is malformed") from None
    return context


async def _real_paths(commands: Commands, paths: Iterable[str]) -> dict[str, str]:
    """Each path that exists, with its links followed. Longer ones come first."""
    ordered = sorted(paths, reverse=True)
    arguments = ("sh", "-c", _RESOLVE, "sh", *(f"/{path}" for path in ordered))
    printed = (await guest_tools.output(commands, *arguments)).decode(errors="replace")
    pairs = zip(ordered, printed.split("\0"), strict=False)
    return {path: clean(real.removesuffix("\n")) for path, real in pairs if real}


def _wanted_at_root(
    names: Sequence[str], sources: Sequence[str], aliases: dict[str, str]
) -> set[str]:
    rests = (
        clean(source).removeprefix(fixed_part(source))
        for source in sources
        if aliases.get(fixed_part(source)) == ""
    )
    patterns = [Pattern(clean(rest).partition("/")[0] or "*") for rest in rests]
    matching = (name for name in names if any(pattern.matches(name) for pattern in patterns))
    return {name for name in matching if name not in _MOUNTED}


def _outermost(paths: Iterable[str]) -> list[str]:
    """Leaves out the paths that are inside others."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not path.startswith(f"{kept[-1]}/"):
            kept.append(path)
    return kept
