"""A page cannot pass with a block that nothing runs, or with output that was not printed."""

import pytest

from tests.manual import test_guides
from tests.manual.printed import matches
from tests.manual.reader import steps


def test_every_guide_has_its_test():
    guides = {page.stem.replace("-", "_") for page in test_guides.GUIDES.glob("*.md")}
    assert guides
    assert [name for name in guides if not hasattr(test_guides, f"test_{name}")] == []


@pytest.mark.parametrize(
    "text",
    [
        "```bash\nls\n```",
        "```\nls\n```",
        "Type:\n\n    ls",
        "```text\nout\n```",
        "```sh\nls\n```\n```text\nout\n```\n```text\nmore\n```",
    ],
)
def test_a_block_that_nothing_runs_fails_its_page(tmp_path, text):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match="nothing runs"):
        steps(page, {})


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("sbx_01m...  box  2m ago", "sbx_01mb7w box 7s ago\n", True),
        ("...\nOK\n...", "one\ntwo\nOK\n", True),
        ("", "a warning\n", False),
        ("42", "43\n", False),
        ("hello", "hello\nand more\n", False),
        ("sbx_01m... running", "sbx_01mb7w failed\nrunning\n", False),
        ("one\n...\ntwo", "two\none\n", False),
    ],
)
def test_only_what_varies_or_is_marked_may_differ(shown, printed, same):
    assert matches(shown, printed) is same
