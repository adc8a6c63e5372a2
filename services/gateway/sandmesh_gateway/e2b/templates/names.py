"""Translates E2B's references to templates, `name` or `name:tag`, to native names and back.

A template's id is its name. E2B's `default` tag is the native name without a tag, which natively
is also `latest`. To E2B that is a tag like any other, so it is kept under another spelling.
"""

import uuid
from collections.abc import AsyncIterator

from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import as_uuid, from_uuid
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.native import NativeClient

DEFAULT_TAG = "default"
_NATIVE_TAGS = {DEFAULT_TAG: "", "latest": "_latest"}
_E2B_TAGS = {native: tag for tag, native in _NATIVE_TAGS.items()}


def split(reference: str) -> tuple[str, str | None]:
    """A reference's name, and its tag if it has one."""
    stem, colon, tag = reference.partition(":")
    if not stem:
        raise invalid("a template needs a name")
    return stem, tag if colon else None


def native_name(stem: str, tag: str) -> str:
    """The native name for a tag, or for a build's id in its place."""
    if not tag:
        raise invalid("a tag must not be empty")
    native_tag = _NATIVE_TAGS.get(tag, from_uuid("bld", tag))
    return f"{stem}:{native_tag}" if native_tag else stem


def tag_of(name: str) -> str:
    """The E2B tag of a native name."""
    tag = name.partition(":")[2]
    return _E2B_TAGS.get(tag, tag)


def shown_id(build_id: str) -> str:
    """Clients parse a build's id as a UUID. A built-in template has none, and gets zeros."""
    return as_uuid(build_id) if build_id else str(uuid.UUID(int=0))


async def resolve(native: NativeClient, reference: str) -> str:
    """The native name that a reference means.

    Where that differs and is missing, the reference may be a native name as it stands.
    """
    stem, _, tag = reference.partition(":")
    if not tag or (name := native_name(stem, tag)) == reference:
        return reference
    first, second = (name, reference) if tag == "latest" else (reference, name)
    try:
        await native.call("GetTemplate", name=first)
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            raise
        return second
    return first


async def tagged(native: NativeClient, stem: str) -> AsyncIterator[Template]:
    """Yields the template of each of a name's tags."""
    token = ""
    while True:
        listed = await native.call("ListTemplates", name=stem, page_token=token)
        for template in listed.templates:
            # A controller of 0.6.0 does not filter.
            if template.name.partition(":")[0] == stem and "/" not in template.name:
                yield template
        if not (token := listed.next_page_token):
            return
