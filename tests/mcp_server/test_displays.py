"""What a cell showed reaches a model bounded, and an image only if it is one."""

import contextlib
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh import CellResult
from sandmesh.mcp import displays, images, limits


def png(width=2, height=2, pixels=b"\0ab\0cd", interlace=0):
    chunks = {
        b"IHDR": struct.pack(">IIBBHB", width, height, 8, 0, 0, interlace),
        b"IDAT": zlib.compress(pixels),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


def test_an_interlaced_png_is_an_image_too():
    assert images.check("image/png", png(pixels=b"\0a\0b\0cd", interlace=1)).mime_type


@pytest.mark.parametrize(
    ("mime_type", "data", "cause"),
    [
        ("image/png", b"<svg/>", "not a valid"),
        ("image/png", png()[:8], "not a valid"),
        ("image/png", png()[:-12], "not a valid"),
        ("image/png", png() + b"more", "not a valid"),
        ("image/png", png().replace(b"IDAT", b"IDAX"), "not a valid"),
        ("image/png", png(pixels=b"\0ab"), "not a valid"),
        ("image/png", png(pixels=b"\0ab\7cd"), "not a valid"),
        ("image/png", png(pixels=bytes(1 << 22)), "not a valid"),
        ("image/png", png(width=1 << 30), "pixels"),
        ("image/png", bytes(limits.MAX_IMAGE_BYTES + 1), "larger"),
        ("image/jpeg", png(), "not a valid"),
        ("image/jpeg", b"\xff\xd8\xff\xda\0\2\xff\xd9", "not a valid"),
        ("image/jpeg", b"\xff\xd8\xff\xc0\0\7\x08\xff\xff\xff\xff", "pixels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_what_is_not_the_image_that_it_claims_is_left_out_with_why(mime_type, data, cause):
    (entry,), shown = displays.describe([CellResult({mime_type: data})], 100)
    assert (cause in entry["note"], shown) == (True, [])


@given(
    st.sampled_from([png()[:8], png()[:33], b"\xff\xd8\xff"]),
    st.binary(),
    st.sampled_from([*images.TYPES]),
)
def test_no_bytes_make_the_check_fail_in_another_way(start, rest, mime_type):
    with contextlib.suppress(ValueError):
        assert images.check(mime_type, start + rest).data.endswith(b"\xff\xd9")


def test_results_are_bounded_in_number_and_size_and_the_last_is_kept():
    charts = [CellResult({"image/png": png(), "text/plain": "x" * 5000})] * 100
    entries, shown = displays.describe([*charts, CellResult({"text/plain": "42\x1b"})], 1000)
    assert (len(entries), len(shown)) == (limits.MAX_RESULTS + 1, limits.MAX_IMAGES)
    assert sum(entry.get("text", "").count("x") for entry in entries) <= 1000
    assert {"note": "81 results are left out here."} in entries
    assert entries[-1] == {"text": r"42\x1b"}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            {
                "text/html": "<style>td {}</style><table><tr><th>a</th>\n<th>b</th></tr>"
                "<tr><td>1 &lt; 2</td><td><b>3</b></td></tr>"
            },
            "a | b\n1 < 2 | 3",
        ),
        ({"application/json": {"é": [1]}}, '{"é": [1]}'),
        ({"text/markdown": "# A"}, "# A"),
    ],
)
def test_an_object_with_no_plain_form_is_shown_by_a_richer_one(data, expected):
    result = CellResult(data | {"text/plain": "<pandas.io.formats.style.Styler at 0x7f00>"})
    assert displays.describe([result], 100) == ([{"text": expected}], [])


def test_a_tag_that_never_ends_is_text():
    # A pattern that backtracks would take hours over this.
    (entry,), _ = displays.describe([CellResult({"text/html": "<" + "a" * (3 << 20)})], 1000)
    assert entry["text"].startswith("<aaa")
