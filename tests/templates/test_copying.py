"""What `COPY` and `ADD` hash and place. The guest is a fake: the host's tools, in a folder."""

import asyncio
import contextlib
import itertools
import os
import stat
import subprocess
from pathlib import Path

import pytest

from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_common.dockerfile.stages import make_plan
from sandmesh_worker.guest.commands import Result
from sandmesh_worker.templates import copying
from sandmesh_worker.templates.context import load_context
from sandmesh_worker.templates.copy_inputs import CopyInputs, Origins
from sandmesh_worker.templates.tars import Budget
from tests.templates.images import entry, tar_of


class FakeBuild:
    """A build's scratch space, and a guest's commands."""

    def __init__(self, folder):
        self._paths = (folder / str(number) for number in itertools.count())

    def new_path(self):
        return next(self._paths)

    def budget(self):
        return Budget(1 << 20, 100)

    @contextlib.asynccontextmanager
    async def scratch(self):
        (folder := self.new_path()).mkdir()
        yield folder

    async def run(self, process, stdin=None, stdout=None):
        data = stdin.read_bytes() if isinstance(stdin, Path) else stdin
        argv = process.argv[1:]
        done = await asyncio.to_thread(
            subprocess.run, argv, input=data, capture_output=True, umask=0o22
        )
        return Result(Outcome(kind=Outcome.KIND_EXITED, exit_code=done.returncode), b"")


@pytest.fixture
def build(tmp_path):
    return FakeBuild(tmp_path)


async def read(build, line, entries):
    (upload := build.new_path()).write_bytes(tar_of(entries))
    context = await load_context(upload, build.new_path(), build.budget())
    copy = make_plan(f"FROM base\n{line}", {}).stages[0].steps[0].action
    async with build.scratch() as folder:
        return copy, CopyInputs(build, Origins(context, {}), None, copy, folder)


@pytest.mark.parametrize("line", ["ADD */pack.tar /opt/", "ADD --exclude=*.tar a/pack.tar /opt/"])
async def test_every_tar_that_is_unpacked_counts_for_the_cache(build, line):
    async def identity(text):
        tars = {"a": tar_of([entry("one", text)]), "b": tar_of([entry("two")])}
        entries = [entry(f"{name}/pack.tar", data) for name, data in tars.items()]
        return await (await read(build, line, entries))[1].identity()

    assert await identity("old") == await identity("old") != await identity("new")


@pytest.mark.parametrize(
    ("source", "folder_mode", "file_mode"),
    [("data", 0o770, 0o770), ("data/file", 0o755, 0o770), ("pack.tar", 0o755, 0o640)],
)
async def test_a_mode_reaches_a_copied_folder_itself_and_nothing_in_a_tar(
    build, tmp_path, source, folder_mode, file_mode
):
    entries = [entry("data/file"), entry("pack.tar", tar_of([entry("file", mode=0o640)]))]
    target, owner = tmp_path / "target", f"{os.getuid()}:{os.getgid()}"
    copy, inputs = await read(build, f"ADD --chown={owner} --chmod=770 {source} {target}/", entries)
    await copying.place(build, build, copy, await inputs.load())
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (target, target / "file")]
    assert modes == [folder_mode, file_mode]
