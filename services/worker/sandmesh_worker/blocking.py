"""Runs blocking file work in threads, off the event loop."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from sandmesh_worker.threads import in_own_thread

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


async def in_thread(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Runs `function` in a thread that never outlives its caller, so that an undo can follow.

    The thread is its own: in a pool, a few large suspends would hold up every other sandbox.
    """
    return await in_own_thread(lambda: function(*args, **kwargs))


async def remove_folder(folder: Path) -> None:
    if folder.exists():
        await in_thread(shutil.rmtree, folder)
