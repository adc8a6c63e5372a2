"""Has untrusted tars checked and rewritten by a confined process, which runs `tar_check`.

That process gets two open files, its input and its output, and sees nothing but its own code.
"""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import zstandard
from pydantic import BaseModel, Field, ValidationError

import sandmesh
import sandmesh_worker
from sandmesh_worker.guest.faults import printable
from sandmesh_worker.templates import limits, tar_check, tars
from sandmesh_worker.templates.confined_tools import TOOL_ID, ToolSpec, User, run_confined

# An `attachment` is a file for `ADD`, which is rewritten as a context if it is a tar at all.
Kind = Literal["archive", "layer", "context", "attachment"]

_PREFIX = "/python"
_PACKAGES = "/packages"
# What `tar_check` needs to read its code and then give root up.
_CAPABILITIES = ("dac_override", "setuid", "setgid")


class _Answer(BaseModel):
    """What `tar_check` prints."""

    refusal: str = ""
    errno: int = Field(0, ge=0, lt=4096)
    found: str = ""
    bytes: int = 0
    files: int = 0


async def rewrite(
    kind: Kind, source: Path, target: Path, budget: tars.Budget, parts: Mapping[str, int] = {}
) -> str:
    """Makes `target` a plain copy of a tar, compressed or not. A bad one is a `ValueError`.

    Returns what was found: for an archive, a key of `TRANSPORTS`. Empty if it is something else.
    With `parts`, a context is several tars in a row: the folder of each, and its size.
    """
    written = 0

    def watch() -> None:
        nonlocal written
        before, written = written, os.fstat(output.fileno()).st_size
        budget.check(max(0, written - before))

    with source.open("rb") as original, target.open("wb") as output:
        interpreter, readable, env = _python()
        spec = ToolSpec(
            user=User.ROOT,
            capabilities=_CAPABILITIES,
            readable=readable,
            descriptors=(original.fileno(), output.fileno()),
            env=env,
            file_bytes=limits.TAR_GROWTH * budget.max_bytes,
            watch=watch,
        )
        counts = ("max_bytes", "max_files", "bytes", "files")
        job = {
            "kind": kind,
            "parts": dict(parts),
            "user": TOOL_ID,
            "source": original.fileno(),
            "target": output.fileno(),
            "budget": {name: getattr(budget, name) for name in counts},
        }
        arguments = ("-S", "-P", "-B", "-m", tar_check.__name__, json.dumps(job))
        printed = await run_confined(spec, interpreter, *arguments)
        watch()
    try:
        answer = _Answer.model_validate_json(printed)
    except ValidationError:
        raise ValueError("its check gave no answer") from None
    if answer.errno:
        raise OSError(answer.errno, os.strerror(answer.errno))
    if answer.refusal:
        raise ValueError(printable(answer.refusal))
    budget.bytes, budget.files = max(budget.bytes, answer.bytes), max(budget.files, answer.files)
    return answer.found


def _python() -> tuple[Path, dict[str, Path], dict[str, str]]:
    """This interpreter's path inside, and the mounts and variables that it needs there.

    Single folders are mounted, since a checkout or a prefix may also hold a stack's home.
    """
    interpreter = Path(_PREFIX, "bin", "python")
    readable = {str(interpreter): Path(sys.executable).resolve()}
    for name in {"lib", sys.platlibdir}:
        readable[f"{_PREFIX}/{name}"] = Path(sys.base_prefix, name)
    for package in (sandmesh, sandmesh_worker, zstandard):
        readable[f"{_PACKAGES}/{package.__name__}"] = Path(package.__path__[0])
    env = {
        "PYTHONHOME": _PREFIX,
        "PYTHONPATH": _PACKAGES,
        # Without `/proc`, the loader cannot find a library by the program's own place.
        "LD_LIBRARY_PATH": f"{_PREFIX}/lib",
        "LD_ORIGIN_PATH": str(interpreter.parent),
    }
    return interpreter, readable, env
