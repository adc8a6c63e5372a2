"""Cutting and showing a guest's bytes."""

from hypothesis import given
from hypothesis import strategies as st

from sandmesh.mcp import text

PIECES = st.sampled_from(["a", "é", "€", "😀", "\r\n", "\n"])


@given(st.lists(PIECES, max_size=60).map("".join), st.integers(8, 20))
def test_pages_of_plain_text_join_to_the_same_text(whole, limit):
    rest, pages = whole.encode(), []
    while rest:
        page = text.first(rest, limit)
        assert 0 < len(page) <= limit
        pages.append(text.render(page))
        rest = rest[len(page) :]
    assert "".join(pages) == whole


@given(st.lists(st.binary(max_size=40), max_size=8))
def test_an_excerpt_is_the_whole_or_its_two_ends(chunks):
    excerpt, whole = text.Excerpt(64), b""
    for chunk in chunks:
        excerpt.add(len(whole), chunk)
        whole += chunk
    start, end = excerpt.parts()
    assert (whole.startswith(start), whole.endswith(end), excerpt.size) == (True, True, len(whole))
    assert len(start + end) <= 64
    assert (start == whole) == (len(whole) <= 64)


def test_an_excerpt_does_not_join_what_lay_apart():
    excerpt = text.Excerpt(64)
    excerpt.add(0, b"start")
    excerpt.add(1000, b"end")
    assert (excerpt.parts(), excerpt.size) == ((b"start", b"end"), 1003)


def test_what_could_hide_text_is_shown():
    hostile = "a\0\033[2J\rb\u202e\U000e0041\x9b".encode() + b"\xff\t\r\n"
    assert text.render(hostile) == r"a\x00\x1b[2J\rb\u202e\U000e0041\x9b\xff" + "\t\r\n"


def test_invisible_characters_are_shown():
    hidden = "\u061c\u200b\u200f\u202e\u2060\ufeff\U000e0041\U000e0100"
    assert text.render(hidden.encode()) == ascii(hidden)[1:-1]
