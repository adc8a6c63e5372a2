"""Hands cells to the kernels in `sandmesh_guest.kernels`, which has the protocol."""

import json
import os
import signal
from collections.abc import Mapping

from sandmesh_guest import kernels
from sandmesh_guest.agent.repls.dialect import Changes
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1 import agent_pb2 as wire

_LIMITS = {
    "result": kernels.MAX_RESULT_BYTES,
    "text": kernels.MAX_TEXT_BYTES,
    "long_value": kernels.MAX_LONG_VALUE_BYTES,
    "types": kernels.MAX_MIME_TYPES,
    "displays": kernels.MAX_DISPLAYS,
    "displayed": kernels.MAX_DISPLAYED_BYTES,
}


def _source(name: str) -> tuple[str, bytes]:
    """Reads a kernel at the boot, while the agent's disk is still its root."""
    return name, read_file(f"{os.path.dirname(kernels.__file__)}/{name}")


class _Kernel:
    noun = "kernel"
    options: Mapping[str, tuple[str, ...]] = {}
    pipes = 3
    signals: tuple[int, ...] = (signal.SIGINT,)
    patient = True
    # The program, and then the files that it may load.
    sources: tuple[tuple[str, bytes], ...]
    arguments: tuple[str, ...] = ()

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def set_up(self) -> tuple[list[str], bytes]:
        program, *_ = [self._folder.write(*source) for source in self.sources]
        return [program, self._folder.scratch, *self.arguments], b""

    def request(self, number: int, start: wire.Start, changes: Changes, sandbox: str) -> bytes:
        cell = {
            "code": start.argv[-1],
            "env": dict(start.env),
            "changed_env": changes,
            "sandbox": sandbox,
            "warm_up": start.warm_up,
            "limits": _LIMITS,
        }
        return f"{number} {self._folder.write(str(number), json.dumps(cell).encode())}\n".encode()

    def interrupt(self, number: int) -> list[bytes]:
        return []

    def finish(self, status: int) -> None:
        pass

    def saved_state(self) -> bool:
        return False


class PythonKernel(_Kernel):
    """ipykernel, in the image's own Python."""

    programs: tuple[str, ...] = ("python3", "python")
    advice = "use the template `interpreter`, or one that has Python and ipykernel"
    signals: tuple[int, ...] = (signal.SIGINT, signal.SIGRTMAX)
    sources = tuple(map(_source, ("python_kernel.py", "e2b_results.py", "e2b_charts.py")))


class JavaScriptKernel(_Kernel):
    """The image's own Node."""

    programs: tuple[str, ...] = ("node",)
    advice = "use a template that has Node, such as `base` or `interpreter`"
    sources = (_source("javascript_kernel.js"),)


class TypeScriptKernel(JavaScriptKernel):
    """The same, behind the image's own esbuild."""

    arguments = ("--typescript",)
