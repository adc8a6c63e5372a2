"""Turns what a cell showed into bounded text and images for a model."""

import html
import json
import re
from collections.abc import Sequence

from sandmesh.mcp import images, limits, text
from sandmesh.mcp.calls import Answer, with_notes
from sandmesh.records import CellResult

# What Python prints for an object that has only a richer form.
_PLACEHOLDER = re.compile(r"<[\w.]+ (object|at 0x\w+|object at 0x\w+)>")
_TAG = re.compile(r"<(/?\w*+)[^<>]*+>")
_LINE_ENDS = ("/tr", "/p", "/div", "/li", "/caption", "br", *(f"/h{n}" for n in range(1, 7)))


def describe(results: Sequence[CellResult], room: int) -> tuple[list[Answer], list[images.Image]]:
    """Returns an entry for each result, and the images that the entries refer to by number.

    The texts share `room` bytes. Of too many results, the first and the last are kept.
    """
    half = limits.MAX_RESULTS // 2
    left_out = max(len(results) - limits.MAX_RESULTS, 0)
    kept = [*results[:half], *results[half + left_out :]]
    texts = [_text_of(result).encode(errors="backslashreplace") for result in kept]
    entries: list[Answer] = []
    shown: list[images.Image] = []
    for result, data, share in zip(kept, texts, text.shares(texts, room), strict=True):
        entry: Answer = {"text": text.shortened(data, share)} if data else {}
        notes = [text.quoted(result.note)]
        if mime_type := next((each for each in images.TYPES if each in result), None):
            try:
                if len(shown) >= limits.MAX_IMAGES:
                    raise ValueError(f"an answer has at most {limits.MAX_IMAGES}")
                shown.append(images.check(mime_type, result[mime_type]))
                entry["image"] = len(shown)
            except ValueError as error:
                notes.append(f"Its image is not shown: {error}.")
        elif others := [each for each in result if each.startswith("image/") or not data]:
            notes.append(
                f"Not shown: {text.quoted(', '.join(others))}. Images must be PNG or JPEG."
            )
        entries.append(with_notes(entry, *notes))
    if left_out:
        entries.insert(half, {"note": f"{left_out} results are left out here."})
    return entries, shown


def _text_of(result: CellResult) -> str:
    """The form of a result that a model reads best. A table's plain text has its columns."""
    plain = str(result.get("text/plain", ""))
    if "text/markdown" in result:
        return str(result["text/markdown"])
    if plain and not _PLACEHOLDER.fullmatch(plain):
        return plain
    if "application/json" in result:
        return json.dumps(result["application/json"], ensure_ascii=False, default=repr)
    if "text/html" in result:
        return _html_as_text(result["text/html"])
    return str(result.get("text/latex", plain))


def _html_as_text(source: str) -> str:
    """Drops the markup, and gives each row of a table a line with `|` between its cells."""
    parts = _TAG.split(source)
    pieces = [" ".join(parts[0].split())]
    for tag, following in zip(map(str.lower, parts[1::2]), parts[2::2], strict=True):
        pieces.append("\n" if tag in _LINE_ENDS else " | " if tag in ("/td", "/th") else " ")
        if tag not in ("style", "script"):
            pieces.append(following.replace("\n", " "))
    lines = (" ".join(line.split()).removesuffix(" |") for line in "".join(pieces).split("\n"))
    return html.unescape("\n".join(filter(None, lines)))
