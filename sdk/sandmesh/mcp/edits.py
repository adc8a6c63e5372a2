"""Replaces one exact piece of a file's bytes, and keeps all the others."""

from sandmesh.errors import InvalidArgumentError


def replace_once(data: bytes, old: bytes, new: bytes) -> tuple[bytes, int]:
    """Returns the new content, and the line on which `old` began.

    Unless `old` or `new` has a carriage return, a newline in them stands for the file's own line
    ending. Raises `InvalidArgumentError` unless `old` is there exactly once.
    """
    is_exact = b"\r" in old + new
    searched = data if is_exact else data.replace(b"\r\n", b"\n")
    start = searched.find(old)
    if start < 0:
        raise InvalidArgumentError(
            "old_text is not in the file, so nothing was changed. Read the file again and copy the"
            " text exactly, with its spaces. An escape such as \\xe9 stands for a byte, and matches"
            " nothing"
        )
    line = searched.count(b"\n", 0, start) + 1
    if (again := searched.find(old, start + 1)) >= 0:
        other = searched.count(b"\n", 0, again) + 1
        raise InvalidArgumentError(
            f"old_text is in the file more than once, first on lines {line} and {other}, so nothing"
            " was changed. Include more of the text around it"
        )
    if is_exact:
        return data[:start] + new + data[start + len(old) :], line
    # What the two share at either end is left alone, with whichever line endings it has.
    before = _shared_length(old, new)
    after = _shared_length(old[before:][::-1], new[before:][::-1])
    first, last = (
        _offset_in(data, searched, at) for at in (start + before, start + len(old) - after)
    )
    middle = new[before : len(new) - after].replace(b"\n", _line_ending(data, first))
    return data[:first] + middle + data[last:], line


def _shared_length(one: bytes, other: bytes) -> int:
    """How many bytes the two begin alike with."""
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)


def _offset_in(data: bytes, normalized: bytes, offset: int) -> int:
    """Maps an offset in the copy that has no CRLF to the same place in `data`."""
    column = offset - (normalized.rfind(b"\n", 0, offset) + 1)
    from_its_line = data.split(b"\n", normalized.count(b"\n", 0, offset))[-1]
    return len(data) - len(from_its_line) + column


def _line_ending(data: bytes, offset: int) -> bytes:
    """That of the line at `offset`, or if that has none, of the line before."""
    newline = data.find(b"\n", offset)
    if newline < 0:
        newline = data.rfind(b"\n")
    return b"\r\n" if data.endswith(b"\r\n", 0, newline + 1) else b"\n"
