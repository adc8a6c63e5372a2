"""Reads the manual's pages: their code blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from tests.support.programs import ROOT

DOCS = ROOT / "docs"


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int


def _nodes(text: str, *types: str) -> list[SyntaxTreeNode]:
    tokens = MarkdownIt().enable("table").parse(text)
    return [node for node in SyntaxTreeNode(tokens).walk() if node.type in types]


def blocks(page: Path) -> list[Block]:
    """Every block of code in order, fenced or indented."""
    found = _nodes(page.read_text(), "fence", "code_block")
    return [Block(node.info, node.content, node.map[0] + 1) for node in found]


def links(page: Path, below: str = "") -> list[tuple[Path, str]]:
    """The file and the anchor of each link or image that stays in the repository."""
    text = page.read_text()
    found = _nodes(text[text.index(below) :], "link", "image")
    urls = [node.attrs.get("href") or node.attrs["src"] for node in found]
    parts = [url.partition("#") for url in urls if not re.match(r"\w+:", url)]
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, _, anchor in parts]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    names = Counter()
    for heading in _nodes(page.read_text(), "heading"):
        words = (node.content for node in heading.walk() if node.type in ("text", "code_inline"))
        names[re.sub(r"[^\w -]", "", "".join(words).lower()).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}
