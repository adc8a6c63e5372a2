"""The one platform that sandboxes have, in each of its spellings."""

import re

PLATFORM = "linux/amd64"

_SPELLINGS = re.compile(r"linux|(linux/)?(amd64|x86[_-]64)(/v[1-4])?", re.IGNORECASE)


def is_supported(platform: str) -> bool:
    return bool(_SPELLINGS.fullmatch(platform))


def platform_arguments() -> dict[str, str]:
    """The `ARG`s that describe the platform before any is declared."""
    facts = {"PLATFORM": PLATFORM, "OS": "linux", "OSVERSION": "", "ARCH": "amd64", "VARIANT": ""}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in facts.items()}
