"""Tells a program that was written as for E2B or Docker what this SDK calls the same thing."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_CREATE = "`Client().create()` makes a sandbox, and `Client().get(id)` finds one"
_ATTRIBUTES = {
    name: advice
    for names, advice in {
        "create containers sandboxes": _CREATE,
        "from_env": "`Client()` reads the environment",
        "images": "use `client.templates`, or `client.create(image=...)`",
        "commands exec exec_run execute": "use `box.run(...)`, or `box.start(...)` not to wait",
        "pty": "use `box.start(..., pty=True)`",
        "filesystem put_archive get_archive upload download": "use `box.files`",
        "kill remove terminate": "`box.delete()` deletes a sandbox",
        "stop": "`box.suspend()` stores it, `box.pause()` freezes it and `box.delete()` deletes it",
        "resume unpause": "use `box.wake()`",
        "sandbox_id": "use `box.id`",
        "get_host": "use `box.preview(port).url`, or `box.forward(port)`",
        "get_info reload": "use `box.refresh()`",
        "is_running status": "use `box.state`",
        "set_timeout": "use `box.update(ttl=...)`",
        "commit": "use `box.snapshot()`",
        "make_dir": "use `box.files.mkdir(...)`",
        "rename": "use `box.files.move(...)` for a file, or `box.update(alias=...)`",
        "watch_dir": "use `box.files.watch(...)`",
    }.items()
    for name in names.split()
}
_KEYWORDS = {
    name: advice
    for names, advice in {
        "envs environment": "use `env`",
        "metadata": "use `labels`",
        "name": "use `alias`",
        "timeout": "`ttl` deletes a sandbox after a time, and `idle_timeout` parks an unused one",
        "allow_internet_access network network_mode": "use `allow=[...]` or `allow_public=True`",
        "cpus cpu_count": "use `vcpus`",
        "memory memory_mb mem_limit": "use `memory_mib`",
        "ports": "use `box.forward(port)` or `box.preview(port)`",
        "volumes mounts": "nothing is mounted from the host; copy with `box.files.upload(...)`",
        "workdir working_dir": "give `cwd` to each command",
        "background detach": "`box.start(...)` starts a command without waiting",
        "on_stdout on_stderr stream": "read `box.start(...).output()`",
        "input": "use `stdin`",
        "shell": "a string is run by a shell, and a list is not",
    }.items()
    for name in names.split()
}


def _no_attribute(kind: type, name: str) -> AttributeError:
    advice = f"; {_ATTRIBUTES[name]}" if name in _ATTRIBUTES else ""
    return AttributeError(f"{kind.__name__!r} has no attribute {name!r}{advice}")


class _ExplainingType(type):
    if not TYPE_CHECKING:

        def __getattr__(cls, name: str) -> Any:
            raise _no_attribute(cls, name)


class ExplainsAttributes(metaclass=_ExplainingType):
    """Adds this SDK's own word to the `AttributeError` for another's."""

    # Hidden from type checkers, which would otherwise accept any name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise _no_attribute(type(self), name)


def explains_keywords(function: F) -> F:
    """Adds this SDK's own word to the `TypeError` for an unknown keyword argument."""
    known = inspect.signature(function).parameters

    def check(keywords: dict[str, object]) -> None:
        for name in sorted(keywords.keys() - known):
            close = [f"did you mean `{each}`?" for each in difflib.get_close_matches(name, known)]
            for advice in [_KEYWORDS[name]] if name in _KEYWORDS else close:
                raise TypeError(f"{function.__name__}() has no argument {name!r}; {advice}")

    def checked(*arguments: object, **keywords: object) -> Any:
        check(keywords)
        return function(*arguments, **keywords)

    async def awaited(*arguments: object, **keywords: object) -> Any:
        return await checked(*arguments, **keywords)

    wrapper = awaited if inspect.iscoroutinefunction(function) else checked
    return cast(F, functools.wraps(function)(wrapper))
