"""Checks a sandbox's annotations, and the filters that name them."""

from collections.abc import Collection, Mapping
from urllib.parse import unquote

from sandmesh_common import fields
from sandmesh_controller import limits
from sandmesh_controller.db import label_index
from sandmesh_controller.db.base import Labels


def checked(annotations: Mapping[str, str], labels: Labels, field: str) -> dict[str, str]:
    fields.check_size(annotations, limits.MAX_ANNOTATIONS, "annotations", field)
    size = sum(len(f"{key}{value}".encode()) for key, value in annotations.items())
    if size > limits.MAX_ANNOTATION_BYTES:
        most = limits.MAX_ANNOTATION_BYTES
        raise fields.too_large(field, f"has {size} bytes; the limit is {most}")
    check_distinct(annotations, labels, field)
    return dict(annotations)


def check_distinct(annotations: Mapping[str, str], labels: Mapping[str, str], field: str) -> None:
    """Raises if they share a key, since E2B's API shows both as one map."""
    if both := annotations.keys() & labels.keys():
        key = fields.quoted(min(both))
        raise fields.invalid(field, f"would make {key} both a label and an annotation")


def filters(texts: Collection[str]) -> list[Mapping[str, str | None]]:
    """Parses a list's filters, into what the label index has for them."""
    fields.check_size(texts, limits.MAX_ANNOTATIONS, "filters", "annotation")
    parsed: list[Mapping[str, str | None]] = []
    for index, text in enumerate(texts):
        key, equals, value = text.partition("=")
        if not equals:
            raise fields.invalid(f"annotation[{index}]", "must be key=value")
        parsed.append(label_index.of_annotations({unquote(key): value}))
    return parsed
