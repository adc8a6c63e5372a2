"""Writes docs/settings.md from the settings' own definitions."""

import inspect
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from sandmesh_common.settings import Settings

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
# A section for each file of `sandmesh_common.settings`, in this order.
_TITLES = {
    "base": "Stack",
    "gateway": "Gateway",
    "tokens": "Tokens",
    "oidc": "OIDC",
    "database": "Database",
    "controller": "Controller",
    "worker": "Worker",
    "store": "Store",
    "drivers": "VM drivers",
    "host": "Host",
    "rates": "Rate limits",
    "guest": "Guest",
    "egress": "Network",
    "templates": "Template",
    "transport": "Transport",
    "telemetry": "Telemetry",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}

_INTRODUCTION = """\
# Settings

<!-- Made by `python -m scripts.generate_settings`. Edit the definitions, not this page. -->

Each setting is a key in one TOML file and a variable: the key `egress_dns` is the variable
`SANDMESH_EGRESS_DNS`. A variable wins over the file, and an empty value counts as unset.

The file is `sandmesh.toml` in `SANDMESH_HOME` (by default `/var/lib/sandmesh/sandmesh.toml`), or
the one that `SANDMESH_CONFIG` names. It is optional.

```toml
listen = "127.0.0.1:8080"
log_level = "debug"

[egress]                   # a table is a prefix: these are egress_dns and egress_extra_ca
dns = ["192.0.2.53:53"]
extra_ca = "roots.pem"     # relative to this file
```

- A stack keeps the settings that it was started with. To change one, run `sandmesh down` and then
  `sandmesh up`; sandboxes are suspended and come back.
- An unknown key or a bad value stops `up` with a line that names it. A variable that looks like a
  misspelt setting gets a warning.
- A service that runs alone, under `sandmesh serve`, reads only the settings that it declares and
  ignores the others', so one file can serve all five. A key that none declares is an error.
- `sudo` drops variables unless they follow it: `sudo SANDMESH_DRIVER=qemu sandmesh up`.
- The client's own variables, such as `SANDMESH_URL` and `SANDMESH_API_KEY`, are in
  [sdk.md](sdk.md).
"""


def render() -> str:
    rows: dict[str, list[str]] = {file: [] for file in _TITLES}
    for group in sorted(Settings.__mro__, key=lambda group: len(group.__mro__)):
        for name in inspect.get_annotations(group):
            if field := Settings.model_fields.get(name):
                rows[group.__module__.rpartition(".")[2]].append(_row(name, field))
    lines = [_INTRODUCTION]
    for file, title in _TITLES.items():
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [*rows[file], ""]
    return "\n".join(lines)


def _row(name: str, field: FieldInfo) -> str:
    default = "" if field.default in (None, "", ()) else f"`{_spell(field.default)}`"
    meaning = " ".join(filter(None, [field.description, _allowed(field)]))
    return f"| `{name}` | {default} | {meaning.replace('|', '&#124;')} |"


def _allowed(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return f"One of {', '.join(f'`{value}`' for value in get_args(field.annotation))}."
    bounds = [
        f"{words} {getattr(rule, attribute)}"
        for attribute, words in _BOUNDS.items()
        for rule in field.metadata
        if hasattr(rule, attribute)
    ]
    return f"{', '.join(bounds).capitalize()}." if bounds else ""


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(render())
    elif PAGE.read_text() != render():
        sys.exit("docs/settings.md is out of date; run python -m scripts.generate_settings")
