import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sandmesh import InvalidArgumentError
from sandmesh.mcp.edits import replace_once

TEXT = st.lists(st.sampled_from([b"a", b"b", b"\n", b"\xe9", b"\0"]), max_size=8).map(b"".join)


@given(TEXT, TEXT, TEXT, TEXT, st.sampled_from([b"\n", b"\r\n"]))
def test_an_edit_is_the_same_whatever_the_files_line_ending(before, old, new, after, ending):
    old, after = b"<" + old, after + b"\n"
    assume(old != new)
    data = (before + old + after).replace(b"\n", ending)
    expected = (before + new + after).replace(b"\n", ending)
    assert replace_once(data, old, new) == (expected, before.count(b"\n") + 1)


@pytest.mark.parametrize(
    ("data", "old", "new", "expected"),
    [
        (b"a\r\nb\nc\r\nd", b"a\nb\nc\nd", b"a\nB\nc\nd", b"a\r\nB\nc\r\nd"),
        (b"\xef\xbb\xbfa\r\nb", b"b", b"b\nc", b"\xef\xbb\xbfa\r\nb\r\nc"),
        (b"a\r\nb\r\n", b"a\r\n", b"a\n", b"a\nb\r\n"),
        (b"a", b"a", b"b\n", b"b\n"),
    ],
)
def test_mixed_and_stated_line_endings_are_kept(data, old, new, expected):
    assert replace_once(data, old, new)[0] == expected


@pytest.mark.parametrize(
    ("data", "old", "cause"),
    [
        (b"aaa", b"aa", "more than once"),
        (b"a\na\r\n", b"a\n", "lines 1 and 2"),
        (b"a", b"A", "not in"),
    ],
)
def test_a_missing_or_ambiguous_match_is_refused(data, old, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        replace_once(data, old, b"")
