"""Parses YAML as Compose does, and reads its scalars: flags, sizes and durations."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import yaml

_MERGE = "tag:yaml.org,2002:merge"
# Those of YAML 1.2. PyYAML's own would read `no` as false, and the port `22:22` as 1342.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*|0o?[0-7]+|0x[0-9a-fA-F]+)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)",
    "merge": r"<<",
}
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Override:
    """A value that replaces an earlier file's, and is not merged with it. `None` removes it."""

    value: Any


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(rf"({pattern})\Z"))
            for kind, pattern in _SCALARS.items()
        ]
    }

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, Hashable) and key.tag != _MERGE:
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return node

    def construct_override(self, node: Any) -> Override:
        if isinstance(node, yaml.MappingNode):
            return Override(self.construct_mapping(node, deep=True))
        if isinstance(node, yaml.SequenceNode):
            return Override(self.construct_sequence(node, deep=True))
        return Override(node.value)


_Loader.add_constructor("!override", _Loader.construct_override)
_Loader.add_constructor("!reset", lambda *_: Override(None))


def parse(text: str) -> Any:
    """Returns a YAML document's value. Raises `ValueError`, with the line, for a mistake."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark, cause = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def as_text(value: object) -> str:
    """A scalar as it would be in an environment variable."""
    if isinstance(value, dict | list):
        raise ValueError(f"expected a single value, and not {value!r}; put it in quotes")
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_true(value: object) -> bool:
    """Reads a flag, which a variable may have made into text."""
    return as_text(value).lower() in ("true", "yes", "y", "on")


def mebibytes(value: object) -> float:
    """Reads a size, such as `512m` or `1.5GB`. A bare number is bytes."""
    found = re.fullmatch(rf"{_NUMBER} ?(?:([kmgt])i?)?b?", as_text(value).lower())
    if not found:
        raise ValueError(f"{value!r} is not a size, such as 512m or 2g")
    return float(found[1]) * 1024.0 ** (" kmgt".index(found[2] or " ") - 2)


def seconds(value: object) -> float:
    """Reads a duration, such as `1m30s`."""
    text, part = as_text(value), rf"{_NUMBER}(ns|us|ms|s|m|h)"
    if text != "0" and (not text or re.sub(part, "", text)):
        raise ValueError(f"{value!r} is not a duration, such as 30s or 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
