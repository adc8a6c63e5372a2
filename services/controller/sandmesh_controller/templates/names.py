"""The forms of a template's name: `stem`, or `stem:tag`."""

import re
from collections.abc import Sequence

from sandmesh_common import fields
from sandmesh_common.dockerfile.stages import SCRATCH
from sandmesh_common.ids import is_id
from sandmesh_controller.limits import DEFAULT_TEMPLATE
from sandmesh_controller.templates import limits

_TAG = re.compile(rf"\w[\w.-]{{0,{limits.MAX_TAG_LENGTH - 1}}}", re.ASCII)
_RESERVED = (DEFAULT_TEMPLATE, SCRATCH, "sha256")


def plain_name(name: str) -> str:
    """Drops the default tag from a name."""
    return name.removesuffix(":latest")


def split(name: str) -> tuple[str, str]:
    """A name's stem and tag. The stem of an image's name may have a registry's port."""
    stem, colon, tag = name.rpartition(":")
    return (stem, tag) if colon and "/" not in tag else (name, "")


def checked_name(name: str, field: str) -> str:
    stem, colon, tag = name.partition(":")
    fields.check_name(stem, field)
    # A build's id as a tag always means that build.
    if colon and (not _TAG.fullmatch(tag) or is_id(tag, "bld")):
        raise fields.invalid(field, f"has the invalid tag {fields.quoted(tag)}")
    if stem in _RESERVED:
        raise fields.invalid(field, f"must not be {stem!r}, which is reserved")
    return plain_name(name)


def checked_names(names: Sequence[str], field: str) -> list[str]:
    """Checks each name, and drops repeats."""
    fields.check_size(names, limits.MAX_NEW_NAMES, "names", field)
    checked = (checked_name(name, f"{field}[{index}]") for index, name in enumerate(names))
    return list(dict.fromkeys(checked))
