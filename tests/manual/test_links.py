"""The manual's links, and its table of contents."""

from functools import cache

from tests.manual.pages import DOCS, anchors, links
from tests.support.programs import ROOT

README = ROOT / "README.md"
PAGES = sorted(DOCS.rglob("*.md"))


def test_every_link_leads_to_a_file_and_a_heading():
    headings = cache(anchors)
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in (README, ROOT / "CHANGELOG.md", *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in headings(target))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_is_in_the_table_of_contents():
    listed = {target for target, _ in links(README, below="## Manual")}
    assert [page.name for page in PAGES if page.resolve() not in listed] == []
