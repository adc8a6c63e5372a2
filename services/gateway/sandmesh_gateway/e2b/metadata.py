"""Translates E2B's metadata, which is any text, to labels and annotations, and back.

A pair that is a valid label is that label, with all that it means for keys and reports. Any other
is an annotation. That depends on the pair alone, so a filter knows where to look.
"""

from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, unquote

from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_common.labels import is_label
from sandmesh_gateway.e2b.errors import invalid


def assign(sandbox: Sandbox, metadata: Mapping[str, str]) -> None:
    for key, value in metadata.items():
        (sandbox.labels if is_label(key, value) else sandbox.annotations)[key] = value


def of_sandbox(sandbox: Sandbox) -> dict[str, str]:
    return {**sandbox.annotations, **sandbox.labels}


def parse_filter(query: str) -> dict[str, str]:
    """Parses a query's `metadata`."""
    try:
        # Clients escape each key and value, and then the pairs as a query of their own.
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
        return {unquote(k, errors="strict"): unquote(v, errors="strict") for k, v in pairs}
    except UnicodeError:
        raise invalid("the filter of metadata is not UTF-8") from None


def native_filters(wanted: Mapping[str, str]) -> dict[str, list[str]]:
    filters: dict[str, list[str]] = {"label": [], "annotation": []}
    for key, value in wanted.items():
        filters["label" if is_label(key, value) else "annotation"].append(f"{quote(key)}={value}")
    return filters
