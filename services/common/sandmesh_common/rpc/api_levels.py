"""Keeps a call from a service that is too old for its fields, and would ignore them.

The caller puts the level that the call needs into the method's path. A service of that level or a
later one takes it out again. To an older one the method is unknown, so nothing is done.
"""

import re

# Raise it in each release that adds a field to a request. 1 is 0.7.0, and 2 is 0.9.0.
API_LEVEL = 2

_PATH_WITH_LEVEL = re.compile(r"/level(\d{1,6})\.(.+)")


def with_level(path: str, level: int) -> str:
    return f"/level{level}.{path[1:]}" if level else path


def without_level(path: str) -> str:
    """The method's own path, unless this service is too old for the call."""
    found = _PATH_WITH_LEVEL.fullmatch(path)
    return f"/{found[2]}" if found and int(found[1]) <= API_LEVEL else path
