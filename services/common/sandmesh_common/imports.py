"""Speeds up imports, which are most of a service's start. It must import nothing costly."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses garbage collection and hides `rich`, for the first imports of a process.

    Use it only in one that logs JSON.
    """
    modules: dict[str, Any] = sys.modules
    # structlog loads it whenever it is installed, for coloured tracebacks.
    hidden = modules.setdefault("rich", None) is None
    gc.disable()
    try:
        yield
    finally:
        if hidden:
            del modules["rich"]
        # What was imported lives for ever, and a collection through it would hold up a call.
        gc.freeze()
        gc.enable()
