"""Annotations: text that a sandbox keeps and a list finds, with none of a label's authority."""

from urllib.parse import quote

import pytest

from sandmesh_common.errors import Reason
from sandmesh_controller import limits
from tests.controller.world import refusal

ODD = {"user:id": "7", "a b=c%3D": "x=y&z", "ключ": "", "": "\0\n", "long": "é" * 4000}


def only(annotations):
    return {"annotation": [f"{quote(key)}={value}" for key, value in annotations.items()]}


async def test_any_text_is_kept_forked_and_found_across_pages(api):
    parent = await api.create(annotations=ODD, labels={"job": "1"})
    near_miss = await api.create(annotations=ODD | {"long": "é" * 3999})
    child = (await api.do("fork", parent)).results[0].sandbox
    await api.UpdateSandbox(sandbox_id=parent, sandbox={"labels": {"job": "2"}})
    assert dict(child.annotations) == ODD

    first = await api.ListSandboxes(page_size=1, **only(ODD))
    second = await api.ListSandboxes(page_size=1, page_token=first.next_page_token, **only(ODD))
    assert [each.id for each in (*first.sandboxes, *second.sandboxes)] == [parent, child.id]
    assert not second.next_page_token
    assert await api.ids(label=["job=1"], **only({"ключ": ""})) == [child.id]
    await api.do("delete", parent)
    assert await api.ids(**only({"user:id": "7"})) == [near_miss, child.id]


async def test_an_annotation_cannot_pass_for_a_label(world, api):
    narrowed = world.caller(labels={"team": "a"})
    await api.create(annotations={"team": "a"})
    assert await narrowed.ids(annotation=["team=a"]) == await api.ids(label=["team"]) == []
    error = await refusal(narrowed.CreateSandbox(sandbox={"annotations": {"team": "b\n"}}))
    assert "both a label and an annotation" in error.message


async def test_a_later_label_cannot_take_an_annotations_key(api):
    box, taken = await api.create(annotations={"note": "a b"}), {"labels": {"note": "x"}}
    for field, call in {
        "sandbox.labels": api.UpdateSandbox(sandbox_id=box, sandbox=taken),
        "labels": api.ForkSandbox(sandbox_id=box, **taken),
        "children[1].labels": api.ForkSandbox(sandbox_id=box, children=[{}, taken]),
    }.items():
        assert (await refusal(call)).field == field
    assert await api.ids() == [box]


@pytest.mark.parametrize(
    "annotations",
    [
        {str(index): "" for index in range(limits.MAX_ANNOTATIONS + 1)},
        {"k": "é" * (limits.MAX_ANNOTATION_BYTES // 2)},
    ],
    ids=["count", "bytes"],
)
async def test_annotations_are_bounded(api, annotations):
    error = await refusal(api.CreateSandbox(sandbox={"annotations": annotations}))
    assert (error.reason, error.field) == (Reason.LIMIT_EXCEEDED, "sandbox.annotations")
