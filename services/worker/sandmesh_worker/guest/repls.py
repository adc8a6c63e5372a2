"""Describes a cell or a call in a shell as a process, and then to the agent."""

from collections.abc import Iterable

from sandmesh.v1.processes_pb2 import Process
from sandmesh_guest.agent.limits import MAX_REPLS
from sandmesh_guest.v1.agent_pb2 import Repl
from sandmesh_worker.guest.faults import printable

LANGUAGES = ("python", "bash", "javascript", "typescript")
# In `argv`, for a cell that leaves its language to its context.
_ANY_LANGUAGE = "cell"


def shell_call(name: str, command: str) -> Process:
    return Process(shell=name, argv=["bash", "-c", command])


def cell(code: str, context: str = "", language: str = "") -> Process:
    """A cell. Without a context, it is for the one that is named after its language."""
    if not context:
        context = language = language or LANGUAGES[0]
    return Process(context=context, argv=[language or _ANY_LANGUAGE, "-c", code])


def repl_of(process: Process) -> Repl | None:
    """The shell or context that a process is a call in, if any."""
    if not (name := process.shell or process.context):
        return None
    language = "" if process.argv[0] == _ANY_LANGUAGE else process.argv[0]
    is_context = bool(process.context)
    return Repl(
        name=name, is_context=is_context, language=language, user=process.user, cwd=process.cwd
    )


def checked(listed: Iterable[Repl]) -> list[Repl]:
    """What an agent has listed, bounded and fit to print."""
    return [
        Repl(
            name=printable(each.name),
            language=printable(each.language),
            user=printable(each.user),
            cwd=printable(each.cwd),
            busy=each.busy,
        )
        for _, each in zip(range(MAX_REPLS), listed, strict=False)
    ]
